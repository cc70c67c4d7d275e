/* ggml's functions. With LOADS_GGML they are found at run time, and otherwise by the linker. */
#ifndef RUNNER_LIBRARY_H
#define RUNNER_LIBRARY_H

#define PROGRAM "repack-runner"
#define PROTOCOL "2"
#include "../../remote/session.h"

#include <ctype.h>
#include <fcntl.h>

typedef void (*GgmlLogger)(int level, const char *text, void *unused);
typedef void (*GgmlAbortHandler)(const char *message);

#define GGML_COMMON_FUNCTIONS(X)                                                                                       \
    X(void, ggml_log_set, (GgmlLogger, void *))                                                                        \
    X(const char *, ggml_status_to_string, (int))                                                                      \
    X(bool, ggml_validate_row_data, (int, const void *, size_t))                                                       \
    X(const char *, ggml_type_name, (int))                                                                             \
    X(int64_t, ggml_blck_size, (int))                                                                                  \
    X(GgmlTensor *, ggml_set_name, (GgmlTensor *, const char *))                                                       \
    X(GgmlTensor *, ggml_get_first_tensor, (const GgmlContext *))                                                      \
    X(GgmlTensor *, ggml_get_next_tensor, (const GgmlContext *, GgmlTensor *))                                         \
    X(GgmlTensor *, ggml_view_3d, (GgmlContext *, GgmlTensor *, int64_t, int64_t, int64_t, size_t, size_t, size_t))    \
    X(GgmlTensor *, ggml_permute, (GgmlContext *, GgmlTensor *, int, int, int, int))                                   \
    X(GgmlTensor *, ggml_mul_mat, (GgmlContext *, GgmlTensor *, GgmlTensor *))                                         \
    X(GgmlTensor *, ggml_mul_mat_id, (GgmlContext *, GgmlTensor *, GgmlTensor *, GgmlTensor *))                        \
    X(GgmlTensor *, ggml_get_rows, (GgmlContext *, GgmlTensor *, GgmlTensor *))                                        \
    X(GgmlTensor *, ggml_argsort, (GgmlContext *, GgmlTensor *, int))                                                  \
    X(size_t, ggml_graph_overhead_custom, (size_t, bool))                                                              \
    X(GgmlGraph *, ggml_new_graph_custom, (GgmlContext *, size_t, bool))                                               \
    X(void, ggml_build_forward_expand, (GgmlGraph *, GgmlTensor *))                                                    \
    X(void, ggml_backend_load_all_from_path, (const char *))                                                           \
    X(const char *, ggml_backend_reg_name, (GgmlRegistry *))                                                           \
    X(void *, ggml_backend_reg_get_proc_address, (GgmlRegistry *, const char *))                                       \
    X(size_t, ggml_backend_dev_count, (void))                                                                          \
    X(GgmlDevice *, ggml_backend_dev_get, (size_t))                                                                    \
    X(GgmlDevice *, ggml_backend_dev_by_type, (int))                                                                   \
    X(int, ggml_backend_dev_type, (GgmlDevice *))                                                                      \
    X(const char *, ggml_backend_dev_name, (GgmlDevice *))                                                             \
    X(const char *, ggml_backend_dev_description, (GgmlDevice *))                                                      \
    X(void, ggml_backend_dev_memory, (GgmlDevice *, size_t *, size_t *))                                               \
    X(GgmlRegistry *, ggml_backend_dev_backend_reg, (GgmlDevice *))                                                    \
    X(GgmlBackend *, ggml_backend_dev_init, (GgmlDevice *, const char *))                                              \
    X(GgmlBufferType *, ggml_backend_dev_buffer_type, (GgmlDevice *))                                                  \
    X(bool, ggml_backend_dev_supports_op, (GgmlDevice *, const GgmlTensor *))                                          \
    X(bool, ggml_backend_dev_supports_buft, (GgmlDevice *, GgmlBufferType *))                                          \
    X(bool, ggml_backend_dev_offload_op, (GgmlDevice *, const GgmlTensor *))                                           \
    X(const char *, ggml_backend_buft_name, (GgmlBufferType *))                                                        \
    X(bool, ggml_backend_buft_is_host, (GgmlBufferType *))                                                             \
    X(size_t, ggml_backend_buft_get_alignment, (GgmlBufferType *))                                                     \
    X(size_t, ggml_backend_buft_get_max_size, (GgmlBufferType *))                                                      \
    X(size_t, ggml_backend_buft_get_alloc_size, (GgmlBufferType *, const GgmlTensor *))                                \
    X(GgmlBuffer *, ggml_backend_buft_alloc_buffer, (GgmlBufferType *, size_t))                                        \
    X(GgmlBuffer *, ggml_backend_alloc_ctx_tensors_from_buft, (GgmlContext *, GgmlBufferType *))                       \
    X(void *, ggml_backend_buffer_get_base, (GgmlBuffer *))                                                            \
    X(void, ggml_backend_buffer_set_usage, (GgmlBuffer *, int))                                                        \
    X(void, ggml_backend_buffer_clear, (GgmlBuffer *, uint8_t))                                                        \
    X(void, ggml_backend_buffer_reset, (GgmlBuffer *))                                                                 \
    X(void, ggml_backend_buffer_free, (GgmlBuffer *))                                                                  \
    X(int, ggml_backend_tensor_alloc, (GgmlBuffer *, GgmlTensor *, void *))                                            \
    X(int, ggml_backend_view_init, (GgmlTensor *))                                                                     \
    X(void, ggml_backend_tensor_set, (GgmlTensor *, const void *, size_t, size_t))                                     \
    X(void, ggml_backend_tensor_get, (const GgmlTensor *, void *, size_t, size_t))                                     \
    X(void, ggml_backend_synchronize, (GgmlBackend *))                                                                 \
    X(int, ggml_backend_graph_compute, (GgmlBackend *, GgmlGraph *))

/* Older versions lack these two sets, and their members are then NULL. */
#define GGML_LATER_FUNCTIONS(X)                                                                                        \
    X(const char *, ggml_version, (void))                                                                              \
    X(const char *, ggml_commit, (void))                                                                               \
    X(GgmlAbortHandler, ggml_set_abort_callback, (GgmlAbortHandler))
#define GGML_PRECISION_FUNCTIONS(X)                                                                                    \
    X(bool, ggml_prec_set_acc, (GgmlTensor *, int))                                                                    \
    X(bool, ggml_prec_set_src, (GgmlTensor *, int, int))

#define GGML_FUNCTIONS(X) GGML_COMMON_FUNCTIONS(X) GGML_LATER_FUNCTIONS(X) GGML_PRECISION_FUNCTIONS(X)
#include "../ggml_abi.h"

static Ggml ggml;

#ifdef LOADS_GGML
#include <dlfcn.h>

static Outcome find_functions(const char *library) {
    if (!library) return refuse("it was given no --library");
    if (!dlopen(library, RTLD_NOW | RTLD_GLOBAL)) return refuse(dlerror());
    void *everything = dlopen(NULL, RTLD_NOW); /* where llama.cpp would find them, which includes LD_PRELOAD */
    void *address = NULL;
#define FIND(result, name, parameters)                                                                                 \
    address = dlsym(everything, #name);                                                                                \
    memcpy((void *)&ggml.name, (const void *)&address, sizeof address);
#define NAME_OF(result, name, parameters) #name,
    GGML_BASIC_FUNCTIONS(FIND)
    GGML_FUNCTIONS(FIND)
    static const char *const NEEDED[] = {GGML_BASIC_FUNCTIONS(NAME_OF) GGML_COMMON_FUNCTIONS(NAME_OF) NULL};
    for (const char *const *name = NEEDED; *name; name++) {
        if (!dlsym(everything, *name)) return stop(FAILED, 0, "it lacks the function %s", *name);
    }
    return GO_ON;
}
#else
/* NOLINTBEGIN(bugprone-macro-parentheses): these are parts of declarations */
#define DECLARE(result, name, parameters) result name parameters;
#define DECLARE_WEAK(result, name, parameters) __attribute__((weak)) result name parameters;
#define TAKE(result, name, parameters) ggml.name = name;
/* NOLINTEND(bugprone-macro-parentheses) */
GGML_BASIC_FUNCTIONS(DECLARE)
GGML_COMMON_FUNCTIONS(DECLARE)
#ifdef __ELF__
GGML_LATER_FUNCTIONS(DECLARE_WEAK)
GGML_PRECISION_FUNCTIONS(DECLARE_WEAK)
#else /* other formats' linkers refuse a weak name that no library has */
GGML_LATER_FUNCTIONS(DECLARE)
#endif

static Outcome find_functions(const char *library) {
    if (library) return refuse("this runner is linked with its ggml, and takes no --library");
    GGML_BASIC_FUNCTIONS(TAKE)
    GGML_COMMON_FUNCTIONS(TAKE)
    GGML_LATER_FUNCTIONS(TAKE)
#ifdef __ELF__
    GGML_PRECISION_FUNCTIONS(TAKE)
#endif
    return GO_ON;
}
#endif

/* ---- What ggml says ---- */

static char log_text[1 << 16]; /* the only place where backends tell of their drivers */

static void keep_log(int level, const char *text, void *unused) {
    enum { WARNING = 3, CONTINUED = 5 };
    static int current;
    (void)unused;
    if (level != CONTINUED) current = level;
    if (current >= WARNING) fputs(text, stderr);
    strncat(log_text, text, sizeof log_text - 1 - strlen(log_text));
}

/* In place of ggml's own, whose backtrace would push the cause out of the host's message. */
static void print_abort(const char *message) { fprintf(stderr, "%s\n", message); }

/* ---- Types ---- */

static int type_count;

/* ggml does not export the number, and reads past its table when asked for the name of a later type. Only its
 * validation tests the range. That divides by zero for a retired type, so the search comes from above. */
static int count_types(void) {
    enum { MOST_TYPES = 256 };
#ifdef _WIN32
    const int nowhere = open("NUL", O_WRONLY);
#else
    const int nowhere = open("/dev/null", O_WRONLY);
#endif
    const int kept_stderr = dup(2);
    const bool is_silenced = nowhere >= 0 && kept_stderr >= 0 && dup2(nowhere, 2) >= 0; /* it complains of each */
    int count = MOST_TYPES;
    while (count > 0 && !ggml.ggml_validate_row_data(count - 1, payload, 0)) count--;
    if (is_silenced) dup2(kept_stderr, 2);
    if (nowhere >= 0) close(nowhere);
    if (kept_stderr >= 0) close(kept_stderr);
    return count;
}

static bool equal_but_for_case(const char *one, const char *other) {
    for (; tolower((unsigned char)*one) == tolower((unsigned char)*other); one++, other++) {
        if (!*one) return true;
    }
    return false;
}

/* Finds a type by its name, since forks number their types differently. Returns -1 if there is none. */
static int find_type(const char *name) {
    for (int id = 0; id < type_count; id++) {
        const char *known = ggml.ggml_type_name(id);
        if (known && equal_but_for_case(known, name)) return id;
    }
    return -1;
}

/* ---- The start ---- */

static Outcome start_ggml(const char *library, const char *backends) {
    if (find_functions(library) == END_SESSION) return END_SESSION;
    ggml.ggml_log_set(keep_log, NULL);
    if (ggml.ggml_set_abort_callback) ggml.ggml_set_abort_callback(print_abort);
    if (!ggml_structs_match(&ggml)) return refuse("its struct ggml_tensor differs from the one that repack knows");
    type_count = count_types();
    ggml.ggml_backend_load_all_from_path(backends);
    return GO_ON;
}

static GgmlContext *new_context(size_t tensors, size_t more_bytes) {
    return ggml.ggml_init((GgmlContextOptions){tensors * ggml.ggml_tensor_overhead() + more_bytes, NULL, true});
}

#endif
