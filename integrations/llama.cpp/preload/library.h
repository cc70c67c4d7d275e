/* Finds the ggml that a call was meant for, and tells what made the call. */
#ifndef PRELOAD_LIBRARY_H
#define PRELOAD_LIBRARY_H

#define GGML_LOADING_FUNCTIONS(X)                                                                                      \
    X(GgufContext *, gguf_init_from_file, (const char *, GgufOptions))                                                 \
    X(void, gguf_free, (GgufContext *))                                                                                \
    X(int64_t, gguf_find_key, (const GgufContext *, const char *))                                                     \
    X(size_t, gguf_get_data_offset, (const GgufContext *))                                                             \
    X(size_t, gguf_get_tensor_offset, (const GgufContext *, int64_t))                                                  \
    X(GgmlTensor *, ggml_get_first_tensor, (const GgmlContext *))                                                      \
    X(GgmlTensor *, ggml_get_next_tensor, (const GgmlContext *, GgmlTensor *))                                         \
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
    X(void, ggml_backend_sched_set_eval_callback, (GgmlScheduler *, GgmlNodeCallback, void *))                         \
    X(bool, ggml_backend_sched_alloc_graph, (GgmlScheduler *, GgmlGraph *))                                            \
    X(void, ggml_backend_sched_synchronize, (GgmlScheduler *))                                                         \
    X(void, ggml_backend_sched_free, (GgmlScheduler *))                                                                \
    X(int, ggml_backend_sched_graph_compute_async, (GgmlScheduler *, GgmlGraph *))

/* Only `repack run --check` needs these. */
#define GGML_CHECKING_FUNCTIONS(X)                                                                                     \
    X(int64_t, gguf_get_n_tensors, (const GgufContext *))                                                              \
    X(GgmlTensor *, ggml_get_tensor, (GgmlContext *, const char *))                                                    \
    X(const char *, ggml_op_name, (int))                                                                               \
    X(const char *, ggml_op_desc, (const GgmlTensor *))                                                                \
    X(const GgmlTypeTraits *, ggml_get_type_traits, (int))                                                             \
    X(bool, ggml_is_contiguous, (const GgmlTensor *))                                                                  \
    X(size_t, ggml_graph_overhead_custom, (size_t, bool))                                                              \
    X(GgmlGraph *, ggml_new_graph_custom, (GgmlContext *, size_t, bool))                                               \
    X(void, ggml_build_forward_expand, (GgmlGraph *, GgmlTensor *))                                                    \
    X(GgmlGraph *, ggml_graph_dup, (GgmlContext *, GgmlGraph *, bool))                                                 \
    X(int, ggml_graph_size, (GgmlGraph *))                                                                             \
    X(GgmlTensor **, ggml_graph_nodes, (GgmlGraph *))                                                                  \
    X(const char *, ggml_backend_name, (GgmlBackend *))                                                                \
    X(GgmlDevice *, ggml_backend_get_device, (GgmlBackend *))                                                          \
    X(bool, ggml_backend_supports_op, (GgmlBackend *, const GgmlTensor *))                                             \
    X(void, ggml_backend_synchronize, (GgmlBackend *))                                                                 \
    X(const char *, ggml_backend_dev_name, (GgmlDevice *))                                                             \
    X(GgmlRegistry *, ggml_backend_dev_backend_reg, (GgmlDevice *))                                                    \
    X(GgmlBackend *, ggml_backend_dev_init, (GgmlDevice *, const char *))                                              \
    X(GgmlBufferType *, ggml_backend_dev_buffer_type, (GgmlDevice *))                                                  \
    X(const char *, ggml_backend_reg_name, (GgmlRegistry *))                                                           \
    X(void *, ggml_backend_reg_get_proc_address, (GgmlRegistry *, const char *))                                       \
    X(int, ggml_backend_buffer_get_usage, (GgmlBuffer *))                                                              \
    X(void, ggml_backend_buffer_set_usage, (GgmlBuffer *, int))                                                        \
    X(void, ggml_backend_buffer_clear, (GgmlBuffer *, uint8_t))                                                        \
    X(int, ggml_backend_sched_get_n_backends, (GgmlScheduler *))                                                       \
    X(GgmlBackend *, ggml_backend_sched_get_backend, (GgmlScheduler *, int))                                           \
    X(int, ggml_backend_sched_get_n_splits, (GgmlScheduler *))                                                         \
    X(GgmlBackend *, ggml_backend_sched_get_tensor_backend, (GgmlScheduler *, GgmlTensor *))                           \
    X(GgufContext *, gguf_init_empty, (void))                                                                          \
    X(void, gguf_set_arr_data, (GgufContext *, const char *, int, const void *, size_t))                               \
    X(void, gguf_set_arr_str, (GgufContext *, const char *, const char **, size_t))                                    \
    X(void, gguf_add_tensor, (GgufContext *, const GgmlTensor *))                                                      \
    X(bool, gguf_write_to_file, (const GgufContext *, const char *, bool))                                             \
    X(int, gguf_get_kv_type, (const GgufContext *, int64_t))                                                           \
    X(int, gguf_get_arr_type, (const GgufContext *, int64_t))                                                          \
    X(size_t, gguf_get_arr_n, (const GgufContext *, int64_t))                                                          \
    X(const void *, gguf_get_arr_data, (const GgufContext *, int64_t))                                                 \
    X(const char *, gguf_get_arr_str, (const GgufContext *, int64_t, size_t))

#define GGML_FUNCTIONS(X) GGML_LOADING_FUNCTIONS(X) GGML_CHECKING_FUNCTIONS(X)

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

typedef struct ggml_backend_sched GgmlScheduler;

struct GgmlTensor;
typedef bool (*GgmlNodeCallback)(struct GgmlTensor *node, bool asks, void *argument);

typedef struct {
    const char *name;
    int64_t block_values;
    int64_t interleave;
    size_t block_bytes;
    bool is_quantized;
    void (*to_float)(const void *blocks, float *values, int64_t count); /* NULL for integers, and perhaps for f32 */
} GgmlTypeTraits;

#include "ggml_abi.h"

#define HOOK __attribute__((visibility("default")))

/* One copy of ggml. A Python process can have several, each from a package of its own. */
typedef struct Library {
    Ggml ggml;
    GgufContext *(*gguf_init_from_file_ptr)(FILE *, GgufOptions); /* which older versions lack */
    const char *path;
    const char *missing;           /* a function that it lacks, if there is one */
    const char *missing_for_check; /* the same, of GGML_CHECKING_FUNCTIONS */
    struct Library *next;
} Library;

/* The library that the code at `caller` would have called without this one. */
const Library *library_of(const void *caller);

/* Whether its functions and structs are the known ones. It says why not. */
bool library_is_known(const Library *library, bool for_check);

typedef enum {
    NO_LOADER,
    STOCK_LOADER,
    PATCHED_LOADER, /* which reads containers itself */
} Loader;

/* Looks for llama.cpp's loading of a model among this thread's callers. */
Loader loader_on_the_stack(void);

/* Sets the function pointer at `pointer` to what that loader knows by this name. Returns false if it knows nothing. */
bool find_for_loader(const char *name, void *pointer);

#endif
