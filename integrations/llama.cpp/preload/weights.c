#include "weights.h"

#include "guards.h"
#include "messages.h"
#include "pages.h"
#include "placement.h"

enum { LEAST_BUFFER_BYTES = 64 }; /* an empty buffer would not initialise its tensors */

static rpk_route route_of(const Weight *weight) {
    return weight->stored ? rpk_choose_route(weight->stored, &weight->placement) : RPK_FROM_SOURCE;
}

static void release_planes(uint8_t *mapping, const rpk_tensor *stored) {
    for (size_t i = 0; i < stored->plane_count; i++)
        release_pages(mapping + stored->planes[i].offset, (size_t)stored->planes[i].size);
}

/* ---- Before the first weight gets memory ---- */

/* llama.cpp maps the file before it allocates, if its load mode maps at all. */
static void find_loader_mapping(Load *load) {
    const Mappings mappings = shared_mappings(&load->container, NULL);
    load->loader_maps = mappings.count > load->earlier_mappings;
    if (load->loader_maps && mappings.count == 1) load->loader_mapping = mappings.start;
}

/* Returns false, with a message, if the container is not to be loaded. Its digests are not awaited when it is opened,
 * since llama.cpp first opens a model several times only to see what fits. */
static bool start(Load *load) {
    const Container *container = &load->container;
    if (load->has_started || !container->contents) return true;
    if (container_was_replaced(container)) {
        say("%s was replaced while it was being loaded; start again", container->name);
        return false;
    }
    find_loader_mapping(load);
    const size_t count = rpk_tensor_count(container->contents);
    /* llama.cpp has read in the whole file. Its planes would count twice in the process's memory. */
    for (size_t i = 0; load->loader_mapping && i < count; i++)
        release_planes(load->loader_mapping, rpk_tensor_at(container->contents, i));

    if (!load->digest_check)
        say(RPK_NOT_CHECKED);
    else if (!digest_check_finish(load->digest_check))
        return false;

    for (size_t i = 0; i < count; i++) {
        const rpk_tensor *stored = rpk_tensor_at(container->contents, i);
        if (stored->keeps_raw) release_pages(container->bytes + stored->raw_offset, (size_t)stored->size);
        if (stored->plane_count && stored->size > load->scratch_size) load->scratch_size = (size_t)stored->size;
    }
    if (load->scratch_size) load->scratch = new_pages(load->scratch_size);
    load->is_rebuilt_there = allocate(count, sizeof *load->is_rebuilt_there);
    load->has_started = true;
    return true;
}

/* Decides the weight's route, once its buffer type is known. */
static void place(Load *load, Weight *weight, GgmlBufferType *type) {
    if (weight->is_placed) return;
    if (!start(load)) stop("%s cannot be loaded", load->container.name);
    weight->is_placed = true;
    if (weight->placement.name) find_placement(load->ggml, type, weight->tensor, &weight->placement);
    if (route_of(weight) == RPK_FROM_SOURCE) return;
    const rpk_tensor *stored = weight->stored;
    if (weight->tensor->type != (int)stored->type || load->ggml->ggml_nbytes(weight->tensor) != stored->size)
        refuse_unknown_loader(load, weight->tensor);
    load_set_awaiting(weight, true);
}

static void place_in_buffer(Load *load, Weight *weight, GgmlBuffer *buffer) {
    place(load, weight, load->ggml->ggml_backend_buffer_get_type(buffer));
}

/* ---- Buffers that ggml allocates ---- */

/* Gives the mapped weights of the context their buffer, or takes their data away again if there is none. */
static void attach_mapped(Load *load, const GgmlContext *context, GgmlBuffer *buffer) {
    for (size_t i = 0; i < load->weight_count; i++) {
        Weight *weight = &load->weights[i];
        if (!weight->tensor || weight->context != context || !weight->is_mapped) continue;
        weight->tensor->buffer = buffer;
        if (buffer)
            load->ggml->ggml_backend_buffer_init_tensor(buffer, weight->tensor);
        else
            weight->tensor->data = NULL;
    }
}

GgmlBuffer *weights_allocate(Load *load, GgmlContext *context, GgmlBufferType *type) {
    if (!start(load)) return NULL;
    load_find_weights(load);
    bool maps_some = false;
    bool allocates_some = false;
    for (size_t i = 0; i < load->weight_count; i++) {
        Weight *weight = &load->weights[i];
        if (!weight->tensor || weight->context != context || weight->tensor->data) continue;
        place(load, weight, type);
        weight->is_mapped = load->loader_maps && route_of(weight) == RPK_FROM_PLANES;
        /* ggml allocates nothing for a tensor that has data. Until its upload comes, that is memory which an upload
         * by an unknown way can write without a crash. */
        if (weight->is_mapped) weight->tensor->data = load->scratch;
        maps_some = maps_some || weight->is_mapped;
        allocates_some = allocates_some || !weight->is_mapped;
    }
    GgmlBuffer *buffer = maps_some && !allocates_some
                             ? load->ggml->ggml_backend_buft_alloc_buffer(type, LEAST_BUFFER_BYTES)
                             : load->ggml->ggml_backend_alloc_ctx_tensors_from_buft(context, type);
    attach_mapped(load, context, buffer);
    return buffer;
}

static void fill(Load *load, Weight *weight) {
    const Container *container = &load->container;
    const rpk_tensor *stored = weight->stored;
    GgmlTensor *tensor = weight->tensor;
    uint8_t *plane = container->bytes + stored->planes[0].offset;
    GgmlBuffer *buffer = tensor->view_src ? tensor->view_src->buffer : tensor->buffer;
    if (weight->is_mapped) {
        tensor->data = plane;
    } else if (route_of(weight) == RPK_FROM_PLANES) {
        memcpy(tensor->data, plane, (size_t)stored->size);
    } else if (load->ggml->ggml_backend_buft_is_host(load->ggml->ggml_backend_buffer_get_type(buffer))) {
        container_rebuild(container, stored, tensor->data);
    } else {
        container_rebuild(container, stored, load->scratch);
        load->ggml->ggml_backend_tensor_set(tensor, load->scratch, 0, (size_t)stored->size);
    }
    if (!weight->is_mapped) release_planes(container->bytes, stored);
    load_set_awaiting(weight, false);
}

static bool is_in_loader_mapping(const Load *load, const rpk_tensor *stored, size_t offset, const void *data) {
    return load->loader_mapping && data == load->loader_mapping + shown_offset(stored) + offset;
}

bool weights_take_upload(Load *load, GgmlTensor *tensor, const void *data, size_t offset, size_t size) {
    Weight *weight = load_weight_of(load, tensor);
    if (!weight || !tensor->buffer || !tensor->data) return false;
    place_in_buffer(load, weight, tensor->buffer);
    if (route_of(weight) == RPK_FROM_SOURCE) return false;

    /* A loader that changes the bytes on their way would have changed the blocks too. */
    const rpk_tensor *stored = weight->stored;
    if (!is_in_loader_mapping(load, stored, offset, data) &&
        !container_shows(&load->container, stored, offset, data, size))
        refuse_unknown_loader(load, tensor);
    if (weight->awaits_bytes) fill(load, weight); /* whole, though the upload may come in parts */
    return true;
}

/* ---- Buffers over llama.cpp's mapping of the file ---- */

static void rebuild_there(Load *load, const rpk_tensor *stored) {
    if (load->is_rebuilt_there[stored->index]) return;
    rebuild_in_mapping(&load->container, stored, load->loader_mapping + shown_offset(stored));
    release_planes(load->container.bytes, stored);
    load->is_rebuilt_there[stored->index] = true;
}

GgmlBuffer *weights_buffer_from_host(Load *load, GgmlDevice *device, void *first, size_t size, size_t largest) {
    if (!start(load)) return NULL;
    const rpk_container *contents = load->container.contents;
    if (contents && !load->loader_mapping) load->loader_mapping = shared_mappings(&load->container, first).start;

    /* The CPU looks at a tensor's bytes only when it computes. Any other device may pin or copy them now. */
    if (load->loader_mapping && load->ggml->ggml_backend_dev_type(device) != GGML_CPU_DEVICE) {
        for (size_t i = 0; i < rpk_tensor_count(contents); i++) {
            const rpk_tensor *stored = rpk_tensor_at(contents, i);
            const uint8_t *blocks = load->loader_mapping + shown_offset(stored);
            const bool is_covered = blocks < (uint8_t *)first + size && (uint8_t *)first < blocks + stored->size;
            if (is_covered && !stored->keeps_raw) rebuild_there(load, stored);
        }
    }
    return load->ggml->ggml_backend_dev_buffer_from_host_ptr(device, first, size, largest);
}

int weights_point_at(Load *load, GgmlBuffer *buffer, GgmlTensor *tensor, void *address) {
    Weight *weight = load_weight_of(load, tensor);
    if (weight) place_in_buffer(load, weight, buffer);
    if (weight && route_of(weight) == RPK_REBUILT && is_in_loader_mapping(load, weight->stored, 0, address)) {
        rebuild_there(load, weight->stored);
        load_set_awaiting(weight, false);
    }
    return load->ggml->ggml_backend_tensor_alloc(buffer, tensor, address);
}

/* ---- Memory that the loader reads the file into ---- */

static void finish_weight(Load *load, Weight *weight) {
    const GgmlTensor *tensor = weight->tensor;
    if (!tensor || !tensor->buffer || !tensor->data) return;
    place_in_buffer(load, weight, tensor->buffer);
    if (!weight->awaits_bytes || is_in_loader_mapping(load, weight->stored, 0, tensor->data)) return;
    if (load->ggml->ggml_backend_buft_is_host(load->ggml->ggml_backend_buffer_get_type(tensor->buffer)) &&
        container_shows(&load->container, weight->stored, 0, tensor->data, (size_t)weight->stored->size))
        fill(load, weight);
}

void weights_finish_one(Load *load, const GgmlTensor *tensor) {
    Weight *weight = load_weight_of(load, tensor);
    if (weight) finish_weight(load, weight);
}

/* Leaves the process only the planes that are used where they lie. */
static void release_unused(Load *load) {
    const Container *container = &load->container;
    for (size_t index = 0; index < rpk_tensor_count(container->contents); index++) {
        const rpk_tensor *stored = rpk_tensor_at(container->contents, index);
        bool is_used = false;
        for (size_t i = 0; i < load->weight_count && !is_used; i++)
            is_used = load->weights[i].stored == stored && load->weights[i].is_mapped;
        if (!is_used) release_planes(container->bytes, stored);
        if (stored->keeps_raw) release_pages(container->bytes + stored->raw_offset, (size_t)stored->size);
    }
    release_pages(load->scratch, load->scratch_size);
}

void weights_finish(Load *load) {
    load_find_weights(load);
    for (size_t i = 0; i < load->weight_count; i++) finish_weight(load, &load->weights[i]);
    if (!load->has_started) return;
    mark_unaccounted_weights(load);
    release_unused(load);
}
