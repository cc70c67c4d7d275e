// Brings a container's weights to their tensors: by mapping them, by handing over planes, or by rebuilding blocks.

#include "llama-container.h"

#include <algorithm>

static size_t padded(size_t offset) {
    return GGML_PAD(offset, (size_t) RPK_ALIGNMENT);
}

static void * at_least(std::vector<no_init<uint8_t>> & buffer, size_t size) {
    if (buffer.size() < size) {
        buffer = std::vector<no_init<uint8_t>>(); // so that two are never alive at once
        buffer.resize(size);
    }
    return buffer.data();
}

static void validate(const ggml_tensor * tensor, const void * blocks) {
    if (!ggml_validate_row_data(tensor->type, blocks, ggml_nbytes(tensor))) {
        throw std::runtime_error(format("tensor '%s' has invalid data", tensor->name));
    }
}

bool llama_container::can_map_planes(const llama_model_loader & ml, const weight & w) {
    return ml.use_mmap && w.via == RPK_FROM_PLANES && w.placement.api->buffer_from_host_ptr &&
           rpk_is_one_plane(w.stored);
}

// A lazy tensor is mapped too, but is to stay on disk until its rows are needed.
bool llama_container::is_read_from_mapping(const llama_model_loader & ml, const weight & w) {
    return (ml.use_mmap && w.via == RPK_FROM_SOURCE && !ml.lazy.has(w.placement.tensor)) || can_map_planes(ml, w);
}

llama_mmap::ranges llama_container::not_to_prefetch(const llama_model_loader & ml) const {
    llama_mmap::ranges used;
    for (const auto & [tensor, w] : weights) {
        if (is_read_from_mapping(ml, w)) {
            used.emplace_back(w.begin(), padded(w.end()));
        }
    }
    std::sort(used.begin(), used.end());

    llama_mmap::ranges unused;
    size_t             end = 0;
    for (const auto & range : used) {
        if (range.first > end) {
            unused.emplace_back(end, range.first);
        }
        end = range.second;
    }
    unused.emplace_back(end, ml.files[0]->size()); // the rest of the source, and the digests
    return unused;
}

// Gives one buffer to neighbours in the file that have the same route.
ggml_backend_buffer_t llama_container::map_run(const llama_model_loader & ml, const std::vector<weight *> & run,
                                               ggml_backend_dev_t source_device) {
    uint8_t *      file  = (uint8_t *) ml.mappings[0]->addr();
    const weight & first = *run.front();
    uint8_t *      data  = file + first.begin();
    const size_t   size  = run.back()->end() - first.begin();

    size_t largest = 0;
    for (const weight * w : run) {
        largest = std::max<size_t>(largest, w->stored->size);
    }
    ggml_backend_buffer_t buffer = first.via == RPK_FROM_SOURCE
        ? ggml_backend_dev_buffer_from_host_ptr(source_device, data, size, largest)
        : first.placement.api->buffer_from_host_ptr(first.placement.buft, data, size);
    if (!buffer) {
        throw std::runtime_error(format("unable to map a %s buffer", ggml_backend_buft_name(first.placement.buft)));
    }
    for (weight * w : run) {
        GGML_ASSERT(ggml_backend_tensor_alloc(buffer, w->placement.tensor, file + w->begin()) == GGML_STATUS_SUCCESS);
        w->mapped = true;
    }
    return buffer;
}

bool llama_container::map(const llama_model_loader & ml, ggml_context * ctx, ggml_backend_dev_t source_device,
                          std::vector<ggml_backend_buffer_ptr> & buffers) {
    std::vector<weight *> mappable;
    bool                  maps_all = true;
    for (ggml_tensor * t = ggml_get_first_tensor(ctx); t; t = ggml_get_next_tensor(ctx, t)) {
        const auto found = weights.find(t);
        weight *   w     = found == weights.end() ? nullptr : &found->second;
        if (w && ((w->via == RPK_FROM_SOURCE && source_device) || can_map_planes(ml, *w))) {
            mappable.push_back(w);
        } else {
            maps_all = false;
        }
    }
    std::sort(mappable.begin(), mappable.end(), [](weight * a, weight * b) { return a->begin() < b->begin(); });

    // A buffer covers nothing but its own tensors, because Metal pins all that one covers.
    std::vector<std::vector<weight *>> runs;
    const weight *                     previous = nullptr;
    for (weight * w : mappable) {
        if (!previous || previous->via != w->via || padded(previous->end()) != w->begin()) {
            runs.emplace_back();
        }
        runs.back().push_back(w);
        previous = w;
    }
    for (const auto & run : runs) {
        buffers.emplace_back(map_run(ml, run, source_device));
    }
    return maps_all;
}

bool llama_container::load(llama_model_loader & ml, ggml_tensor * tensor, llama_mlocks * locks) {
    const weight & w = weights.at(tensor);
    if (w.via == RPK_FROM_PLANES && ml.check_tensors) {
        validate(tensor, rebuild(ml, *w.stored, at_least(block_buffer, w.stored->size)));
    }
    if (w.mapped) {
        keep_mapped(ml, w, locks);
        return true;
    }
    if (w.via == RPK_FROM_SOURCE && (ml.use_mmap || ml.lazy.has(tensor) || !checks_weights)) {
        return false; // the loader takes it from the mapping, where read_mapped has checked it, or no check is wanted
    }
    switch (w.via) {
        case RPK_FROM_SOURCE: set_source(ml, w);  break;
        case RPK_FROM_PLANES: set_planes(ml, w);  break;
        case RPK_REBUILT:     set_rebuilt(ml, w); break;
    }
    return true;
}

// Does for the tensor what the loader does for one that it maps itself.
void llama_container::keep_mapped(llama_model_loader & ml, const weight & w, llama_mlocks * locks) {
    const ggml_tensor * tensor = w.placement.tensor;
    if (w.via == RPK_FROM_SOURCE && ml.check_tensors) {
        validate(tensor, (const uint8_t *) ml.mappings[0]->addr() + w.begin());
    }
    if (locks && !ml.lazy.has(tensor)) {
        locks->at(0)->grow_to(w.end());
    }
    auto & used = ml.mmaps_used[0];
    used.first  = std::min(used.first, w.begin());
    used.second = std::max(used.second, w.end());
}

// Reads the source's blocks as the loader would without a mapping, and checks them before the backend gets them.
void llama_container::set_source(const llama_model_loader & ml, const weight & w) {
    ggml_tensor * tensor   = w.placement.tensor;
    const bool    in_place = ggml_backend_buffer_is_host(tensor->buffer);
    void *        blocks   = in_place ? tensor->data : at_least(block_buffer, w.stored->size);
    ml.files[0]->seek(w.begin(), SEEK_SET);
    ml.files[0]->read_raw(blocks, w.stored->size);
    check_plane(*w.stored, RPK_RAW_PLANE, blocks);
    if (ml.check_tensors) {
        validate(tensor, blocks);
    }
    if (!in_place) {
        ggml_backend_tensor_set(tensor, blocks, 0, w.stored->size);
    }
}

// Reads a tensor's planes, and checks them.
// They are read, not mapped, so that their pages do not stay ours once the backend has its copy.
std::vector<ggml_plane> llama_container::read_planes(const llama_model_loader & ml, const rpk_tensor & stored,
                                                     bool for_restore) {
    size_t count = stored.plane_count;
    while (!for_restore && stored.planes[count - 1].for_restore) {
        count--;
    }
    const size_t begin = stored.planes[0].offset;
    const size_t end   = stored.planes[count - 1].offset + stored.planes[count - 1].size;
    uint8_t *    data  = (uint8_t *) at_least(plane_buffer, end - begin);
    ml.files[0]->seek(begin, SEEK_SET);
    ml.files[0]->read_raw(data, end - begin);

    std::vector<ggml_plane> planes;
    for (const rpk_plane * plane = stored.planes; plane < stored.planes + count; plane++) {
        planes.push_back({ plane->name, data + (plane->offset - begin), (size_t) plane->size });
        check_plane(stored, (int) (plane - stored.planes), planes.back().data);
    }
    return planes;
}

void llama_container::set_planes(const llama_model_loader & ml, const weight & w) {
    const std::vector<ggml_plane> planes = read_planes(ml, *w.stored, /*for_restore =*/ false);
    if (!w.placement.api->set_planes(w.placement.tensor, planes.data(), planes.size())) {
        throw std::runtime_error(format("%s asked for tensor '%s' as %s, and then refused its planes",
                                        ggml_backend_buft_name(w.placement.buft), w.stored->name, w.stored->layout));
    }
}

const void * llama_container::rebuild(const llama_model_loader & ml, const rpk_tensor & stored, void * blocks) {
    std::vector<const void *> planes;
    for (const ggml_plane & plane : read_planes(ml, stored, /*for_restore =*/ true)) {
        planes.push_back(plane.data);
    }
    if (!rpk_rebuild(&stored, planes.data(), blocks)) {
        throw std::runtime_error(format("out of memory while rebuilding tensor '%s'", stored.name));
    }
    return blocks;
}

void llama_container::set_rebuilt(const llama_model_loader & ml, const weight & w) {
    ggml_tensor * tensor   = w.placement.tensor;
    const bool    in_place = ggml_backend_buffer_is_host(tensor->buffer);
    const void *  blocks   = rebuild(ml, *w.stored, in_place ? tensor->data : at_least(block_buffer, w.stored->size));
    if (ml.check_tensors) {
        validate(tensor, blocks);
    }
    if (!in_place) {
        ggml_backend_tensor_set(tensor, blocks, 0, w.stored->size);
    }
}
