#include "pinning.h"

#include "placement.h"

/* A Library lacks these. The list of devices is in another of ggml's libraries, to which only llama.cpp's own leads. */
#define DEVICE_FUNCTIONS(X)                                                                                            \
    X(size_t, ggml_backend_dev_count, (void))                                                                          \
    X(GgmlDevice *, ggml_backend_dev_get, (size_t))                                                                    \
    X(GgmlDevice *, ggml_backend_dev_by_type, (int))                                                                   \
    X(const char *, ggml_backend_dev_name, (GgmlDevice *))                                                             \
    X(GgmlBufferType *, ggml_backend_dev_host_buffer_type, (GgmlDevice *))                                             \
    X(GgmlRegistry *, ggml_backend_dev_backend_reg, (GgmlDevice *))                                                    \
    X(void *, ggml_backend_reg_get_proc_address, (GgmlRegistry *, const char *))

typedef struct {
    DEVICE_FUNCTIONS(GGML_MEMBER)
} Devices;

static bool find_functions(Devices *devices) {
    bool found = true;
#define FIND(result, name, parameters) found = found && find_for_loader(#name, (void *)&devices->name);
    DEVICE_FUNCTIONS(FIND)
#undef FIND
    return found;
}

static GgmlDevice *first_with_pinned_memory(const Devices *devices) {
    for (size_t i = 0; i < devices->ggml_backend_dev_count(); i++) {
        GgmlDevice *device = devices->ggml_backend_dev_get(i);
        if (devices->ggml_backend_dev_host_buffer_type(device)) return device;
    }
    return NULL;
}

/* The CPU's buffer types that have forms of their own, with NULL behind the last. It may be NULL itself. */
static GgmlBufferType **converting_types(const Devices *devices) {
    GgmlDevice *cpu = devices->ggml_backend_dev_by_type(GGML_CPU_DEVICE);
    if (!cpu) return NULL;
    const void *address = devices->ggml_backend_reg_get_proc_address(devices->ggml_backend_dev_backend_reg(cpu),
                                                                     "ggml_backend_dev_get_extra_bufts");
    GgmlBufferType **(*list)(GgmlDevice *) = NULL;
    memcpy((void *)&list, (const void *)&address, sizeof address);
    return list ? list(cpu) : NULL;
}

static bool would_take_planes(const Load *load, GgmlBufferType *type) {
    for (size_t i = 0; i < load->weight_count; i++) {
        const Weight *weight = &load->weights[i];
        if (!weight->tensor || !weight->is_placed || !weight->stored || weight->placement.place != RPK_ON_HOST) continue;
        if (rpk_choose_route(weight->stored, &weight->placement) != RPK_REBUILT) continue;
        rpk_placement there = weight->placement;
        find_placement(load->ggml, type, weight->tensor, &there);
        if (rpk_choose_route(weight->stored, &there) == RPK_FROM_PLANES) return true;
    }
    return false;
}

const char *pinning_device(const Load *load) {
    Devices devices;
    GgmlDevice *device = find_functions(&devices) ? first_with_pinned_memory(&devices) : NULL;
    if (!device) return NULL;
    for (GgmlBufferType **type = converting_types(&devices); type && *type; type++) {
        if (would_take_planes(load, *type)) return devices.ggml_backend_dev_name(device);
    }
    return NULL;
}
