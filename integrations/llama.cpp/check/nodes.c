#include "nodes.h"

#include <math.h>

#include "holes.h"
#include "origins.h"
#include "saved_nodes.h"

typedef Judgement Judge(CheckedNode *checked);

static bool takes_weights_by_rows(Operation operation) {
    return operation == OP_PRODUCT || operation == OP_EXPERT_PRODUCT || operation == OP_LOOKUP;
}

static bool has_known_values(const CheckedNode *checked) {
    const Ggml *ggml = checked->graph->ggml;
    for (int i = 0; i < GGML_SOURCES; i++) {
        const GgmlTensor *source = checked->node->src[i];
        if (!reads_source(ggml, checked->node, i)) continue;
        const bool is_in_file = i == 0 && checked->has_file_weights;
        if (!can_decode(ggml, source->type) || !(is_in_file || is_readable(ggml, source))) return false;
    }
    return can_decode(ggml, checked->node->type);
}

/* NULL if there is none, with the `reason`. */
static Judge *choose_judge(const CheckedNode *checked, Outcome *reason) {
    const Ggml *ggml = checked->graph->ggml;
    const Operation operation = operation_of(ggml, checked->node);
    *reason = NO_REFERENCE;
    if (operation == OP_CUSTOM || !has_known_values(checked)) return NULL;
    *reason = SPOILT_INPUTS;
    if (inherited_origin(checked->graph, checked->node)) return NULL;
    if (operation == OP_LOOKUP) return judge_lookup;
    if (takes_weights_by_rows(operation)) return judge_product;
    if (operation == OP_ATTENTION) return judge_attention;
    *reason = ON_ITS_REFERENCE;
    return is_cpu(ggml, checked->backend) ? NULL : judge_by_replay;
}

/* ---- Running it ---- */

static bool overlap(const Ggml *ggml, const GgmlTensor *one, const GgmlTensor *other) {
    const uintptr_t first = (uintptr_t)one->data;
    const uintptr_t second = (uintptr_t)other->data;
    return first < second + ggml->ggml_nbytes(other) && second < first + ggml->ggml_nbytes(one);
}

static void read_inputs(CheckedNode *checked) {
    const Ggml *ggml = checked->graph->ggml;
    const GgmlTensor *node = checked->node;
    for (int i = checked->has_file_weights ? 1 : 0; i < GGML_SOURCES; i++) {
        if (!reads_source(ggml, node, i) || !is_readable(ggml, node->src[i])) continue;
        const Region region = region_of(node->src[i]);
        checked->inputs[i] =
            overlap(ggml, node, region.tensor) ? values_read(ggml, &region) : values_borrow(ggml, &region);
    }
}

static void run(CheckedNode *checked, int index) {
    const Ggml *ggml = checked->graph->ggml;
    compute_nodes(checked->graph, checked->backend, index, index);
    values_free(&checked->result);
    checked->result = values_borrow(ggml, &checked->written);
    checked->survey = survey_of(ggml, &checked->result);
}

static bool is_finite(const Survey *survey) { return !survey->is_spoilt && !survey->has_minus_infinity; }

/* ---- Its weights ---- */

static Judgement fault_in(Cause cause, const char *detail) {
    Judgement judgement = {.outcome = WRONG, .cause = cause, .excess = INFINITY, .error = NAN};
    append(judgement.detail, DETAIL_BYTES, "%s", detail);
    return judgement;
}

/* Judges the weights that the node has read whole, such as a norm's. */
static Judgement judge_weights(CheckedNode *checked) {
    const Ggml *ggml = checked->graph->ggml;
    if (checked->has_file_weights && lies_in_final_zeros(&checked->weights))
        return fault_in(IN_FILE, "the file ends in zeros that cover these weights, as an unfinished download does");
    if (checked->has_file_weights && checked->graph->is_thorough &&
        has_a_hole(ggml, checked->node->src[0], &checked->weights))
        return fault_in(IN_FILE, "the weights have a long run of zeros, as an unfinished download leaves them");
    for (int i = 0; i < GGML_SOURCES; i++) {
        const GgmlTensor *source = checked->node->src[i];
        Values *values = &checked->inputs[i];
        FileWeight weights;
        if (!values->bytes || !file_weight_find(checked->graph, source, &weights)) continue;
        Values in_file = values_new(ggml, values->type, values->ne);
        const bool is_dense = ggml->ggml_is_contiguous(source);
        if (is_dense) file_weight_read(&weights, 0, values_size(values), in_file.bytes);
        const bool differs = is_dense && memcmp(in_file.bytes, values->bytes, values_size(values)) != 0;
        values_free(&in_file);
        file_weight_free(&weights);
        if (differs) return fault_in(IN_CONVERSION, "the backend holds other bytes than the file");
        const Survey survey = is_finite(&checked->survey) ? (Survey){0} : survey_of(ggml, values);
        if (survey.is_spoilt || (survey.has_minus_infinity && checked->survey.is_spoilt))
            return fault_in(IN_FILE, "the weights hold NaN or an infinity");
    }
    return (Judgement){.outcome = RIGHT};
}

/* ---- Its verdict ---- */

static Judgement judge_node(CheckedNode *checked, Judge *judge, Outcome reason) {
    Judgement judgement = judge_weights(checked);
    if (judgement.outcome == WRONG) return judgement;
    if (!judge) return (Judgement){.outcome = reason};
    judgement = judge(checked);
    const bool broke_down =
        judgement.outcome == WRONG && judgement.cause == IN_OPERATION && !is_finite(&checked->survey);
    if (broke_down && largest_input(checked) > F16_MAX) judgement.cause = IN_OVERFLOW;
    return judgement;
}

static void save(CheckedNode *checked, int index, const Excerpt *before, Fault *fault) {
    if (!wants_saving(fault)) return;
    excerpt_write(checked->graph->ggml, before, before->bytes);
    save_nodes(checked->graph, index, index, &checked->node, 1, fault);
    run(checked, index);
}

/* Returns the origin of what spoils the result, if anything does. */
static Origin *record(CheckedNode *checked, int index, const Excerpt *before, const Judgement *judgement) {
    CheckedGraph *graph = checked->graph;
    Fault fault;
    if (judgement->outcome == WRONG) {
        fault = fault_at(graph, checked->backend, checked->node, judgement);
        save(checked, index, before, &fault);
        add_fault(graph, &fault);
        return is_finite(&checked->survey) ? NULL : add_origin(graph, &fault, true);
    }
    if (is_finite(&checked->survey)) return NULL;
    Origin *inherited = inherited_origin(graph, checked->node);
    if (inherited || !makes_an_origin(checked, &fault)) return inherited;
    if (!graph->last_origin) {
        save(checked, index, before, &fault);
        suspect_fault(graph, &fault);
    }
    return add_origin(graph, &fault, fault.is_inherited && findings.kind_count > 0); /* an earlier fault has left it */
}

static void free_node(CheckedNode *checked) {
    for (int i = 0; i < GGML_SOURCES; i++) values_free(&checked->inputs[i]);
    values_free(&checked->before);
    values_free(&checked->result);
    file_weight_free(&checked->weights);
}

bool check_node(CheckedGraph *graph, int index, GgmlBackend *backend, const Region *written, const Excerpt *before) {
    const Ggml *ggml = graph->ggml;
    GgmlTensor *node = node_at(graph, index);
    const Operation operation = operation_of(ggml, node);
    CheckedNode checked = {.graph = graph, .node = node, .backend = backend, .written = *written};
    checked.has_file_weights =
        takes_weights_by_rows(operation) && file_weight_find(graph, node->src[0], &checked.weights);
    Judgement judgement = {0};
    Judge *judge = choose_judge(&checked, &judgement.outcome);

    /* Without a judge, the inputs matter only if the result is not finite. */
    if (!judge) run(&checked, index);
    if (judge || !is_finite(&checked.survey)) {
        if (!judge) excerpt_write(ggml, before, before->bytes);
        read_inputs(&checked);
        if (judge == judge_by_replay) checked.before = values_read(ggml, written);
        run(&checked, index);
        judgement = judge_node(&checked, judge, judgement.outcome);
    }
    Origin *origin = record(&checked, index, before, &judgement);
    set_origin(graph, node, origin);
    if (!graph->has_failed) count_node(ggml, backend, ggml->ggml_op_desc(node), operation, &judgement);
    free_node(&checked);
    return judgement.outcome != WRONG && judgement.outcome != SPOILT_INPUTS && !origin;
}
