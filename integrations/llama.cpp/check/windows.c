#include "windows.h"

#include <stdlib.h>

#include "messages.h"
#include "nodes.h"

bool writes_to(const CheckedGraph *graph, int first, int last, const GgmlTensor *tensor) {
    for (int i = first; i <= last; i++) {
        const GgmlTensor *node = node_at(graph, i);
        if (root_of(node) == root_of(tensor) && is_computed(graph, node)) return true;
    }
    return false;
}

typedef struct {
    const CheckedGraph *graph;
    TensorMap written; /* the roots */
    GgmlTensor **tensors;
    size_t count;
} Readings;

static void add_if_written(Readings *readings, GgmlTensor *tensor) {
    if (!map_get(&readings->written, root_of(tensor)) || !readings->graph->ggml->ggml_nbytes(tensor)) return;
    for (size_t i = 0; i < readings->count; i++) {
        if (readings->tensors[i] == tensor) return;
    }
    readings->tensors = (GgmlTensor **)with_room((void *)readings->tensors, readings->count, sizeof(GgmlTensor *));
    readings->tensors[readings->count++] = tensor;
}

GgmlTensor **results_read_later(const CheckedGraph *graph, int first, int last, size_t *count) {
    Readings readings = {.graph = graph};
    for (int i = first; i <= last; i++) {
        GgmlTensor *node = node_at(graph, i);
        if (is_computed(graph, node) && !is_lasting(graph->ggml, node)) map_set(&readings.written, root_of(node), node);
    }
    for (int i = first; i < graph->node_count; i++) {
        GgmlTensor *node = node_at(graph, i);
        if (is_output(graph, i)) add_if_written(&readings, node);
        if (i <= last || !is_computed(graph, node)) continue;
        for (int source = 0; source < GGML_SOURCES; source++) {
            if (node->src[source]) add_if_written(&readings, original_of(graph, node->src[source]));
        }
    }
    map_clear(&readings.written);
    *count = readings.count;
    return readings.tensors;
}

static void add_result(Window *window, Region region) {
    const Ggml *ggml = window->graph->ggml;
    WindowResult result = {.region = region, .alone = values_read(ggml, &region)};
    for (int i = 0; i <= window->last - window->first; i++) {
        const GgmlTensor *node = window->written[i].tensor;
        Values *sorted = &window->sorted[i];
        if (!sorted->bytes || node != root_of(region.tensor) || row_count(region.ne) != row_count(sorted->ne)) continue;
        result.sorted = sorted;
        result.in_any_order = operation_of(ggml, node) == OP_TOP;
    }
    window->results = with_room(window->results, window->result_count, sizeof result);
    window->results[window->result_count++] = result;
}

static void keep_results(Window *window) {
    for (int i = 0; i <= window->last - window->first; i++) {
        const Region *written = &window->written[i];
        if (written->tensor && is_lasting(window->graph->ggml, written->tensor)) add_result(window, *written);
    }
    size_t count = 0;
    GgmlTensor **read_later = results_read_later(window->graph, window->first, window->last, &count);
    for (size_t i = 0; i < count; i++) add_result(window, region_of(read_later[i]));
    free((void *)read_later);
}

static void check_alone(Window *window, int index) {
    const Ggml *ggml = window->graph->ggml;
    const GgmlTensor *node = node_at(window->graph, index);
    const Operation operation = operation_of(ggml, node);
    if (operation == OP_SORT || operation == OP_TOP) {
        const Region input = region_of(node->src[0]);
        window->sorted[index - window->first] = values_read(ggml, &input);
    }
    Region *written = &window->written[index - window->first];
    *written = region_written_by(ggml, node);
    const Excerpt before = excerpt_take(ggml, written);
    journal_add(&window->journal, before);
    if (!check_node(window->graph, index, window->backend, written, &before)) window->is_sound = false;
    window->computed_count++;
}

Window *window_open(CheckedGraph *graph, GgmlBackend *backend, int first, int last) {
    Window *window = allocate(1, sizeof *window);
    *window = (Window){.graph = graph, .backend = backend, .first = first, .last = last, .is_sound = true};
    for (int index = first; index <= last && !graph->has_failed; index++) {
        if (is_computed(graph, node_at(graph, index))) check_alone(window, index);
    }
    keep_results(window);
    journal_undo(graph->ggml, &window->journal);
    return window;
}

void window_free(Window *window) {
    for (size_t i = 0; i < window->result_count; i++) {
        values_free(&window->results[i].alone);
        free(window->results[i].picked);
        expectation_free(&window->results[i].expectation);
    }
    for (int i = 0; i <= window->last - window->first; i++) {
        region_free(&window->written[i]);
        values_free(&window->sorted[i]);
    }
    journal_free(&window->journal);
    free(window->results);
    free(window);
}
