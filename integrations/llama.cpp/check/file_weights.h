/* Reads a weight as the model's file has it, whatever the backend has made of it. */
#ifndef CHECK_FILE_WEIGHTS_H
#define CHECK_FILE_WEIGHTS_H

#include "load.h"
#include "values.h"

typedef struct {
    const char *name;
    const char *file_name; /* as a shell needs it */
    const GgufFile *gguf;  /* NULL in a container */
    size_t start;          /* of a view, within the weight */
    const uint8_t *blocks; /* NULL if the file has only planes */

    /* Planes are rebuilt in parts, and the last part is kept. */
    const Container *container;
    const rpk_tensor *stored;
    uint8_t *part;
    size_t part_index;
} FileWeight;

/* Whether the tensor is a weight of a model's file, a view of one, or the scheduler's copy of either. */
bool file_weight_find(const CheckedGraph *graph, const GgmlTensor *tensor, FileWeight *weight);

/* `offset` counts from the data of the tensor for which the weight was found. */
void file_weight_read(FileWeight *weight, size_t offset, size_t size, void *into);
void file_weight_free(FileWeight *weight);

/* Whether the device has other bytes than the file in that part of the tensor. False if it cannot be read back. */
bool differs_from_file(const Ggml *ggml, const GgmlTensor *tensor, FileWeight *weight, size_t offset, size_t size);

#endif
