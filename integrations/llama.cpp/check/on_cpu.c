/* Judges a node by running it again on the CPU backend, from the inputs that the device had. */
#include <math.h>
#include <stdlib.h>

#include "expectation.h"
#include "messages.h"

enum { GRAPH_SIZE = 32 };

/* A tensor for the values, in their own memory. */
static GgmlTensor *tensor_for(const Ggml *ggml, GgmlContext *context, const Values *values) {
    const int64_t *ne = values->ne;
    GgmlTensor *tensor = ggml->ggml_new_tensor_4d(context, values->type, ne[0], ne[1], ne[2], ne[3]);
    tensor->data = values->bytes;
    return tensor;
}

/* SET_ROWS is replayed as a copy of its rows, since only those were read back. */
static int copying_operation(const Ggml *ggml) {
    int op = 0;
    while (strcmp(ggml->ggml_op_name(op), "CPY") != 0) op++;
    return op;
}

/* Without bytes if the CPU cannot compute it. */
static Values replay(const CheckedNode *checked, const Values inputs[GGML_SOURCES]) {
    const Ggml *ggml = checked->graph->ggml;
    const size_t size =
        (GGML_SOURCES + 1) * ggml->ggml_tensor_overhead() + ggml->ggml_graph_overhead_custom(GRAPH_SIZE, false);
    GgmlContext *context = ggml->ggml_init((GgmlContextOptions){.size = size, .no_alloc = true});
    Values result = values_new(ggml, checked->before.type, checked->before.ne);
    memcpy(result.bytes, checked->before.bytes, values_size(&result)); /* a node may leave some of it as it is */

    GgmlTensor *twin = tensor_for(ggml, context, &result);
    const Operation operation = operation_of(ggml, checked->node);
    if (operation == OP_SET_ROWS || operation == OP_CPY) {
        twin->op = copying_operation(ggml);
        twin->src[0] = tensor_for(ggml, context, &inputs[0]);
        twin->src[1] = tensor_for(ggml, context, &result);
    } else {
        twin->op = checked->node->op;
        memcpy(twin->op_params, checked->node->op_params, sizeof twin->op_params);
        for (int i = 0; i < GGML_SOURCES; i++)
            twin->src[i] = inputs[i].bytes ? tensor_for(ggml, context, &inputs[i]) : NULL;
    }
    GgmlGraph *graph = ggml->ggml_new_graph_custom(context, GRAPH_SIZE, false);
    ggml->ggml_build_forward_expand(graph, twin);
    GgmlBackend *cpu = checked->graph->cpu;
    if (!ggml->ggml_backend_supports_op(cpu, twin) || ggml->ggml_backend_graph_compute(cpu, graph) != GGML_SUCCESS)
        values_free(&result);
    ggml->ggml_free(context);
    return result;
}

static void allow_for_nudges(CheckedNode *checked, Expectation *expectation) {
    const Ggml *ggml = checked->graph->ggml;
    Values inputs[GGML_SOURCES];
    for (int i = 0; i < GGML_SOURCES; i++) {
        const Values *input = &checked->inputs[i];
        inputs[i] = input->bytes && input->type == GGML_F32 ? values_new(ggml, GGML_F32, input->ne) : *input;
    }
    for (int trial = 0; trial < NUDGE_TRIALS; trial++) {
        for (int i = 0; i < GGML_SOURCES; i++) {
            if (inputs[i].bytes == checked->inputs[i].bytes) continue;
            nudge((const float *)checked->inputs[i].bytes, (float *)inputs[i].bytes, (size_t)values_count(&inputs[i]),
                  trial, (uint64_t)i);
        }
        Values nudged = replay(checked, inputs);
        if (nudged.bytes) allow_for(expectation, values_floats(ggml, &nudged));
        values_free(&nudged);
    }
    for (int i = 0; i < GGML_SOURCES; i++) {
        if (inputs[i].bytes != checked->inputs[i].bytes) values_free(&inputs[i]);
    }
}

static int by_offset(const void *one, const void *other) {
    const size_t a = *(const size_t *)one;
    const size_t b = *(const size_t *)other;
    return (a > b) - (a < b);
}

/* ggml does not say which of two rows with one index SET_ROWS keeps. */
static void allow_for_repeated_rows(const Region *written, Expectation *expectation) {
    const size_t count = (size_t)row_count(written->ne);
    size_t *sorted = allocate(count, sizeof *sorted);
    memcpy(sorted, written->row_offsets, count * sizeof *sorted);
    qsort(sorted, count, sizeof *sorted, by_offset);
    for (size_t row = 0; row < count; row++) {
        const size_t *found = bsearch(&written->row_offsets[row], sorted, count, sizeof *sorted, by_offset);
        const bool is_repeated =
            (found > sorted && found[-1] == *found) || (found + 1 < sorted + count && found[1] == *found);
        if (is_repeated || *found == NO_ROW) allow_anything(expectation, (int64_t)row);
    }
    free(sorted);
}

/* RoPE's angles are f32 products of the position, and a kernel rounds them a few times. */
static double tolerance_of(CheckedNode *checked) {
    const Ggml *ggml = checked->graph->ggml;
    if (operation_of(ggml, checked->node) != OP_ROPE) return ROW_TOLERANCE;
    const float *positions = values_floats(ggml, &checked->inputs[1]);
    double farthest = 0;
    for (int64_t i = 0; i < values_count(&checked->inputs[1]); i++) farthest = fmax(farthest, fabsf(positions[i]));
    return ROW_TOLERANCE + farthest * 0x1p-20;
}

static Judgement compare_values(CheckedNode *checked, Values *expected) {
    const Ggml *ggml = checked->graph->ggml;
    const float *result = values_floats(ggml, &checked->result);
    Expectation expectation =
        expect(values_floats(ggml, expected), expected->type, expected->ne, tolerance_of(checked));
    Judgement judgement = compare(&expectation, result);
    if (judgement.outcome == WRONG) {
        allow_for_nudges(checked, &expectation);
        if (checked->written.row_offsets) allow_for_repeated_rows(&checked->written, &expectation);
        judgement = compare(&expectation, result);
    }
    expectation_free(&expectation);
    return judgement;
}

static Judgement compare_picks(CheckedNode *checked, const Values *expected, bool in_any_order) {
    const Ggml *ggml = checked->graph->ggml;
    Values *sorted = &checked->inputs[0];
    if (survey_of(ggml, sorted).is_spoilt) return (Judgement){.outcome = SPOILT_INPUTS};
    float *right = picked_values(ggml, expected, sorted, in_any_order);
    float *picked = picked_values(ggml, &checked->result, sorted, in_any_order);
    const int64_t ne[GGML_AXES] = {values_count(expected) / row_count(sorted->ne), row_count(sorted->ne), 1, 1};
    Expectation expectation = expect(right, GGML_F32, ne, ROW_TOLERANCE);
    const Judgement judgement = compare(&expectation, picked);
    expectation_free(&expectation);
    free(right);
    free(picked);
    return judgement;
}

Judgement judge_by_replay(CheckedNode *checked) {
    Values expected = replay(checked, checked->inputs);
    if (!expected.bytes) return (Judgement){.outcome = NO_REFERENCE};
    Judgement judgement = {.outcome = RIGHT};
    if (memcmp(expected.bytes, checked->result.bytes, values_size(&expected)) != 0) {
        const Operation operation = operation_of(checked->graph->ggml, checked->node);
        const bool picks = operation == OP_SORT || operation == OP_TOP;
        judgement = picks ? compare_picks(checked, &expected, operation == OP_TOP) : compare_values(checked, &expected);
        judgement.cause = IN_OPERATION;
    }
    values_free(&expected);
    return judgement;
}
