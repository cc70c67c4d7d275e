/* ggml's devices: what they are, and their backends. */
#ifndef RUNNER_DEVICES_H
#define RUNNER_DEVICES_H

#include "library.h"

#define MAX_BACKENDS 16

static GgmlDevice *chosen_device;
static int thread_count; /* of the backends that run on the CPU */

typedef void (*AnyFunction)(void); /* compilers let this one type be cast to any other function's */

static void *backend_address(GgmlDevice *device, const char *name) {
    return ggml.ggml_backend_reg_get_proc_address(ggml.ggml_backend_dev_backend_reg(device), name);
}

static AnyFunction backend_function(GgmlDevice *device, const char *name) {
    const union { void *address; AnyFunction function; } found = {backend_address(device, name)};
    return found.function;
}

static bool is_cpu(GgmlDevice *device) { return ggml.ggml_backend_dev_type(device) == GGML_CPU_DEVICE; }

/* Tells whether it helps the CPU, as BLAS does. That kind was 2 until integrated GPUs took the number. */
static bool is_accelerator(GgmlDevice *device) {
    const int kind = ggml.ggml_backend_dev_type(device);
    return kind == 3 || (kind == 2 && ggml.ggml_backend_buft_is_host(ggml.ggml_backend_dev_buffer_type(device)));
}

static const char *kind_of_device(GgmlDevice *device) {
    const int kind = ggml.ggml_backend_dev_type(device);
    if (kind == GGML_CPU_DEVICE) return "cpu";
    if (kind == GGML_GPU_DEVICE) return "gpu";
    return kind == 2 && !is_accelerator(device) ? "igpu" : "other";
}

/* Adds to the reply's payload, which has `length` bytes so far, and returns its new length. */
static size_t append(size_t length, const char *text, char ending) {
    const size_t room = MAX_PAYLOAD - length;
    const int added = snprintf((char *)payload + length, room, "%s%c", text ? text : "", ending);
    return added < 0 || (size_t)added >= room ? length : length + (size_t)added;
}

/* The OpenCL backend sets a device up when it is first asked about an operation, and crashes if asked this before. */
static size_t largest_buffer(GgmlDevice *device) {
    GgmlContext *context = new_context(1, 0);
    ggml.ggml_backend_dev_supports_op(device, ggml.ggml_new_tensor_4d(context, GGML_F32, 1, 1, 1, 1));
    ggml.ggml_free(context);
    return ggml.ggml_backend_buft_get_max_size(ggml.ggml_backend_dev_buffer_type(device));
}

static size_t append_features(size_t length, GgmlDevice *device) {
    typedef struct { const char *name, *value; } Feature;
    typedef const Feature *(*ListFeatures)(GgmlRegistry *);
    const ListFeatures list = (ListFeatures)backend_function(device, "ggml_backend_get_features");
    for (const Feature *one = list ? list(ggml.ggml_backend_dev_backend_reg(device)) : NULL; one && one->name; one++) {
        length = append(length, one->name, '=');
        length = append(length, one->value, '\n');
    }
    return append(length, "", 0);
}

static Outcome describe(uint64_t index) {
    if (index >= ggml.ggml_backend_dev_count()) return refuse("there is no such device");
    GgmlDevice *device = ggml.ggml_backend_dev_get((size_t)index);
    size_t free_bytes = 0, total_bytes = 0;
    ggml.ggml_backend_dev_memory(device, &free_bytes, &total_bytes);

    put64(payload, total_bytes);
    put64(payload + 8, largest_buffer(device));
    size_t length = 16;
    length = append(length, ggml.ggml_backend_dev_name(device), 0);
    length = append(length, ggml.ggml_backend_dev_description(device), 0);
    length = append(length, kind_of_device(device), 0);
    length = append(length, ggml.ggml_backend_reg_name(ggml.ggml_backend_dev_backend_reg(device)), 0);
    length = append(length, ggml.ggml_version ? ggml.ggml_version() : NULL, 0);
    length = append(length, ggml.ggml_commit ? ggml.ggml_commit() : NULL, 0);
    length = append_features(length, device);
    length = append(length, log_text, 0);
    return reply(DONE, 0, length);
}

static int core_count(void) {
#ifdef _WIN32
    return (int)GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
#else
    return (int)sysconf(_SC_NPROCESSORS_ONLN);
#endif
}

/* Returns the device's backend, which is opened when it is first needed, or NULL if ggml cannot open it. */
static GgmlBackend *backend_of(GgmlDevice *device) {
    static struct { GgmlDevice *device; GgmlBackend *backend; } opened[MAX_BACKENDS];
    size_t slot = 0;
    while (slot < MAX_BACKENDS && opened[slot].device && opened[slot].device != device) slot++;
    if (slot == MAX_BACKENDS) return NULL;
    if (opened[slot].device) return opened[slot].backend;

    typedef void (*SetThreads)(GgmlBackend *, int);
    GgmlBackend *backend = ggml.ggml_backend_dev_init(device, NULL);
    const SetThreads set_threads = (SetThreads)backend_function(device, "ggml_backend_set_n_threads");
    if (backend && set_threads) set_threads(backend, thread_count ? thread_count : core_count());
    opened[slot].device = device;
    opened[slot].backend = backend;
    return backend;
}

static Outcome open_device(uint64_t index) {
    if (index >= ggml.ggml_backend_dev_count()) return refuse("there is no such device");
    if (chosen_device) return refuse("a device is open already");
    chosen_device = ggml.ggml_backend_dev_get((size_t)index);
    return backend_of(chosen_device) ? reply(DONE, 0, 0) : refuse("ggml cannot open the device");
}

#endif
