#include "remedies.h"

#define ON_THE_CPU "--device none"

/* The variables that llama.cpp 1.0's backends read. */
static const struct {
    const char *family;
    const char *without_fusion;
    const char *without_f16;
} VARIABLES[] = {
    {"CPU", "GGML_CPU_DISABLE_FUSION=1", NULL},       {"CUDA", "GGML_CUDA_DISABLE_FUSION=1", NULL},
    {"ROCm", "GGML_CUDA_DISABLE_FUSION=1", NULL},     {"Vulkan", "GGML_VK_DISABLE_FUSION=1", "GGML_VK_DISABLE_F16=1"},
    {"OpenCL", "GGML_OPENCL_DISABLE_FUSION=1", NULL},
};

static const char *variable_for(const Fault *fault) {
    for (size_t i = 0; i < sizeof VARIABLES / sizeof *VARIABLES; i++) {
        if (strcmp(VARIABLES[i].family, fault->family) != 0) continue;
        if (fault->judgement.cause == IN_FUSION && !fault->is_of_whole_graph) return VARIABLES[i].without_fusion;
        if (fault->judgement.cause == IN_OVERFLOW) return VARIABLES[i].without_f16;
    }
    return NULL;
}

/* NULL where the weights are to be moved instead. */
static const char *fixed_remedy(const Fault *fault) {
    const Cause cause = fault->judgement.cause;
    const bool is_product = fault->kind == OP_PRODUCT || fault->kind == OP_EXPERT_PRODUCT;
    if (cause == IN_FILE) return "";
    if (fault->is_in_the_values) return cause == IN_OVERFLOW && fault->writes_the_cache ? "-ctk bf16 -ctv bf16" : "";
    if (variable_for(fault)) return variable_for(fault);
    if (cause == IN_FUSION) return fault->is_on_cpu ? "" : ON_THE_CPU;
    if (fault->kind == OP_ATTENTION) return "-fa off";
    if (fault->is_on_cpu) return fault->is_repacked ? "--no-repack" : "";
    if (strcmp(fault->family, "BLAS") == 0) return "-ub 16"; /* it takes batches of 32 tokens or more */
    if (fault->is_offloaded) return "--no-op-offload";
    if (*fault->weights && (is_product || fault->kind == OP_LOOKUP || cause == IN_CONVERSION)) return NULL;
    return fault->writes_the_cache ? "--no-kv-offload" : ON_THE_CPU;
}

void find_remedy(const FaultKind *kind, char remedy[REMEDY_BYTES]) {
    const char *fixed = fixed_remedy(&kind->first);
    *remedy = 0;
    if (fixed)
        append(remedy, REMEDY_BYTES, "%s", fixed);
    else /* without the second option, a long batch would take the weights back to the device */
        append(remedy, REMEDY_BYTES, "-ot '%s=CPU' --no-op-offload", kind->pattern);
}
