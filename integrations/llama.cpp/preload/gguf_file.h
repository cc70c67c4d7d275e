/* A plain GGUF in this library's own mapping, so that a check has the weights as the file has them. */
#ifndef PRELOAD_GGUF_FILE_H
#define PRELOAD_GGUF_FILE_H

#include "library.h"

/* A file, by one of the two ways in which ggml takes one. */
typedef struct {
    const char *path;
    FILE *stream;
} File;

typedef struct GgufFile {
    char *name;
    uint8_t *bytes;
    size_t size;
    size_t *offsets; /* of its tensors, in the header's order */
    size_t tensor_count;
    size_t final_zeros;   /* the bytes at its end that are all zero */
    size_t blank_tensors; /* those that lie within them */
    struct GgufFile *next;
} GgufFile;

/* NULL if it cannot be mapped. Its weights are then taken from the device. */
GgufFile *gguf_file_map(const Ggml *ggml, File file, const GgufContext *header);

/* NULL if the file is too short for them. */
const uint8_t *gguf_file_blocks(const GgufFile *file, size_t index, size_t size);

/* Frees the file and those that follow it. */
void gguf_files_unmap(GgufFile *first);

#endif
