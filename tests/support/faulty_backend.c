/* Plants faults in ggml's CPU backend. Preloaded into an RPC server, it makes a second device that has them.
 *
 *   FAULT_IN=OP     the operation that goes wrong, as ggml_op_desc names it
 *   FAULT=HOW       row: its last row is 5% too large       tile: the last 8 values of each row are zero
 *                   nan: one value is NaN                   late: RoPE takes each position for the next
 *                   blind: attention has no mask            f16: values stop at the limit of f16
 *                   swap: the first two and last two values of each row change places
 *   ONLY_TOKENS=N   only in a product with that many tokens
 *   ONLY_TYPE=NAME  only if its first source has that type
 *   ONLY_AFTER=OP   only if the node before it in the same call is that operation, as a fused kernel would
 *   ONLY_AMONG=N    only in a call with at least N nodes, as with a missing barrier
 *   ONLY_FROM=N     only from that position on, for RoPE
 *   SPOILT_UPLOAD=TEXT  a tensor with that in its name arrives with other bytes
 *   ROUNDS_TO_F16=N     no fault: in a call with at least N nodes, every result is rounded to f16 */
#define _GNU_SOURCE
#include <limits.h>
#include <math.h>

#include "stand_in.h"

static bool allows(const char *setting, const char *value) { return !getenv(setting) || is(setting, value); }

static long number(const char *setting, long otherwise) {
    const char *given = getenv(setting);
    return given ? strtol(given, NULL, 10) : otherwise;
}

static bool goes_wrong(struct ggml_cgraph *graph, int index) {
    const struct ggml_tensor *node = ggml_graph_node(graph, index);
    if (!is("FAULT_IN", ggml_op_desc(node)) || ggml_is_empty(node)) return false;
    const int64_t tokens = node->ne[node->op == GGML_OP_MUL_MAT_ID ? 2 : 1];
    const int32_t position = node->op == GGML_OP_ROPE ? *(const int32_t *)node->src[1]->data : 0;
    return number("ONLY_TOKENS", tokens) == tokens && allows("ONLY_TYPE", ggml_type_name(node->src[0]->type)) &&
           allows("ONLY_AFTER", index ? ggml_op_desc(ggml_graph_node(graph, index - 1)) : "") &&
           ggml_graph_n_nodes(graph) >= number("ONLY_AMONG", 0) && position >= number("ONLY_FROM", 0);
}

static void swap(float *one, float *other) {
    const float kept = *one;
    *one = *other;
    *other = kept;
}

static void spoil_row(float *row, int64_t length, bool is_last) {
    for (int64_t i = 0; i < length; i++) {
        if (is("FAULT", "row") && is_last) row[i] *= 1.05F;
        if (is("FAULT", "tile") && i >= length - 8) row[i] = 0;
        if (is("FAULT", "f16")) row[i] = fmaxf(-65504, fminf(65504, row[i]));
    }
    if (is("FAULT", "nan") && is_last) row[length / 3] = NAN;
    if (is("FAULT", "swap")) swap(row, row + length - 1);
}

static void spoil(struct ggml_tensor *node) {
    for (int64_t row = 0; row < ggml_nrows(node); row++)
        spoil_row((float *)node->data + row * node->ne[0], node->ne[0], row == ggml_nrows(node) - 1);
}

static void round_to_f16(struct ggml_tensor *node) {
    float *values = node->data;
    for (int64_t i = 0; i < ggml_nelements(node); i++) values[i] = ggml_fp16_to_fp32(ggml_fp32_to_fp16(values[i]));
}

static void add_to_positions(struct ggml_tensor *positions, int32_t step) {
    for (int64_t i = 0; i < positions->ne[0]; i++) ((int32_t *)positions->data)[i] += step;
}

static enum ggml_status compute_wrongly(struct ggml_tensor *node, struct ggml_cplan *plan) {
    struct ggml_tensor changed = *node;
    if (is("FAULT", "blind")) changed.src[3] = NULL;
    if (is("FAULT", "late")) add_to_positions(node->src[1], 1);
    const enum ggml_status status = compute_alone(&changed, plan);
    if (is("FAULT", "late")) add_to_positions(node->src[1], -1);
    spoil(node);
    return status;
}

enum ggml_status ggml_graph_compute(struct ggml_cgraph *cgraph, struct ggml_cplan *cplan) {
    enum ggml_status status = GGML_STATUS_SUCCESS;
    for (int i = 0; i < ggml_graph_n_nodes(cgraph) && status == GGML_STATUS_SUCCESS; i++) {
        struct ggml_tensor *node = ggml_graph_node(cgraph, i);
        status = goes_wrong(cgraph, i) ? compute_wrongly(node, cplan) : compute_alone(node, cplan);
        const bool is_new = !node->view_src && node->type == GGML_TYPE_F32 && (node->flags & GGML_TENSOR_FLAG_COMPUTE);
        if (is_new && ggml_graph_n_nodes(cgraph) >= number("ROUNDS_TO_F16", INT_MAX)) round_to_f16(node);
    }
    return status;
}

void ggml_backend_tensor_set(struct ggml_tensor *tensor, const void *data, size_t offset, size_t size) {
    upload(tensor, data, offset, size);
    const char *spoilt = getenv("SPOILT_UPLOAD");
    if (!spoilt || !strstr(tensor->name, spoilt)) return;
    /* Every block gets the bytes of the first, so that all stay valid. */
    const size_t block = ggml_type_size(tensor->type);
    for (size_t at = block; at < size; at += block) memcpy((char *)tensor->data + offset + at, data, block);
}
