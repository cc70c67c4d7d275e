// Opens a container, and decides the route of each of its tensors. llama-container-load.cpp follows those routes.

#include "llama-container.h"

#include <algorithm>
#include <filesystem>

static_assert(RPK_MOST_AXES == GGML_MAX_DIMS, "a shape is taken over as it is");

void llama_reads_repack_containers(void) {}

// An rpk_read, which must not throw through C.
static bool read_file(void * file, uint64_t offset, size_t size, void * into) {
    try {
        static_cast<llama_file *>(file)->seek(offset, SEEK_SET);
        static_cast<llama_file *>(file)->read_raw(into, size);
        return true;
    } catch (const std::exception & error) {
        LLAMA_LOG_ERROR("repack: %s\n", error.what());
        return false;
    }
}

void llama_container::refuse(const std::string & name, const rpk_error & error) {
    throw std::runtime_error(name + " " + error.message);
}

void llama_container::explain_refusal(const std::string & path) {
    std::error_code ignored;
    if (!std::filesystem::is_regular_file(std::filesystem::u8path(path), ignored)) {
        return;
    }
    llama_file      file(path.c_str(), "rb");
    rpk_error       error;
    rpk_container * contents = rpk_open_header(read_file, &file, file.size(), &error);
    if (!contents && !error.is_foreign) {
        refuse(path, error);
    }
    rpk_close(contents);
}

// A later piece of a split container has none of its keys, so only its tensors can show what it is.
static bool is_later_piece(const gguf_context * metadata) {
    const int64_t key = gguf_find_key(metadata, "split.no");
    return key >= 0 && gguf_get_kv_type(metadata, key) == GGUF_TYPE_UINT16 && gguf_get_val_u16(metadata, key) > 0;
}

std::shared_ptr<llama_container> llama_container::open(const llama_model_loader & ml, const std::string & name) {
    const bool has_keys =
        gguf_find_key(ml.metadata, RPK_VERSION_KEY) >= 0 || gguf_find_key(ml.metadata, RPK_PLANES_KEY) >= 0;
    if (!has_keys && !is_later_piece(ml.metadata)) {
        return nullptr;
    }
    auto         container = std::make_shared<llama_container>();
    llama_file & file      = *ml.files[0];
    rpk_error    error;
    container->contents.reset(rpk_open_header(read_file, &file, file.size(), &error));
    if (!container->contents) {
        if (has_keys || !error.is_foreign) {
            refuse(name, error);
        }
        return nullptr;
    }
    container->name           = name;
    container->checks_weights = rpk_checks_weights();
    return container;
}

static ggml_tensor * describe(ggml_context * ctx, const rpk_tensor & stored) {
    const auto type = (ggml_type) std::min<uint32_t>(stored.type, GGML_TYPE_COUNT);
    if (type == GGML_TYPE_COUNT || ggml_blck_size(type) == 0) {
        throw std::runtime_error(format("tensor '%s' has the unknown type %u", stored.name, stored.type));
    }
    int64_t ne[GGML_MAX_DIMS];
    std::copy_n(stored.shape, GGML_MAX_DIMS, ne);
    ggml_tensor * tensor = ggml_set_name(ggml_new_tensor(ctx, type, GGML_MAX_DIMS, ne), stored.name);
    if (ggml_nbytes(tensor) != stored.size) {
        throw std::runtime_error(format("repack and ggml disagree on the size of a block of %s", ggml_type_name(type)));
    }
    return tensor;
}

void llama_container::list_tensors(llama_model_loader & ml) const {
    if (ml.files.size() > 1) {
        throw std::runtime_error("a repack container holds the whole model, and cannot be given with other files");
    }
    const size_t   count = rpk_tensor_count(contents.get());
    ggml_context * ctx   = ggml_init({ (count + 1) * ggml_tensor_overhead(), nullptr, /*no_alloc =*/ true });
    ml.contexts.emplace_back(ctx);

    // A weight can be constructed only from a GGUF tensor, so each starts as a copy of any one.
    auto entry = ml.weights_map.begin()->second;
    ml.weights_map.clear();
    ml.n_elements = 0;
    ml.n_bytes    = 0;
    for (size_t i = 0; i < count; i++) {
        const rpk_tensor & stored = *rpk_tensor_at(contents.get(), i);
        entry.tensor = describe(ctx, stored);
        entry.offs   = stored.raw_offset; // read only for RPK_FROM_SOURCE
        ml.weights_map.emplace(stored.name, entry);
        ml.n_elements += ggml_nelements(entry.tensor);
        ml.n_bytes    += ggml_nbytes(entry.tensor);
    }
}

void llama_container::choose_routes(const llama_model_loader & ml) {
    if (ml.ctx_map.empty()) { // llama-quantize, which would take planes for blocks
        throw std::runtime_error(name + " is a repack container, which can only be run. For its GGUF: repack restore");
    }
    if (ml.no_alloc) {
        return;
    }
    for (const llama_placement & placement : llama_get_placements(ml)) {
        const rpk_tensor *  stored    = rpk_find(contents.get(), placement.source->name);
        const rpk_placement described = placement.described();
        weights.emplace(placement.tensor, weight{ placement, stored, rpk_choose_route(stored, &described) });
    }
    judge_routes(ml);
}

void llama_container::judge_routes(const llama_model_loader & ml) const {
    rpk_tally tally = {};
    for (const auto & [tensor, w] : weights) {
        const rpk_placement described = w.placement.described();
        // Of the host's buffer types, only the CPU's own takes a mapping. A GPU's pinned memory gets a copy.
        const bool maps_source = (ml.use_mmap || ml.lazy.has(tensor)) && w.placement.buft == ggml_backend_cpu_buffer_type();
        rpk_count_route(&tally, w.stored, &described, w.via == RPK_FROM_SOURCE ? maps_source : can_map_planes(ml, w));
    }
    const auto cpu_would_take_planes = [](const auto & entry) {
        const weight & w = entry.second;
        return w.via == RPK_REBUILT && w.placement.cpu_would_take(w.stored->layout);
    };
    if (rpk_may_be_pinned(&tally) && std::any_of(weights.begin(), weights.end(), cpu_would_take_planes)) {
        tally.pinning_device = llama_pinning_device();
    }
    if (!checks_weights) {
        LLAMA_LOG_WARN("repack: " RPK_NOT_CHECKED "\n");
    }
    LLAMA_LOG_INFO("repack: taking %zu %s stored in the backend's layout\n", tally.from_planes,
                   tally.from_planes == 1 ? "tensor" : "tensors");

    char              line[LLAMA_REPACK_LINE_BYTES];
    const rpk_verdict verdict = rpk_judge_routes(&tally, RPK_MEND_WITH_A_PLAN("MODEL.rpk"), line, sizeof line);
    if (verdict == RPK_REFUSAL) {
        throw std::runtime_error(name + " " RPK_NOT_MAPPED + line);
    }
    if (verdict == RPK_WARNING) {
        LLAMA_LOG_WARN("repack: %s\n", line);
    }
}
