#include "graph.h"

#include "messages.h"

static const struct {
    const char *name;
    Operation operation;
} OPERATIONS[] = {
    {"NONE", OP_NOTHING},
    {"VIEW", OP_NOTHING},
    {"RESHAPE", OP_NOTHING},
    {"PERMUTE", OP_NOTHING},
    {"TRANSPOSE", OP_NOTHING},
    {"MUL_MAT", OP_PRODUCT},
    {"GET_ROWS", OP_LOOKUP},
    {"SET_ROWS", OP_SET_ROWS},
    {"MUL_MAT_ID", OP_EXPERT_PRODUCT},
    {"CPY", OP_CPY},
    {"ARGSORT", OP_SORT},
    {"FLASH_ATTN_EXT", OP_ATTENTION},
    {"TOP_K", OP_TOP},
    {"ARGMAX", OP_TOP},
    {"ROPE", OP_ROPE},
    {"DIV", OP_SINGULAR},
    {"LOG", OP_SINGULAR},
    {"CUSTOM", OP_CUSTOM},
    {"MAP_CUSTOM1", OP_CUSTOM},
    {"MAP_CUSTOM2", OP_CUSTOM},
    {"MAP_CUSTOM3", OP_CUSTOM},
};

Operation operation_of(const Ggml *ggml, const GgmlTensor *node) {
    const char *name = ggml->ggml_op_name(node->op);
    for (size_t i = 0; i < sizeof OPERATIONS / sizeof *OPERATIONS; i++) {
        if (*name == *OPERATIONS[i].name && strcmp(name, OPERATIONS[i].name) == 0) return OPERATIONS[i].operation;
    }
    return OP_OTHER;
}

CheckedGraph graph_begin(const Ggml *ggml, GgmlGraph *graph, GgmlBackend *cpu, const TensorMap *originals) {
    static uint64_t graphs_so_far; /* so that each graph has other samples, and each run the same */
    CheckedGraph checked = {.ggml = ggml, .graph = graph, .cpu = cpu, .originals = originals};
    checked.random = graphs_so_far++;
    checked.node_count = ggml->ggml_graph_n_nodes(graph);
    for (int i = 0; i < checked.node_count && !checked.marks_computed; i++)
        checked.marks_computed = (node_at(&checked, i)->flags & GGML_IS_COMPUTED) != 0;
    return checked;
}

GgmlTensor *node_at(const CheckedGraph *graph, int index) { return graph->ggml->ggml_graph_node(graph->graph, index); }

bool is_computed(const CheckedGraph *graph, const GgmlTensor *node) {
    if (graph->marks_computed && !(node->flags & GGML_IS_COMPUTED)) return false;
    return operation_of(graph->ggml, node) != OP_NOTHING && graph->ggml->ggml_nbytes(node) > 0;
}

bool is_output(const CheckedGraph *graph, int index) {
    return index == graph->node_count - 1 || (node_at(graph, index)->flags & GGML_IS_OUTPUT);
}

/* How struct ggml_cgraph begins. */
typedef struct {
    int size;
    int node_count;
    int leaf_count;
    GgmlTensor **nodes;
} GraphHead;

/* A backend fuses by how often the whole graph uses each node. ggml has no public way to make a part that keeps those
 * counts, so a copy of the graph is cut down. */
static void make_part(CheckedGraph *graph) {
    const Ggml *ggml = graph->ggml;
    const int size = ggml->ggml_graph_size(graph->graph);
    const size_t bytes = ggml->ggml_graph_overhead_custom((size_t)size, false);
    graph->context = ggml->ggml_init((GgmlContextOptions){.size = bytes, .no_alloc = true});
    graph->part = ggml->ggml_graph_dup(graph->context, graph->graph, false);
    const GraphHead *head = (const GraphHead *)graph->part;
    if (head->size != size || head->node_count != graph->node_count ||
        head->nodes != ggml->ggml_graph_nodes(graph->part))
        stop(
            "this ggml lays out its graphs in a way that repack does not know, so the run cannot be checked. Upgrade "
            "repack, or use repack verify --runtime");
}

void compute_nodes(CheckedGraph *graph, GgmlBackend *backend, int first, int last) {
    if (!graph->part) make_part(graph);
    GraphHead *head = (GraphHead *)graph->part;
    head->nodes = graph->ggml->ggml_graph_nodes(graph->graph) + first;
    head->node_count = last + 1 - first;
    head->leaf_count = 0;
    if (graph->ggml->ggml_backend_graph_compute(backend, graph->part) != GGML_SUCCESS) graph->has_failed = true;
}

void graph_end(CheckedGraph *graph) {
    if (graph->context) graph->ggml->ggml_free(graph->context);
}

GgmlTensor *root_of(const GgmlTensor *tensor) { return tensor->view_src ? tensor->view_src : (GgmlTensor *)tensor; }

GgmlTensor *original_of(const CheckedGraph *graph, const GgmlTensor *tensor) {
    GgmlTensor *original = map_get(graph->originals, tensor);
    return original ? original : (GgmlTensor *)tensor;
}

bool is_lasting(const Ggml *ggml, const GgmlTensor *tensor) {
    GgmlBuffer *buffer = root_of(tensor)->buffer;
    return buffer && ggml->ggml_backend_buffer_get_usage(buffer) != GGML_FOR_COMPUTING;
}

bool is_weight(const CheckedGraph *graph, const GgmlTensor *tensor) {
    GgmlBuffer *buffer = root_of(original_of(graph, tensor))->buffer;
    return buffer && graph->ggml->ggml_backend_buffer_get_usage(buffer) == GGML_FOR_WEIGHTS;
}

bool reads_source(const Ggml *ggml, const GgmlTensor *node, int source) {
    if (!node->src[source]) return false;
    if (source == 0) return true;
    const Operation operation = operation_of(ggml, node);
    return operation != OP_CPY && !(operation == OP_SET_ROWS && source == 2);
}

bool is_cpu(const Ggml *ggml, GgmlBackend *backend) {
    return ggml->ggml_backend_dev_type(ggml->ggml_backend_get_device(backend)) == GGML_CPU_DEVICE;
}

int64_t tokens_of(const Ggml *ggml, const GgmlTensor *node) {
    const Operation operation = operation_of(ggml, node);
    if (operation == OP_PRODUCT) return node->ne[1];
    return operation == OP_EXPERT_PRODUCT ? node->ne[2] : 0;
}

/* Steele, Lea and Flood's SplitMix64. */
uint64_t next_random(uint64_t *state) {
    uint64_t bits = *state += 0x9E3779B97F4A7C15U;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9U;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBU;
    return bits ^ bits >> 31;
}
