/* The one tensor that the runner holds: where llama.cpp would put it, and its upload. */
#ifndef RUNNER_WEIGHTS_H
#define RUNNER_WEIGHTS_H

#include "calls.h"
#include "devices.h"
#include "staging.h"

#define MAX_COPIES 256
#define MAX_PLANES 16

enum { ON_DEVICE, ON_HOST, COPIED_FOR_A_CALL };           /* what PLACE is asked for */
enum { PLACED = 0, UNKNOWN_TYPE, NO_PRODUCT, NO_MEMORY }; /* and its answers */

typedef struct {
    GgmlDevice *device;
    GgmlBufferType *type; /* NULL if none suits */
} Home;

static bool may_repack = true;

static struct {
    GgmlContext *context;
    GgmlBuffer *buffer;
    GgmlTensor *copies[MAX_COPIES]; /* a benchmark rotates them past the cache */
    size_t copy_count;
    Home home;
    bool is_copied_for_a_call;
    const char *family; /* of the planes that the backend would take, or NULL */
    bool uploaded;
} weights;

/* ---- Backends that take a container's planes ----
 *
 * repack's patch for llama.cpp declares these in ggml-planes.h, which a stock ggml lacks. Their name has a version. */

typedef struct {
    const char *name;
    const void *data;
    size_t size;
} Plane;

typedef struct {
    const char *(*family)(GgmlBufferType *, const GgmlTensor *);
    bool (*set_planes)(GgmlTensor *, const Plane *, size_t count);
} PlanesApi; /* the start of ggml_planes_api */

static const PlanesApi *planes_api(void) { return backend_address(weights.home.device, "ggml_planes_api_v1"); }

/* ---- The choice of a buffer type, in llama.cpp's order ---- */

/* Returns that home if it suits the call. A backend looks at the weights' buffer, so they get an empty one for this. */
static Home if_suitable(GgmlDevice *device, GgmlBufferType *type, const Call *call) {
    GgmlTensor *matrix = weights.copies[0];
    matrix->buffer = ggml.ggml_backend_buft_alloc_buffer(type, 0);
    const bool suits = matrix->buffer && supports(device, call, matrix);
    ggml.ggml_backend_buffer_free(matrix->buffer);
    matrix->buffer = NULL;
    return (Home){device, suits ? type : NULL};
}

static Home own_home(GgmlDevice *device, const Call *call) {
    return if_suitable(device, ggml.ggml_backend_dev_buffer_type(device), call);
}

/* A device's extra buffer types are those that repack. */
static Home extra_home(GgmlDevice *device, const Call *call) {
    typedef GgmlBufferType **(*ListTypes)(GgmlDevice *);
    const ListTypes list = (ListTypes)backend_function(device, "ggml_backend_dev_get_extra_bufts");
    Home home = {device, NULL};
    for (GgmlBufferType **type = list ? list(device) : NULL; type && *type && !home.type; type++) {
        home = if_suitable(device, *type, call);
    }
    return home;
}

static Home home_on_host(const Call *call) {
    Home home = {ggml.ggml_backend_dev_by_type(GGML_CPU_DEVICE), NULL};
    GgmlDevice *cpu = home.device;
    if (!cpu) return home;
    for (size_t i = 0; i < ggml.ggml_backend_dev_count() && !home.type; i++) {
        GgmlDevice *other = ggml.ggml_backend_dev_get(i);
        if (is_accelerator(other) && ggml.ggml_backend_dev_buffer_type(other) != ggml.ggml_backend_dev_buffer_type(cpu))
            home = own_home(other, call);
    }
    if (!home.type && may_repack) home = extra_home(cpu, call);
    return home.type ? home : own_home(cpu, call);
}

static Home choose_home(uint64_t where, const Call *call) {
    if (where == COPIED_FOR_A_CALL) {
        const bool offloads = ask_about(ggml.ggml_backend_dev_offload_op, chosen_device, call, weights.copies[0]);
        const bool shares_memory = ggml.ggml_backend_buft_is_host(ggml.ggml_backend_dev_buffer_type(chosen_device));
        return offloads && !shares_memory ? own_home(chosen_device, call) : (Home){chosen_device, NULL};
    }
    if (where == ON_HOST || is_cpu(chosen_device)) return home_on_host(call);
    const Home own = own_home(chosen_device, call);
    return own.type ? own : extra_home(chosen_device, call);
}

/* ---- Requests ---- */

static void drop_weights(void) {
    ggml.ggml_backend_buffer_free(weights.buffer);
    ggml.ggml_free(weights.context);
    memset(&weights, 0, sizeof weights);
}

/* The scheduler copies a host's weights into the memory that it computes in, which holds what earlier calls left. */
static bool allocate_in_used_memory(void) {
    GgmlTensor *matrix = weights.copies[0];
    const size_t size = ggml.ggml_backend_buft_get_alloc_size(weights.home.type, matrix);
    weights.buffer = ggml.ggml_backend_buft_alloc_buffer(weights.home.type, size);
    if (!weights.buffer) return false;
    ggml.ggml_backend_buffer_set_usage(weights.buffer, GGML_FOR_COMPUTING);
    ggml.ggml_backend_buffer_clear(weights.buffer, 0xFF);
    void *start = ggml.ggml_backend_buffer_get_base(weights.buffer);
    return ggml.ggml_backend_tensor_alloc(weights.buffer, matrix, start) == GGML_SUCCESS;
}

static bool allocate_weights(void) {
    if (weights.is_copied_for_a_call) return allocate_in_used_memory();
    weights.buffer = ggml.ggml_backend_alloc_ctx_tensors_from_buft(weights.context, weights.home.type);
    if (weights.buffer) ggml.ggml_backend_buffer_set_usage(weights.buffer, GGML_FOR_WEIGHTS);
    return weights.buffer != NULL;
}

static const char *kind_of_memory(void) {
    if (ggml.ggml_backend_buft_is_host(weights.home.type)) return "host";
    return is_cpu(weights.home.device) ? "repacked" : "device";
}

/* The payload is a call to choose by, the number of copies as a u64, the type's name, a zero and the tensor's name.
 * With no copy it only answers where the tensor would go. */
static Outcome place(uint64_t columns, uint64_t rows, uint64_t experts, uint64_t where, size_t length) {
    enum { AT_NAMES = CALL_BYTES + 8 };
    const char *type_name = (const char *)payload + AT_NAMES;
    Call call;
    if (!read_call(length, &call) || length < AT_NAMES || AT_NAMES + strlen(type_name) >= length)
        return refuse("the request is malformed");
    const char *name = type_name + strlen(type_name) + 1;
    const uint64_t copy_count = get64(payload + CALL_BYTES);
    if (!is_count(columns) || !is_count(rows) || !is_count(experts)) return refuse("the shape is out of range");
    if (copy_count > (where == COPIED_FOR_A_CALL ? 1 : MAX_COPIES)) return refuse("there are too many copies");

    drop_weights();
    const int type = find_type(type_name);
    if (type < 0 || (int64_t)columns % ggml.ggml_blck_size(type)) return reply(DONE, UNKNOWN_TYPE, 0);
    weights.context = new_context((size_t)copy_count + 1, 0);
    do {
        GgmlTensor *copy =
            ggml.ggml_new_tensor_4d(weights.context, type, (int64_t)columns, (int64_t)rows, (int64_t)experts, 1);
        weights.copies[weights.copy_count++] = ggml.ggml_set_name(copy, name);
    } while (weights.copy_count < copy_count);

    weights.is_copied_for_a_call = where == COPIED_FOR_A_CALL;
    weights.home = choose_home(where, &call);
    if (!weights.home.type) return reply(DONE, NO_PRODUCT, 0);
    if (copy_count && !allocate_weights()) return reply(DONE, NO_MEMORY, 0);
    weights.family = planes_api() ? planes_api()->family(weights.home.type, weights.copies[0]) : NULL;
    size_t answer = append(0, ggml.ggml_backend_dev_name(weights.home.device), 0);
    answer = append(answer, ggml.ggml_backend_buft_name(weights.home.type), 0);
    answer = append(answer, kind_of_memory(), 0);
    return reply(DONE, PLACED, append(answer, weights.family, 0));
}

/* Uploads the staged blocks in one piece, since a backend that repacks takes nothing less. */
static Outcome upload(void) {
    if (!weights.buffer || weights.uploaded) return refuse("no tensor awaits its weights");
    if (staged.size != ggml.ggml_nbytes(weights.copies[0])) return refuse("this ggml gives the type another size");
    for (size_t i = 0; i < weights.copy_count; i++) {
        ggml.ggml_backend_tensor_set(weights.copies[i], staged.bytes, 0, staged.size);
    }
    weights.uploaded = true;
    return reply(DONE, 0, 0);
}

/* The planes are staged one after another. For each, the payload has its size as a u64, its name and a zero. */
static Outcome upload_planes(size_t length) {
    if (!weights.buffer || !weights.family || weights.uploaded) return refuse("no tensor awaits its planes");
    Plane planes[MAX_PLANES];
    size_t count = 0, offset = 0;
    for (size_t at = 0; at < length; count++) {
        if (count == MAX_PLANES || length - at <= 8) return refuse("the list of planes is malformed");
        const uint64_t size = get64(payload + at);
        if (!lies_within(staged.size, offset, size)) return refuse("a plane passes the end of its data");
        planes[count] = (Plane){(const char *)payload + at + 8, staged.bytes + offset, (size_t)size};
        offset += (size_t)size;
        at += 8 + strlen(planes[count].name) + 1;
    }
    for (size_t i = 0; i < weights.copy_count; i++) {
        if (!planes_api()->set_planes(weights.copies[i], planes, count))
            return refuse("the backend refuses the planes of the layout that it asked for");
    }
    weights.uploaded = true;
    return reply(DONE, 0, 0);
}

/* Answers with what the CPU backend made of a small tensor. Its repacking buffers have no function that reads. */
static Outcome show_weights(void) {
    if (!weights.uploaded || !is_cpu(weights.home.device)) return refuse("the CPU holds no weights");
    const GgmlTensor *matrix = weights.copies[0];
    size_t size = ggml.ggml_backend_buft_get_alloc_size(weights.home.type, matrix);
    if (size > MAX_PAYLOAD) size = MAX_PAYLOAD;
    memcpy(payload, matrix->data, size);
    return reply(DONE, 0, size);
}

#endif
