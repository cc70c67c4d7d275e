#include "llama-placement.h"

#include "llama-model-loader.h"

#include <algorithm>
#include <cctype>

// As repack spells it: in lower case.
static std::string type_name(ggml_type type) {
    std::string name = ggml_type_name(type);
    std::transform(name.begin(), name.end(), name.begin(), [](unsigned char c) { return std::tolower(c); });
    return name;
}

rpk_placement llama_placement::described() const {
    rpk_placement result = {};
    result.name   = source->name;
    result.type   = ggml_type_name(source->type);
    result.layout = layout.empty() ? nullptr : layout.c_str();
    result.place  = RPK_ON_HOST;
    std::copy_n(source->ne, GGML_MAX_DIMS, result.shape);
    if (ggml_backend_buft_is_host(buft)) {
        return result;
    }
    ggml_backend_dev_t device = ggml_backend_buft_get_device(buft);
    if (device && ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU) {
        result.converter = ggml_backend_buft_name(buft);
    } else {
        result.place = api ? RPK_ON_DEVICE_WITH_LAYOUTS : RPK_ON_DEVICE;
    }
    return result;
}

// The layout in which that buffer type takes the tensor. Empty if it needs the source's blocks.
static std::string layout_in(ggml_backend_buffer_type_t buft, const ggml_tensor * tensor, const ggml_tensor * source) {
    const ggml_planes_api * api = ggml_planes_api_of(buft);
    // Some architectures reshape a tensor as they load it, and planes cannot follow that.
    const char * family = api && ggml_are_same_shape(tensor, source) ? api->family(buft, tensor) : nullptr;
    return family ? family + ("." + type_name(tensor->type)) : "";
}

bool llama_placement::cpu_would_take(const char * layout_id) const {
    ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    if (!cpu || !ggml_backend_buft_is_host(buft)) {
        return false;
    }
    const auto list = (ggml_backend_dev_get_extra_bufts_t) ggml_backend_reg_get_proc_address(
        ggml_backend_dev_backend_reg(cpu), "ggml_backend_dev_get_extra_bufts");
    for (ggml_backend_buffer_type_t * other = list ? list(cpu) : nullptr; other && *other; other++) {
        if (layout_in(*other, tensor, source) == layout_id) {
            return true;
        }
    }
    return false;
}

const char * llama_pinning_device() {
    for (size_t i = 0; i < ggml_backend_dev_count(); i++) {
        if (ggml_backend_dev_host_buffer_type(ggml_backend_dev_get(i))) {
            return ggml_backend_dev_name(ggml_backend_dev_get(i));
        }
    }
    return nullptr;
}

std::vector<llama_placement> llama_get_placements(const llama_model_loader & ml) {
    std::vector<llama_placement> placements;
    for (const auto & [key, ctx] : ml.ctx_map) {
        const ggml_planes_api * api = ggml_planes_api_of(key.buft);
        for (ggml_tensor * t = ggml_get_first_tensor(ctx.get()); t; t = ggml_get_next_tensor(ctx.get(), t)) {
            const ggml_tensor * source = ml.get_tensor_meta(t->name);
            if (!source) {
                continue;
            }
            placements.push_back({ t, source, key.buft, api, layout_in(key.buft, t, source) });
        }
    }
    return placements;
}
