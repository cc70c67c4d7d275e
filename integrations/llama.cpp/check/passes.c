#include "passes.h"

#include "copies.h"
#include "ending.h"
#include "messages.h"
#include "origins.h"
#include "traces.h"
#include "windows.h"

typedef struct {
    CheckedGraph *graph;
    GgmlScheduler *scheduler;
    bool hides_splits; /* the scheduler has splits that no change of backend shows */
    int next_index;
    Window *window;
    TensorMap met_copies;
    Copies copies;
    Journal journal; /* of the graph's inputs and the cache */
    Traces traces;
} Pass;

static GgmlBackend *backend_of(const Pass *pass, GgmlTensor *node) {
    return pass->graph->ggml->ggml_backend_sched_get_tensor_backend(pass->scheduler, node);
}

static bool is_view(const Pass *pass, const GgmlTensor *node) {
    return operation_of(pass->graph->ggml, node) == OP_NOTHING;
}

/* ---- Where windows end ---- */

static bool hides_splits(const Pass *pass) {
    const GgmlBackend *last = NULL;
    int stretches = 0;
    for (int i = 0; i < pass->graph->node_count; i++) {
        GgmlTensor *node = node_at(pass->graph, i);
        if (is_view(pass, node)) continue;
        stretches += backend_of(pass, node) != last;
        last = backend_of(pass, node);
    }
    return pass->graph->ggml->ggml_backend_sched_get_n_splits(pass->scheduler) > stretches;
}

/* A split's inputs are copied only when it starts, so a window must lie within one. */
static bool may_start_a_split(const Pass *pass, GgmlTensor *node, const GgmlBackend *backend) {
    if (backend_of(pass, node) != backend) return true;
    for (int i = 0; i < GGML_SOURCES && pass->hides_splits; i++) {
        const GgmlTensor *source = node->src[i];
        if (!source || !map_get(pass->graph->originals, source)) continue;
        if (is_weight(pass->graph, source) || !map_get(&pass->met_copies, source)) return true;
    }
    return false;
}

/* Such a node rounds its inputs coarsely, which would blur a small difference between the window's two runs. */
static bool multiplies_a_result(const CheckedGraph *graph, int first, int index) {
    const GgmlTensor *node = node_at(graph, index);
    const Operation operation = operation_of(graph->ggml, node);
    if (operation != OP_PRODUCT && operation != OP_EXPERT_PRODUCT && operation != OP_ATTENTION) return false;
    for (int i = 0; i < GGML_SOURCES; i++) {
        if (node->src[i] && writes_to(graph, first, index - 1, node->src[i])) return true;
    }
    return false;
}

static void meet_copies(Pass *pass, const GgmlTensor *node) {
    for (int i = 0; i < GGML_SOURCES; i++) {
        if (node->src[i] && map_get(pass->graph->originals, node->src[i]))
            map_set(&pass->met_copies, node->src[i], pass);
    }
}

static int end_of_window(Pass *pass, int first, const GgmlBackend *backend) {
    const CheckedGraph *graph = pass->graph;
    int last_computed = first;
    meet_copies(pass, node_at(graph, first));
    for (int index = first + 1; index < graph->node_count && index - first < MOST_WINDOW_NODES; index++) {
        GgmlTensor *node = node_at(graph, index);
        if (is_view(pass, node)) continue;
        if (may_start_a_split(pass, node, backend)) break;
        if (multiplies_a_result(graph, first, index)) return index - 1; /* some fusions end in a view */
        if (is_computed(graph, node)) last_computed = index;
    }
    return last_computed;
}

/* ---- The checked pass ---- */

static void open_window(Pass *pass, int first) {
    CheckedGraph *graph = pass->graph;
    GgmlBackend *backend = backend_of(pass, node_at(graph, first));
    graph->ggml->ggml_backend_synchronize(backend);
    const int last = end_of_window(pass, first, backend);
    for (int i = first; i <= last; i++) {
        if (is_computed(graph, node_at(graph, i)))
            copies_check_inputs(&pass->copies, graph, backend, node_at(graph, i));
    }
    pass->window = window_open(graph, backend, first, last);
}

/* Takes over what the window knows of its writes to the cache, and frees it. */
static void leave_window(Pass *pass) {
    const Ggml *ggml = pass->graph->ggml;
    Window *window = pass->window;
    for (size_t i = 0; i < window->journal.count; i++) {
        Excerpt *entry = &window->journal.entries[i];
        if (!is_lasting(ggml, entry->tensor)) continue;
        journal_add(&pass->journal, *entry);
        *entry = (Excerpt){0};
    }
    for (int i = 0; i <= window->last - window->first; i++) {
        Region *written = &window->written[i];
        if (!written->tensor || !is_lasting(ggml, written->tensor)) continue;
        traces_add(&pass->traces, *written, window->backend, window->first + i);
        *written = (Region){0};
    }
    window_free(window);
    pass->window = NULL;
}

/* The scheduler asks about each node in turn. Once one is wanted, it computes those up to it, and calls again. */
static bool on_node(GgmlTensor *node, bool asks, void *argument) {
    Pass *pass = argument;
    CheckedGraph *graph = pass->graph;
    if (!asks) {
        Window *window = pass->window;
        window_judge_fusion(window);
        for (size_t i = 0; i < window->result_count; i++)
            copies_note_original(&pass->copies, graph, window->results[i].region.tensor);
        leave_window(pass);
        return true;
    }
    const int index = pass->next_index++;
    if (index >= graph->node_count || node_at(graph, index) != node)
        stop(
            "this ggml's scheduler takes nodes in an order that repack does not know, so the run cannot be checked. "
            "Upgrade repack, or use repack verify --runtime");
    if (!pass->window && is_computed(graph, node)) open_window(pass, index);
    return pass->window && pass->window->last == index;
}

/* Later nodes use the memory of inputs again. */
static void keep_inputs(Pass *pass) {
    const CheckedGraph *graph = pass->graph;
    TensorMap kept = {0};
    for (int i = 0; i < graph->node_count; i++) {
        for (int source = 0; source < GGML_SOURCES; source++) {
            const GgmlTensor *tensor = node_at(graph, i)->src[source];
            GgmlTensor *root = tensor ? root_of(original_of(graph, tensor)) : NULL;
            if (!root || !root->data || !is_view(pass, root) || is_lasting(graph->ggml, root) || map_get(&kept, root))
                continue;
            map_set(&kept, root, root);
            const Region whole = region_of(root);
            journal_add(&pass->journal, excerpt_take(graph->ggml, &whole));
        }
    }
    map_clear(&kept);
}

static void run_checked(Pass *pass) {
    CheckedGraph *graph = pass->graph;
    const Ggml *ggml = graph->ggml;
    ggml->ggml_backend_sched_synchronize(pass->scheduler);
    keep_inputs(pass);
    copies_begin(&pass->copies, graph);
    ggml->ggml_backend_sched_set_eval_callback(pass->scheduler, on_node, pass);
    if (ggml->ggml_backend_sched_graph_compute_async(pass->scheduler, graph->graph) != GGML_SUCCESS)
        graph->has_failed = true;
    ggml->ggml_backend_sched_synchronize(pass->scheduler);
    if (pass->window) leave_window(pass);
    finish_origins(graph);

    for (int i = 0; i < graph->node_count; i++) {
        GgmlTensor *node = node_at(graph, i);
        const bool has_values = is_computed(graph, root_of(node)) && ggml->ggml_nbytes(node) > 0;
        if (is_output(graph, i) && has_values && !is_lasting(ggml, node))
            traces_add(&pass->traces, region_of(node), backend_of(pass, root_of(node)), i);
    }
    traces_keep(&pass->traces, ggml);
    journal_undo(ggml, &pass->journal);
}

static void free_pass(Pass *pass) {
    traces_free(&pass->traces);
    journal_free(&pass->journal);
    copies_free(&pass->copies);
    map_clear(&pass->met_copies);
}

int check_and_compute(CheckedGraph *graph, GgmlScheduler *scheduler, Callback own) {
    const Ggml *ggml = graph->ggml;
    Pass pass = {.graph = graph, .scheduler = scheduler};
    pass.hides_splits = hides_splits(&pass);
    const long earlier_faults = findings.fault_count;
    findings.checked_graphs++;
    run_checked(&pass);
    if (graph->has_failed) findings.checked_graphs--;
    publish_findings();

    ggml->ggml_backend_sched_set_eval_callback(scheduler, own.function, own.argument);
    const int status = ggml->ggml_backend_sched_graph_compute_async(scheduler, graph->graph);
    /* A faulty kernel need not give the same twice. A callback may change a node's values, or end the graph early. */
    const bool should_be_alike = !graph->has_failed && findings.fault_count == earlier_faults && !own.function;
    if (should_be_alike && status == GGML_SUCCESS) {
        ggml->ggml_backend_sched_synchronize(scheduler);
        traces_judge(&pass.traces, graph);
    }
    free_pass(&pass);
    return status;
}
