// Has the layout that this run chose for each weight written as a plan.

#include "llama-impl.h"
#include "llama-model-loader.h"
#include "llama-placement.h"

#include "../vendor/repack/rpk_plan.h"

#include <mutex>

void llama_write_plan_if_asked(const llama_model_loader & ml) {
    const char * path = rpk_plan_path();
    // With no_alloc, llama.cpp only tries out placements to see what fits in memory. llama-quantize places nothing.
    if (!path || ml.no_alloc || ml.ctx_map.empty()) {
        return;
    }
    const std::vector<llama_placement> placements = llama_get_placements(ml);
    std::vector<rpk_placement>         described;
    const char *                       device = nullptr;
    for (const llama_placement & placement : placements) {
        described.push_back(placement.described());
        if (!device && described.back().place == RPK_ON_DEVICE_WITH_LAYOUTS) {
            device = ggml_backend_dev_description(ggml_backend_buft_get_device(placement.buft));
        }
    }

    static std::mutex                 one_at_a_time;
    const std::lock_guard<std::mutex> lock(one_at_a_time);
    char                              line[LLAMA_REPACK_LINE_BYTES];
    if (rpk_write_plan(path, device ? device : "CPU", described.data(), described.size(), line, sizeof line) ==
        RPK_REFUSAL) {
        throw std::runtime_error(line);
    }
    LLAMA_LOG_WARN("repack: %s\n", line);
}
