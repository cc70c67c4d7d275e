/* Finds llama.cpp's own mapping of a container, and changes what lies behind parts of it. */
#ifndef PRELOAD_PAGES_H
#define PRELOAD_PAGES_H

#include "container.h"

typedef struct {
    size_t count;
    uint8_t *start; /* of one of them: where the file's first byte lies, or would lie */
} Mappings;

/* The shared, read-only mappings of the container's file that hold `address`. If that is NULL, those that hold the
 * file's first page, which llama.cpp unmaps once it has loaded a model. */
Mappings shared_mappings(const Container *container, const void *address);

/* Takes the pages that lie wholly in this part of a mapped file out of the process. They come back when they are read. */
void release_pages(uint8_t *start, size_t size);

/* Memory that costs nothing until it is written. It stops the program if there is none. */
uint8_t *new_pages(size_t size);

/* Puts the tensor's rebuilt blocks at `blocks`, in a mapped file. The bytes around them stay as they are. */
void rebuild_in_mapping(const Container *container, const rpk_tensor *stored, uint8_t *blocks);

#endif
