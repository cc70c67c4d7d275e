/* One load of a model by llama.cpp: the contexts that it makes, and the weights in them.
 *
 * A load is open from the reading of the model's header until that is freed. Only its own thread changes it then. It
 * lives on while a weight lies in its mapping, must not be used, or is to be checked. */
#ifndef PRELOAD_LOAD_H
#define PRELOAD_LOAD_H

#include "digest_check.h"
#include "gguf_file.h"
#include "library.h"
#include "rpk_routes.h"

typedef struct {
    GgmlTensor *tensor; /* NULL once its context is freed */
    GgmlContext *context;
    const rpk_tensor *stored; /* NULL in a plain GGUF, and for a tensor that the file does not list */
    const GgufFile *file;     /* in a checked load of a GGUF, the file that lists it */
    const uint8_t *blocks;    /* and its bytes there */
    rpk_placement placement;  /* without a name if the file does not list it */
    bool is_placed;
    bool awaits_bytes; /* llama.cpp has given it planes for blocks, or will, and nothing has mended that yet */
    bool is_mapped;    /* its data is, or will be, a plane in the container's mapping */
} Weight;

typedef struct {
    GgmlContext *context;
    bool describes_file; /* its tensors are those of a header, and no weights */
    const GgufFile *file;
    GgmlTensor *last_seen;
} Context;

typedef struct Load {
    const Library *library;
    const Ggml *ggml;
    GgufContext *header; /* NULL once the load has ended */
    Container container; /* without contents for a plain GGUF */
    bool is_watched;     /* it is of a container, or a plan is to be written, or it is checked */
    bool is_checked;     /* its weights will be held against the file's */
    bool is_in_ggml;     /* what ggml does for a call is not the loader's doing */

    Context *contexts;
    size_t context_count;
    GgufFile *files;
    Weight *weights;
    size_t weight_count;

    /* These are about the bytes of a container. */
    DigestCheck *digest_check; /* NULL if the user has waived it */
    bool has_started; /* to give the weights their memory */
    size_t earlier_mappings;
    bool loader_maps;
    uint8_t *loader_mapping; /* the file's first byte there; NULL if that is not known */
    bool *is_rebuilt_there;  /* by the index of the tensor */
    uint8_t *scratch;        /* has room for any tensor that has planes */
    size_t scratch_size;

    struct Load *next;
} Load;

/* Takes over the container, which may be empty. */
Load *load_begin(const Library *library, GgufContext *header, const Container *container);

/* The load may be gone afterwards. */
void load_end(Load *load);

void load_add_context(Load *load, GgmlContext *context);

/* `tensors` is the context that describes a file's tensors. It takes over `file`, which may be NULL. */
void load_add_file(Load *load, GgmlContext *tensors, GgufFile *file);

/* Adds the tensors that the loader has made since the last call. Pointers to weights do not outlast it. */
void load_find_weights(Load *load);

/* NULL if the tensor is not one that the loader made. Pointers to other weights do not outlast it. */
Weight *load_weight_of(Load *load, const GgmlTensor *tensor);

void load_set_awaiting(Weight *weight, bool awaits_bytes);

/* Tells all loads that a context is about to be freed. */
void loads_forget_context(const GgmlContext *context);

/* Copies the weight that this tensor is, and returns its load. NULL if no loader has made it. */
const Load *loads_find_weight(const GgmlTensor *tensor, Weight *found);

/* Calls `visit` with each load of a container until it returns true, and returns that. No load changes meanwhile. */
bool loads_visit(bool (*visit)(const Load *, void *), void *argument);

#endif
