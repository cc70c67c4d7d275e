// Where llama.cpp has decided to put each weight, and the layout that it will have there.
#pragma once

#include "ggml-planes.h"

#include "../vendor/repack/rpk_routes.h"

#include <string>
#include <vector>

struct llama_model_loader;

// One copy of a weight in memory. An embedding table that is also the output head can have two.
struct llama_placement {
    ggml_tensor *              tensor;
    const ggml_tensor *        source; // as the file describes it
    ggml_backend_buffer_type_t buft;
    const ggml_planes_api *    api;    // null if the backend takes no planes
    std::string                layout; // empty if the backend needs the source's blocks

    // As repack's C takes it. The result points into this.
    rpk_placement described() const;

    // Whether it lies in the host's memory, where one of the CPU's other buffer types would take it in this layout.
    bool cpu_would_take(const char * layout_id) const;
};

// The name of the first device that offers pinned memory, or null.
const char * llama_pinning_device();

// Once every tensor has been created, and before any is allocated.
std::vector<llama_placement> llama_get_placements(const llama_model_loader & ml);

// If REPACK_WRITE_PLAN names a file, writes the plan there that `repack convert --plan` reads.
void llama_write_plan_if_asked(const llama_model_loader & ml);

// Room for a line of repack's C.
constexpr size_t LLAMA_REPACK_LINE_BYTES = 8192;
