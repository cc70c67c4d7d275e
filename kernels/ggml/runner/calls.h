/* A call is one operation on the weights, with the shapes and settings that llama.cpp gives it. */
#ifndef RUNNER_CALLS_H
#define RUNNER_CALLS_H

#include "library.h"

#define MAX_COUNT ((uint64_t)1 << 24) /* of rows, columns, experts or tokens */

enum { MUL_MAT, MUL_MAT_ID, GET_ROWS };
enum { CALL_BYTES = 64, CALL_TENSORS = 6 }; /* in a payload; and the most that one adds to a context */

typedef struct {
    uint64_t operation;
    int64_t axes[3];     /* of the activations, after their columns */
    int64_t picks;       /* the experts that a token meets in MUL_MAT_ID */
    int64_t head_stride; /* unless 0, the rows lie token by token and then head by head, so many floats apart */
    int accumulator;     /* the least precision of the sums, as ggml numbers it, or 0 */
    int activations;     /* and that of the activations */
} Call;

static bool is_count(uint64_t value) { return value >= 1 && value <= MAX_COUNT; }

/* Reads the call with which a payload of that length starts. Returns false if it is malformed. */
static bool read_call(size_t length, Call *call) {
    int64_t words[CALL_BYTES / 8];
    if (length < CALL_BYTES) return false;
    for (size_t i = 0; i < CALL_BYTES / 8; i++) {
        if (get64(payload + 8 * i) > MAX_COUNT) return false;
        words[i] = (int64_t)get64(payload + 8 * i);
    }
    *call = (Call){(uint64_t)words[0], {words[1], words[2], words[3]}, words[4], words[5],
                   (int)words[6], (int)words[7]};
    return call->operation <= GET_ROWS && call->axes[0] && call->axes[1] && call->axes[2];
}

/* Makes the tensor that the host fills, and returns it as the operation sees it. */
static GgmlTensor *new_operand(GgmlContext *context, const Call *call, int64_t columns) {
    const int64_t *axes = call->axes;
    if (call->operation == GET_ROWS) return ggml.ggml_new_tensor_4d(context, GGML_I32, axes[0], 1, 1, 1);
    if (!call->head_stride) return ggml.ggml_new_tensor_4d(context, GGML_F32, columns, axes[0], axes[1], axes[2]);
    const int64_t tokens = axes[0], heads = axes[1];
    GgmlTensor *whole = ggml.ggml_new_tensor_4d(context, GGML_F32, call->head_stride, heads, tokens, 1);
    GgmlTensor *part = ggml.ggml_view_3d(context, whole, columns, heads, tokens, whole->nb[1], whole->nb[2], 0);
    return ggml.ggml_permute(context, part, 0, 2, 1, 3);
}

static void set_precision(GgmlTensor *product, const Call *call) {
    enum { F32_PRECISION = 10 };
    if (ggml.ggml_prec_set_acc && ggml.ggml_prec_set_src) {
        if (call->accumulator) ggml.ggml_prec_set_acc(product, call->accumulator);
        if (call->activations) ggml.ggml_prec_set_src(product, call->activations, 1);
    } else if (call->accumulator && call->operation == MUL_MAT) {
        product->op_params[0] = F32_PRECISION; /* as ggml_mul_mat_set_prec, which knew no other and is gone */
    }
}

static GgmlTensor *new_result(GgmlContext *context, const Call *call, GgmlTensor *matrix, GgmlTensor *operand) {
    if (call->operation == GET_ROWS) return ggml.ggml_get_rows(context, matrix, operand);
    GgmlTensor *product = NULL;
    if (call->operation == MUL_MAT) {
        product = ggml.ggml_mul_mat(context, matrix, operand);
    } else {
        /* As in llama.cpp, a token's picks are the start of its ranking of all experts. Some rely on that stride. */
        const int64_t tokens = operand->ne[2];
        GgmlTensor *ranking = ggml.ggml_new_tensor_4d(context, GGML_I32, matrix->ne[2], tokens, 1, 1);
        GgmlTensor *ids = ggml.ggml_view_2d(context, ranking, call->picks, tokens, ranking->nb[1], 0);
        product = ggml.ggml_mul_mat_id(context, matrix, operand, ids);
    }
    set_precision(product, call);
    return product;
}

/* Puts one of ggml's questions about an operation to a device. */
static bool ask_about(bool (*question)(GgmlDevice *, const GgmlTensor *), GgmlDevice *device, const Call *call,
                      GgmlTensor *matrix) {
    GgmlContext *context = new_context(CALL_TENSORS, 0);
    const bool answer = question(device, new_result(context, call, matrix, new_operand(context, call, matrix->ne[0])));
    ggml.ggml_free(context);
    return answer;
}

static bool supports(GgmlDevice *device, const Call *call, GgmlTensor *matrix) {
    return ask_about(ggml.ggml_backend_dev_supports_op, device, call, matrix);
}

#endif
