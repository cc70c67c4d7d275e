#define _POSIX_C_SOURCE 200809L
#include "origins.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "messages.h"

#define SQUARE_OVERFLOWS 0x1p64

Origin *inherited_origin(const CheckedGraph *graph, const GgmlTensor *node) {
    for (int i = 0; i < GGML_SOURCES && graph->last_origin; i++) {
        if (!reads_source(graph->ggml, node, i)) continue;
        Origin *origin = map_get(&graph->origins, root_of(original_of(graph, node->src[i])));
        if (origin) return origin;
    }
    return NULL;
}

float largest_input(CheckedNode *checked) {
    float largest = 0;
    for (int i = 0; i < GGML_SOURCES; i++) {
        if (checked->inputs[i].bytes)
            largest = fmaxf(largest, survey_of(checked->graph->ggml, &checked->inputs[i]).largest);
    }
    return largest;
}

static const GgmlTensor *spoilt_input(CheckedNode *checked) {
    for (int i = 0; i < GGML_SOURCES; i++) {
        if (checked->inputs[i].bytes && survey_of(checked->graph->ggml, &checked->inputs[i]).is_spoilt)
            return original_of(checked->graph, checked->node->src[i]);
    }
    return NULL;
}

bool makes_an_origin(CheckedNode *checked, Fault *fault) {
    const Ggml *ggml = checked->graph->ggml;
    const GgmlTensor *node = checked->node;
    const Survey *survey = &checked->survey;
    if (!survey->is_spoilt && !survey->has_minus_infinity) return false;
    const float largest = largest_input(checked);
    const bool exceeds_f16 = node->type != GGML_F32 && node->type != GGML_BF16 && largest > F16_MAX;
    if (!survey->is_spoilt && !exceeds_f16) return false;

    Judgement judgement = {.outcome = WRONG, .cause = IN_OPERATION, .excess = INFINITY, .error = INFINITY};
    const float value = values_floats(ggml, &checked->result)[survey->suspect];
    const GgmlTensor *spoilt = spoilt_input(checked);
    if (spoilt) {
        append(judgement.detail, DETAIL_BYTES, "it reads NaN or an infinity that was in '%s' before this graph",
               root_of(spoilt)->name);
    } else {
        const bool is_too_large = isinf(value) && operation_of(ggml, node) != OP_SINGULAR;
        if (exceeds_f16 || is_too_large || largest > SQUARE_OVERFLOWS) judgement.cause = IN_OVERFLOW;
        append(judgement.detail, DETAIL_BYTES, "it makes %s in row %" PRId64 " from finite inputs of up to %.6g",
               isnan(value) ? "NaN" : "an infinity", survey->suspect / node->ne[0], largest);
    }
    *fault = fault_at(checked->graph, checked->backend, node, &judgement);
    fault->is_in_the_values = true;
    fault->is_inherited = spoilt != NULL;
    return true;
}

Origin *add_origin(CheckedGraph *graph, const Fault *fault, bool is_reported) {
    Origin *origin = allocate(1, sizeof *origin);
    *origin = (Origin){.fault = *fault, .is_reported = is_reported, .earlier = graph->last_origin};
    graph->last_origin = origin;
    return origin;
}

static void report(const CheckedGraph *graph, Origin *origin) {
    if (!origin || origin->is_reported) return;
    if (*origin->fault.saved && !is_new_fault(&origin->fault)) unlink(origin->fault.saved);
    add_fault(graph, &origin->fault);
    origin->is_reported = true;
}

void set_origin(CheckedGraph *graph, const GgmlTensor *node, Origin *origin) {
    const Ggml *ggml = graph->ggml;
    if (!graph->last_origin) return;
    const bool writes_all =
        operation_of(ggml, node) != OP_SET_ROWS && ggml->ggml_nbytes(node) == ggml->ggml_nbytes(root_of(node));
    if (origin || writes_all) map_set(&graph->origins, root_of(node), origin);
    if (is_lasting(ggml, node)) report(graph, origin);
}

void finish_origins(CheckedGraph *graph) {
    for (int i = 0; i < graph->node_count; i++) {
        if (is_output(graph, i)) report(graph, map_get(&graph->origins, root_of(node_at(graph, i))));
    }
    while (graph->last_origin) {
        Origin *origin = graph->last_origin;
        graph->last_origin = origin->earlier;
        if (!origin->is_reported && *origin->fault.saved) unlink(origin->fault.saved);
        free(origin);
    }
    map_clear(&graph->origins);
}
