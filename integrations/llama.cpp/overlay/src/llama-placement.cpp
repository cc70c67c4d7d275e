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

std::vector<llama_placement> llama_get_placements(const llama_model_loader & ml) {
    std::vector<llama_placement> placements;
    for (const auto & [key, ctx] : ml.ctx_map) {
        const ggml_planes_api * api = ggml_planes_api_of(key.buft);
        for (ggml_tensor * t = ggml_get_first_tensor(ctx.get()); t; t = ggml_get_next_tensor(ctx.get(), t)) {
            const ggml_tensor * source = ml.get_tensor_meta(t->name);
            if (!source) {
                continue;
            }
            // Some architectures reshape a tensor as they load it, and planes cannot follow that.
            const char * family = api && ggml_are_same_shape(t, source) ? api->family(key.buft, t) : nullptr;
            const std::string layout = family ? family + ("." + type_name(t->type)) : "";
            placements.push_back({ t, source, key.buft, api, layout });
        }
    }
    return placements;
}
