/* A container, in this library's own mapping of its file. */
#ifndef PRELOAD_CONTAINER_H
#define PRELOAD_CONTAINER_H

#include <sys/stat.h>

#include "rpk.h"

typedef struct {
    char *name;             /* for messages: its path, if the program gave one */
    char *quoted_name;      /* for commands */
    bool has_path;
    struct stat file;
    uint8_t *bytes;         /* read-only */
    size_t size;
    rpk_container *contents;
} Container;

typedef enum { NOT_A_CONTAINER, REFUSED, OPENED } Opening;

/* Opens the file if it is a container, and checks its header. It says why it refuses one. `path` may be NULL. */
Opening container_open(Container *container, int descriptor, const char *path);

void container_close(Container *container);

/* Whether its path leads to another file by now, which llama.cpp may then have opened. */
bool container_was_replaced(const Container *container);

/* Where llama.cpp is told that the tensor's blocks lie. Without a raw copy, that is where its planes start: they hold
 * at least as many bytes, and so what llama.cpp reads there is the tensor's own, but it is not blocks. */
uint64_t shown_offset(const rpk_tensor *stored);

/* Whether `data` has the `size` bytes that llama.cpp finds `offset` bytes into the tensor. */
bool container_shows(const Container *container, const rpk_tensor *stored, size_t offset, const void *data, size_t size);

/* Writes the source's blocks. It stops the program if memory runs out. */
void container_rebuild(const Container *container, const rpk_tensor *stored, void *blocks);

#endif
