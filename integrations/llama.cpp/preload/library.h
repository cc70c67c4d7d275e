/* Finds the ggml that a call was meant for, and tells what made the call. */
#ifndef PRELOAD_LIBRARY_H
#define PRELOAD_LIBRARY_H

#define GGML_FUNCTIONS(X)                                                                                              \
    X(GgufContext *, gguf_init_from_file, (const char *, GgufOptions))                                                 \
    X(void, gguf_free, (GgufContext *))                                                                                \
    X(int64_t, gguf_find_key, (const GgufContext *, const char *))                                                     \
    X(size_t, gguf_get_data_offset, (const GgufContext *))                                                             \
    X(size_t, gguf_get_tensor_offset, (const GgufContext *, int64_t))                                                  \
    X(GgmlTensor *, ggml_get_first_tensor, (const GgmlContext *))                                                      \
    X(GgmlTensor *, ggml_get_next_tensor, (const GgmlContext *, GgmlTensor *))                                         \
    X(GgmlTensor *, ggml_get_tensor, (GgmlContext *, const char *))                                                    \
    X(const char *, ggml_type_name, (int))                                                                             \
    X(bool, ggml_is_quantized, (int))                                                                                  \
    X(bool, ggml_validate_row_data, (int, const void *, size_t))                                                       \
    X(int, ggml_graph_n_nodes, (GgmlGraph *))                                                                          \
    X(GgmlTensor *, ggml_graph_node, (GgmlGraph *, int))                                                               \
    X(int, ggml_backend_dev_type, (GgmlDevice *))                                                                      \
    X(GgmlBuffer *, ggml_backend_dev_buffer_from_host_ptr, (GgmlDevice *, void *, size_t, size_t))                     \
    X(const char *, ggml_backend_buft_name, (GgmlBufferType *))                                                        \
    X(GgmlDevice *, ggml_backend_buft_get_device, (GgmlBufferType *))                                                  \
    X(bool, ggml_backend_buft_is_host, (GgmlBufferType *))                                                             \
    X(size_t, ggml_backend_buft_get_alloc_size, (GgmlBufferType *, const GgmlTensor *))                                \
    X(GgmlBuffer *, ggml_backend_buft_alloc_buffer, (GgmlBufferType *, size_t))                                        \
    X(GgmlBuffer *, ggml_backend_alloc_ctx_tensors_from_buft, (GgmlContext *, GgmlBufferType *))                       \
    X(void, ggml_backend_buffer_free, (GgmlBuffer *))                                                                  \
    X(void *, ggml_backend_buffer_get_base, (GgmlBuffer *))                                                            \
    X(GgmlBufferType *, ggml_backend_buffer_get_type, (GgmlBuffer *))                                                  \
    X(int, ggml_backend_buffer_init_tensor, (GgmlBuffer *, GgmlTensor *))                                              \
    X(int, ggml_backend_tensor_alloc, (GgmlBuffer *, GgmlTensor *, void *))                                            \
    X(void, ggml_backend_tensor_set, (GgmlTensor *, const void *, size_t, size_t))                                     \
    X(void, ggml_backend_tensor_set_async, (GgmlBackend *, GgmlTensor *, const void *, size_t, size_t))                \
    X(void, ggml_backend_tensor_get, (const GgmlTensor *, void *, size_t, size_t))                                     \
    X(int, ggml_backend_graph_compute, (GgmlBackend *, GgmlGraph *))                                                   \
    X(int, ggml_backend_sched_graph_compute_async, (GgmlScheduler *, GgmlGraph *))

#include <stdio.h>

typedef struct ggml_backend_sched GgmlScheduler;

#include "ggml_abi.h"

/* One copy of ggml. A Python process can have several, each from a package of its own. */
typedef struct Library {
    Ggml ggml;
    GgufContext *(*gguf_init_from_file_ptr)(FILE *, GgufOptions); /* which older versions lack */
    const char *path;
    const char *missing; /* a function that it lacks, if there is one */
    struct Library *next;
} Library;

/* The library that the code at `caller` would have called without this one. */
const Library *library_of(const void *caller);

typedef enum {
    NO_LOADER,
    STOCK_LOADER,
    PATCHED_LOADER, /* which reads containers itself */
} Loader;

/* Looks for llama.cpp's loading of a model among this thread's callers. */
Loader loader_on_the_stack(void);

#endif
