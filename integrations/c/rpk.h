/* Reads repack containers: checks them against their digests, lists their tensors and planes, and rebuilds a tensor's
 * source blocks from its planes.
 *
 * It needs only C11's library, and does no I/O of its own. An open container never changes, so threads may share it.
 * Little-endian hosts only. docs/reference/c-library.md is its guide. */
#ifndef RPK_H
#define RPK_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A GGUF that has either of these keys is a container, or was made of one. One flipped bit cannot hide both. */
#define RPK_VERSION_KEY "repack.format_version"
#define RPK_PLANES_KEY "repack.tensor.first_plane"

#define RPK_RAW "raw" /* the layout of a tensor that has no planes */

enum {
    RPK_ALIGNMENT = 16384, /* of every offset */
    RPK_MOST_AXES = 4,
    RPK_MOST_PLANES = 8,
    RPK_RAW_PLANE = -1, /* as the number of a plane: the source's blocks, at `raw_offset` */
};

typedef struct rpk_container rpk_container;

typedef struct {
    char message[768]; /* goes on from the file's name: "is truncated: ..." */
    bool is_foreign;   /* nothing shows that the file is a container, or was made of one */
} rpk_error;

typedef struct {
    const char *name;
    uint64_t offset; /* in the file */
    uint64_t size;
    bool for_restore; /* no kernel reads it; such planes come last */
} rpk_plane;

/* A tensor of the source model. Its shape is always one that ggml can have: axes past the fourth are merged into it,
 * and a tensor whose blocks span rows is one row. */
typedef struct {
    const char *name;
    uint32_t type;                 /* ggml's id */
    uint64_t shape[RPK_MOST_AXES]; /* columns, rows, experts, as in ggml; filled up with ones */
    uint64_t size;                 /* of its source blocks */
    const char *layout;            /* such as "tiled.q4_k", or RPK_RAW */
    bool keeps_raw;                /* whether the file holds its source blocks, at `raw_offset` */
    uint64_t raw_offset;
    size_t plane_count;
    rpk_plane planes[RPK_MOST_PLANES];
    size_t index;       /* for rpk_tensor_at */
    size_t piece_count; /* of each plane; a piece is what one digest covers */
} rpk_tensor;

/* Opens the container whose `file_size` bytes are at `start`, and checks its header and every tensor. `start_size`
 * must be `file_size` too. Every offset and size in the result lies within the file, which the result does not need.
 *
 * Returns NULL, with the cause in `error`, for anything but a sound container. */
rpk_container *rpk_open(const void *start, size_t start_size, uint64_t file_size, rpk_error *error);

/* Copies `size` bytes at `offset`, which lie within the file, to `into`. Returns false if it cannot. */
typedef bool rpk_read(void *file, uint64_t offset, size_t size, void *into);

/* The rpk_read for a `file` that is mapped, or otherwise in memory. */
bool rpk_read_memory(void *file, uint64_t offset, size_t size, void *into);

/* Opens a container as rpk_open does, but reads and checks only its header and its list of digests. The caller must
 * check each plane before its first use, with one of the rpk_check functions. `read` is not called afterwards. */
rpk_container *rpk_open_header(rpk_read *read, void *file, uint64_t file_size, rpk_error *error);

/* Opens a container that may be damaged, and checks only that it is well-formed. `start` is the file's first
 * `start_size` bytes, and must hold its header. */
rpk_container *rpk_open_unchecked(const void *start, size_t start_size, uint64_t file_size, rpk_error *error);

/* Frees the container, with its tensors and their strings. NULL is allowed. */
void rpk_close(rpk_container *container);

/* The last version of the container format that this library reads. */
uint32_t rpk_newest_format_version(void);

uint32_t rpk_format_version(const rpk_container *container);
const char *rpk_target(const rpk_container *container);

/* The tensors are in the source's order. Both look-ups give NULL where there is none. */
size_t rpk_tensor_count(const rpk_container *container);
const rpk_tensor *rpk_tensor_at(const rpk_container *container, size_t index);
const rpk_tensor *rpk_find(const rpk_container *container, const char *name);

/* These three hold a tensor's bytes against their digests. They return false, with the tensor's name in `error`, if
 * the bytes are damaged, or if rpk_open_unchecked opened the container.
 *
 * rpk_check_tensor checks all that is stored of the tensor, in the whole `file`. */
bool rpk_check_tensor(const rpk_container *container, const rpk_tensor *tensor, const void *file, rpk_error *error);

/* Checks one plane, whose `bytes` may lie anywhere. `plane` is an index into `tensor->planes`, or RPK_RAW_PLANE. */
bool rpk_check_plane(const rpk_container *container, const rpk_tensor *tensor, int plane, const void *bytes,
                     rpk_error *error);

/* Checks one piece of a plane, so that threads can share a large one. `bytes` is still the start of the plane. */
bool rpk_check_piece(const rpk_container *container, const rpk_tensor *tensor, int plane, size_t piece,
                     const void *bytes, rpk_error *error);

/* Writes the `tensor->size` bytes of the source's blocks, exactly. `planes[i]` is the bytes of `tensor->planes[i]`.
 *
 * Returns false if the tensor has no planes, or if memory runs out. */
bool rpk_rebuild(const rpk_tensor *tensor, const void *const *planes, void *blocks);

#ifdef __cplusplus
}
#endif

#endif
