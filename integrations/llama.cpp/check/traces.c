#include "traces.h"

#include <math.h>
#include <stdlib.h>

#include "expectation.h"
#include "findings.h"
#include "messages.h"

/* The least difference between two runs makes a product round its activations to other codes. That moves a row by about
 * 1% of its norm, and by more beside outliers. */
#define DRIFT_OF_A_PRODUCT 0.03

/* It may also turn a router's choice, which moves a few rows far. A median hides those only among several. */
#define DRIFT_OF_A_CHOICE 0.25
enum { ENOUGH_TOKENS = 8 };

void traces_add(Traces *traces, Region region, GgmlBackend *backend, int index) {
    traces->all = with_room(traces->all, traces->count, sizeof *traces->all);
    size_t place = traces->count++;
    for (; place && traces->all[place - 1].index > index; place--) traces->all[place] = traces->all[place - 1];
    traces->all[place] = (Trace){.region = region, .backend = backend, .index = index};
}

void traces_keep(Traces *traces, const Ggml *ggml) {
    for (size_t i = 0; i < traces->count; i++) traces->all[i].checked = values_read(ggml, &traces->all[i].region);
}

/* How far a typical row may drift in the nodes from `first` to `last`, if all before them were equal. */
static double allowed_drift(const CheckedGraph *graph, int first, int last) {
    int products = 1;
    bool has_lone_choices = false;
    for (int i = first; i <= last; i++) {
        const GgmlTensor *node = node_at(graph, i);
        const Operation operation = operation_of(graph->ggml, node);
        products += operation == OP_PRODUCT || operation == OP_EXPERT_PRODUCT || operation == OP_ATTENTION;
        if (operation == OP_SORT || operation == OP_TOP) has_lone_choices |= row_count(node->ne) < ENOUGH_TOKENS;
    }
    return DRIFT_OF_A_PRODUCT * sqrt(products) + (has_lone_choices ? DRIFT_OF_A_CHOICE : 0);
}

static void report(const CheckedGraph *graph, const Trace *trace, Judgement judgement) {
    judgement.cause = IN_FUSION;
    Fault fault = fault_at(graph, trace->backend, trace->region.tensor, &judgement);
    snprintf(fault.operation, sizeof fault.operation, "the whole graph");
    *fault.weights = 0;
    fault.is_of_whole_graph = true;
    add_fault(graph, &fault);
}

/* Returns how far its typical row has drifted, or an infinity once it has reported a fault. */
static double judge_trace(const CheckedGraph *graph, Trace *trace, Values *real, double allowed) {
    const Ggml *ggml = graph->ggml;
    if (!can_decode(ggml, real->type) || is_integer_type(real->type)) return 0;
    Expectation expectation = expect(values_floats(ggml, &trace->checked), real->type, real->ne, ROW_TOLERANCE);
    const float *values = values_floats(ggml, real);
    double drift = median_difference(&expectation, values);
    const Judgement judgement = compare(&expectation, values);
    /* A quantised cache moves by whole codes. */
    const double step = ggml->ggml_is_quantized(real->type) ? DRIFT_OF_A_CHOICE : 0;
    if (judgement.outcome == WRONG && (drift > allowed + step || isinf(judgement.excess))) {
        report(graph, trace, judgement);
        drift = INFINITY;
    }
    expectation_free(&expectation);
    return drift;
}

void traces_judge(Traces *traces, const CheckedGraph *graph) {
    int first_unproved = 0;
    bool has_diverged = false;
    double drift = 0;
    for (size_t i = 0; i < traces->count && !isinf(drift); i++) {
        Trace *trace = &traces->all[i];
        Values real = values_borrow(graph->ggml, &trace->region);
        if (memcmp(real.bytes, trace->checked.bytes, values_size(&real)) != 0) {
            /* After the first that differs, the others come from other inputs, and need only be finite. */
            const double allowed = has_diverged ? INFINITY : allowed_drift(graph, first_unproved, trace->index);
            drift = judge_trace(graph, trace, &real, allowed);
            has_diverged = true;
        } else {
            first_unproved = trace->index + 1;
        }
        values_free(&real);
    }
    findings.diverged_graphs += has_diverged;
    if (!isinf(drift)) findings.largest_drift = fmax(findings.largest_drift, drift);
}

void traces_free(Traces *traces) {
    for (size_t i = 0; i < traces->count; i++) {
        region_free(&traces->all[i].region);
        values_free(&traces->all[i].checked);
    }
    free(traces->all);
}
