/* What the libraries that plant faults in ggml's CPU backend share. */
#ifndef STAND_IN_H
#define STAND_IN_H

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <dlfcn.h>
#include <ggml-backend.h>
#include <ggml-cpu.h>
#include <stdlib.h>
#include <string.h>

static inline bool is(const char *setting, const char *value) {
    const char *given = getenv(setting);
    return given && strcmp(given, value) == 0;
}

static inline enum ggml_status compute_alone(struct ggml_tensor *node, struct ggml_cplan *plan) {
    enum ggml_status (*compute)(struct ggml_cgraph *, struct ggml_cplan *) = dlsym(RTLD_NEXT, "ggml_graph_compute");
    struct ggml_context *context = ggml_init((struct ggml_init_params){ggml_graph_overhead_custom(1, false), NULL, true});
    struct ggml_cgraph *alone = ggml_new_graph_custom(context, 1, false);
    ggml_graph_add_node(alone, node);
    const enum ggml_status status = compute(alone, plan);
    ggml_free(context);
    return status;
}

static inline void upload(struct ggml_tensor *tensor, const void *data, size_t offset, size_t size) {
    void (*set)(struct ggml_tensor *, const void *, size_t, size_t) = dlsym(RTLD_NEXT, "ggml_backend_tensor_set");
    set(tensor, data, offset, size);
}

#endif
