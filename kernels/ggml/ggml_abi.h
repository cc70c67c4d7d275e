/* What repack assumes of ggml's binary interface, in place of ggml's headers. It holds from b5649 to 1.0.
 *
 * The file that includes this first defines GGML_FUNCTIONS(X), with X(result, name, (parameters)) for each function
 * that it calls besides those of GGML_BASIC_FUNCTIONS. It then has them all as the members of a `Ggml`. */
#ifndef REPACK_GGML_ABI_H
#define REPACK_GGML_ABI_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifndef GGML_MAX_NAME /* some projects build their ggml with longer names */
#define GGML_MAX_NAME 64
#endif

enum { GGML_AXES = 4, GGML_NAME_BYTES = GGML_MAX_NAME, GGML_SOURCES = 10, GGML_OP_WORDS = 16 };
enum { GGML_OBJECT_BYTES = 32 }; /* what a context spends on a tensor besides its struct */
enum { GGML_F32 = 0, GGML_I32 = 26 };
enum { GGML_CPU_DEVICE = 0, GGML_GPU_DEVICE = 1 }; /* the kinds after these have changed their numbers */
enum { GGML_FOR_WEIGHTS = 1, GGML_FOR_COMPUTING = 2 }; /* the usages of a buffer */
enum { GGML_SUCCESS = 0 };

typedef struct ggml_context GgmlContext;
typedef struct ggml_cgraph GgmlGraph;
typedef struct ggml_backend GgmlBackend;
typedef struct ggml_backend_device GgmlDevice;
typedef struct ggml_backend_reg GgmlRegistry;
typedef struct ggml_backend_buffer GgmlBuffer;
typedef struct ggml_backend_buffer_type GgmlBufferType;
typedef struct gguf_context GgufContext;

typedef struct GgmlTensor {
    int type;
    GgmlBuffer *buffer;
    int64_t ne[GGML_AXES]; /* the size of each axis, columns first */
    size_t nb[GGML_AXES];  /* and its stride in bytes */
    int op;
    int32_t op_params[GGML_OP_WORDS];
    int32_t flags;
    struct GgmlTensor *src[GGML_SOURCES];
    struct GgmlTensor *view_src;
    size_t view_offs;
    void *data;
    char name[GGML_NAME_BYTES];
    void *extra; /* the backend's own */
    char padding[8];
} GgmlTensor;

typedef struct {
    size_t size;
    void *memory;
    bool no_alloc; /* its tensors get no data */
} GgmlContextOptions;

typedef struct {
    bool no_alloc;
    GgmlContext **tensors; /* gets a context that describes the file's tensors; may be NULL */
} GgufOptions;

#define GGML_BASIC_FUNCTIONS(X)                                                                                        \
    X(GgmlContext *, ggml_init, (GgmlContextOptions))                                                                  \
    X(void, ggml_free, (GgmlContext *))                                                                                \
    X(size_t, ggml_tensor_overhead, (void))                                                                            \
    X(GgmlTensor *, ggml_new_tensor_4d, (GgmlContext *, int, int64_t, int64_t, int64_t, int64_t))                      \
    X(GgmlTensor *, ggml_view_2d, (GgmlContext *, GgmlTensor *, int64_t, int64_t, size_t, size_t))                     \
    X(const char *, ggml_get_name, (const GgmlTensor *))                                                               \
    X(void *, ggml_get_data, (const GgmlTensor *))                                                                     \
    X(size_t, ggml_nbytes, (const GgmlTensor *))

#ifndef GGML_FUNCTIONS
#define GGML_FUNCTIONS(X)
#endif

/* NOLINTNEXTLINE(bugprone-macro-parentheses): these are parts of a declaration */
#define GGML_MEMBER(result, name, parameters) result(*name) parameters;

typedef struct {
    GGML_BASIC_FUNCTIONS(GGML_MEMBER)
    GGML_FUNCTIONS(GGML_MEMBER)
} Ggml;

/* Has this ggml make a tensor and a view of it, and tells whether their fields lie where GgmlTensor has them. */
static inline bool ggml_structs_match(const Ggml *ggml) {
    static const int64_t SHAPE[GGML_AXES] = {2, 3, 5, 7};
    static const size_t STRIDES[GGML_AXES] = {4, 8, 24, 120};
    enum { CONTEXT_BYTES = 1 << 13, VIEW_OFFSET = 8 };
    if (ggml->ggml_tensor_overhead() != GGML_OBJECT_BYTES + sizeof(GgmlTensor)) return false;
    GgmlContext *context = ggml->ggml_init((GgmlContextOptions){.size = CONTEXT_BYTES});
    if (!context) return false;

    GgmlTensor *whole = ggml->ggml_new_tensor_4d(context, GGML_I32, SHAPE[0], SHAPE[1], SHAPE[2], SHAPE[3]);
    const GgmlTensor *view = ggml->ggml_view_2d(context, whole, SHAPE[0], 1, STRIDES[1], VIEW_OFFSET);
    const bool has_shape = whole->type == GGML_I32 && memcmp(whole->ne, SHAPE, sizeof SHAPE) == 0 &&
                           memcmp(whole->nb, STRIDES, sizeof STRIDES) == 0;
    const bool has_links = view->src[0] == whole && view->view_src == whole && view->view_offs == VIEW_OFFSET;
    const bool has_contents = whole->data && whole->data == ggml->ggml_get_data(whole) && !whole->buffer &&
                              !whole->extra && whole->name == ggml->ggml_get_name(whole);
    ggml->ggml_free(context);
    return has_shape && has_links && has_contents;
}

#endif
