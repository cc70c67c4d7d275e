/* A backend for GGML_BACKEND_PATH, with a GPU that computes nothing. Like CUDA's and Vulkan's it offers pinned memory,
 * unless it is built with -DLIKE_METAL. It is good for loading a model with no layer on it. */
#include <ggml-backend-impl.h>

/* NOLINTBEGIN(misc-unused-parameters): ggml dictates them */

static const char *name(ggml_backend_dev_t device) { return "GPU0"; }

static void memory(ggml_backend_dev_t device, size_t *free, size_t *total) { *free = *total = 1 << 30; }

static enum ggml_backend_dev_type type(ggml_backend_dev_t device) { return GGML_BACKEND_DEVICE_TYPE_GPU; }

static void describe(ggml_backend_dev_t device, struct ggml_backend_dev_props *properties) {
    properties->name = properties->description = name(device);
    properties->type = type(device);
}

static ggml_backend_buffer_type_t plain_memory(ggml_backend_dev_t device) { return ggml_backend_cpu_buffer_type(); }

static bool supports(ggml_backend_dev_t device, const struct ggml_tensor *node) { return true; }

static struct ggml_backend_device gpu = {
    .iface = {
        .get_name = name,
        .get_description = name,
        .get_memory = memory,
        .get_type = type,
        .get_props = describe,
        .get_buffer_type = plain_memory,
#ifndef LIKE_METAL
        .get_host_buffer_type = plain_memory,
#endif
        .supports_op = supports,
    },
};

static const char *backend_name(ggml_backend_reg_t backend) { return "GPU"; }

static size_t device_count(ggml_backend_reg_t backend) { return 1; }

static ggml_backend_dev_t device_at(ggml_backend_reg_t backend, size_t index) { return &gpu; }

/* NOLINTEND(misc-unused-parameters) */

ggml_backend_reg_t ggml_backend_init(void) {
    static struct ggml_backend_reg backend = {GGML_BACKEND_API_VERSION, {backend_name, device_count, device_at}};
    gpu.reg = &backend;
    return &backend;
}
