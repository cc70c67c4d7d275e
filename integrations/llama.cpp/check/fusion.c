/* Holds a window's nodes, run together, against the same nodes run one by one. */
#include <stdlib.h>

#include "findings.h"
#include "messages.h"
#include "saved_nodes.h"
#include "windows.h"

/* Nodes that are given to the backend in one call. */
typedef struct {
    int first, last;
} Group;

static const Group NO_GROUP = {-1, -1};

static void compute_with(Window *window, Group group) {
    for (int i = window->first; i <= window->last; i++) {
        if (i == group.first) {
            compute_nodes(window->graph, window->backend, group.first, group.last);
            i = group.last;
        } else if (window->written[i - window->first].tensor) {
            compute_nodes(window->graph, window->backend, i, i);
        }
    }
}

static void run_again_with(Window *window, Group group) {
    journal_undo(window->graph->ggml, &window->journal);
    compute_with(window, group);
}

/* ---- Results ---- */

static bool is_unchanged(const Window *window) {
    bool is_same = true;
    for (size_t i = 0; i < window->result_count && is_same; i++) {
        const WindowResult *result = &window->results[i];
        Values now = values_borrow(window->graph->ggml, &result->region);
        is_same = memcmp(now.bytes, result->alone.bytes, values_size(&now)) == 0;
        values_free(&now);
    }
    return is_same;
}

/* The indices of a sort are compared by the values that they pick. If it makes `picked`, the caller frees that. */
static const float *comparable(const Ggml *ggml, const WindowResult *result, Values *values, float **picked) {
    if (!result->sorted) return values_floats(ggml, values);
    return *picked = picked_values(ggml, values, result->sorted, result->in_any_order);
}

static void expect_results(Window *window) {
    const Ggml *ggml = window->graph->ggml;
    for (size_t i = 0; i < window->result_count; i++) {
        WindowResult *result = &window->results[i];
        if (!can_decode(ggml, result->alone.type)) continue;
        const float *values = comparable(ggml, result, &result->alone, &result->picked);
        result->expectation =
            expect(values, result->sorted ? GGML_F32 : result->alone.type, result->alone.ne, ROW_TOLERANCE);
    }
}

/* Judges the results that the device has now. If they come from nudged inputs, it allows for them instead. */
static Judgement look_at_results(Window *window, bool are_nudged) {
    const Ggml *ggml = window->graph->ggml;
    Judgement worst = {0};
    for (size_t i = 0; i < window->result_count; i++) {
        WindowResult *result = &window->results[i];
        if (!result->expectation.values) continue;
        Values now = values_borrow(ggml, &result->region);
        float *picked = NULL;
        const float *values = comparable(ggml, result, &now, &picked);
        if (are_nudged) allow_for(&result->expectation, values);
        const Judgement judgement = compare(&result->expectation, values);
        if (judgement.excess > worst.excess) worst = judgement;
        free(picked);
        values_free(&now);
    }
    return worst;
}

/* ---- How much rounding may move them ---- */

/* The window's inputs in f32, but for weights. */
static Journal copy_inputs(const Window *window) {
    const CheckedGraph *graph = window->graph;
    Journal inputs = {0};
    for (int i = window->first; i <= window->last; i++) {
        const GgmlTensor *node = window->written[i - window->first].tensor;
        for (int source = 0; node && source < GGML_SOURCES; source++) {
            if (!reads_source(graph->ggml, node, source)) continue;
            const Region input = region_of(node->src[source]);
            if (input.tensor->type != GGML_F32 || is_weight(graph, input.tensor)) continue;
            if (!writes_to(graph, window->first, i - 1, input.tensor))
                journal_add(&inputs, excerpt_take(graph->ggml, &input));
        }
    }
    return inputs;
}

static void allow_for_nudges(Window *window) {
    const Ggml *ggml = window->graph->ggml;
    journal_undo(ggml, &window->journal);
    Journal inputs = copy_inputs(window);
    for (int trial = 0; trial < NUDGE_TRIALS; trial++) {
        for (size_t i = 0; i < inputs.count; i++) {
            const Excerpt *input = &inputs.entries[i];
            float *nudged = allocate_unset(input->size);
            nudge((const float *)input->bytes, nudged, input->size / sizeof *nudged, trial, i);
            excerpt_write(ggml, input, (const uint8_t *)nudged);
            free(nudged);
        }
        compute_with(window, NO_GROUP);
        look_at_results(window, true);
        journal_undo(ggml, &window->journal);
    }
    journal_undo(ggml, &inputs);
    journal_free(&inputs);
}

/* ---- The group at fault ---- */

static bool is_wrong_with(Window *window, Group group) {
    run_again_with(window, group);
    return look_at_results(window, false).outcome == WRONG;
}

/* Moves each end inwards, by halves, as far as the results stay wrong. */
static Group narrow(Window *window) {
    Group group = {window->first, window->last};
    for (int too_far = group.last; group.first + 1 < too_far;) {
        const int middle = (group.first + too_far) / 2;
        if (is_wrong_with(window, (Group){middle, group.last}))
            group.first = middle;
        else
            too_far = middle;
    }
    for (int too_far = group.first; too_far + 1 < group.last;) {
        const int middle = (too_far + group.last) / 2;
        if (is_wrong_with(window, (Group){group.first, middle}))
            group.last = middle;
        else
            too_far = middle;
    }
    return group;
}

static Fault fault_of(const Window *window, Group group, Judgement judgement) {
    const Ggml *ggml = window->graph->ggml;
    char operations[PHRASE_BYTES] = "";
    const GgmlTensor *last = node_at(window->graph, group.last);
    for (int i = group.first; i <= group.last; i++) {
        const GgmlTensor *node = window->written[i - window->first].tensor;
        if (!node) continue;
        append(operations, sizeof operations, "%s%s", *operations ? "+" : "", ggml->ggml_op_desc(node));
        last = node;
    }
    judgement.cause = IN_FUSION;
    Fault fault = fault_at(window->graph, window->backend, last, &judgement);
    memcpy(fault.operation, operations, sizeof operations);
    return fault;
}

static void report(Window *window, Judgement judgement) {
    CheckedGraph *graph = window->graph;
    const Group group = narrow(window);
    Fault fault = fault_of(window, group, judgement);
    if (wants_saving(&fault)) {
        journal_undo(graph->ggml, &window->journal);
        for (int i = window->first; i < group.first; i++) {
            if (window->written[i - window->first].tensor) compute_nodes(graph, window->backend, i, i);
        }
        size_t count = 0;
        GgmlTensor **results = results_read_later(graph, group.first, group.last, &count);
        save_nodes(graph, group.first, group.last, results, count, &fault);
        free((void *)results);
    }
    add_fault(graph, &fault);
}

void window_judge_fusion(Window *window) {
    if (!window->is_sound || window->graph->has_failed) return;
    findings.groups += window->computed_count > 1;
    if (is_unchanged(window)) return;
    expect_results(window);
    if (look_at_results(window, false).outcome != WRONG) return;

    /* What the second run left is put back afterwards, in case a third would differ. */
    const Ggml *ggml = window->graph->ggml;
    Journal together = {0};
    for (size_t i = 0; i < window->result_count; i++)
        journal_add(&together, excerpt_take(ggml, &window->results[i].region));
    allow_for_nudges(window);
    journal_undo(ggml, &together);
    const Judgement judgement = look_at_results(window, false);
    if (judgement.outcome == WRONG) {
        report(window, judgement);
        journal_undo(ggml, &window->journal);
        journal_undo(ggml, &together);
    }
    journal_free(&together);
}
