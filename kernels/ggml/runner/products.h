/* Runs calls on the weights, on the backend that ggml's scheduler would give them to. */
#ifndef RUNNER_PRODUCTS_H
#define RUNNER_PRODUCTS_H

#include "weights.h"

#define MAX_PRODUCTS 1024
#define LEAST_GUARD_BYTES 4096
#define UNWRITTEN 0xFF /* four of these are a NaN, so a result that is never written cannot pass for an earlier one */

static struct {
    GgmlContext *context;
    GgmlGraph *graph;
    GgmlDevice *device;
    GgmlTensor *inputs[1 + MAX_PRODUCTS]; /* the activations, and for a bank each product's rankings */
    size_t input_count, input_bytes;
    GgmlTensor *result;  /* of the first product */
    GgmlTensor *guarded; /* the memory of that, followed by a guard that nothing may write to */
    size_t guard_bytes;
    bool is_routed;
} prepared;

static struct {
    GgmlBufferType *type;
    GgmlBuffer *buffer;
    size_t size;
} workspace;

static void drop_prepared(void) {
    ggml.ggml_free(prepared.context);
    memset(&prepared, 0, sizeof prepared);
}

/* Returns the device that gets a call, or NULL. An accelerator that can read the CPU's weights comes before it. */
static GgmlDevice *device_for(const Call *call) {
    GgmlTensor *matrix = weights.copies[0];
    GgmlDevice *owner = weights.home.device;
    if (weights.is_copied_for_a_call && !ask_about(ggml.ggml_backend_dev_offload_op, owner, call, matrix)) return NULL;
    for (size_t i = 0; is_cpu(owner) && i < ggml.ggml_backend_dev_count(); i++) {
        GgmlDevice *other = ggml.ggml_backend_dev_get(i);
        const bool can_read = is_accelerator(other) && ggml.ggml_backend_dev_supports_buft(other, weights.home.type);
        if (can_read && supports(other, call, matrix)) return other;
    }
    return supports(owner, call, matrix) ? owner : NULL;
}

static Outcome name_device_for(const Call *call) {
    GgmlDevice *device = device_for(call);
    return reply(DONE, 0, append(0, device ? ggml.ggml_backend_dev_name(device) : NULL, 0));
}

/* ---- Memory. ggml's own allocator cannot put a guard right behind a result. ---- */

static bool reserve_workspace(GgmlBufferType *type, size_t size) {
    if (workspace.buffer && workspace.type == type && workspace.size >= size) {
        ggml.ggml_backend_buffer_reset(workspace.buffer);
        return true;
    }
    ggml.ggml_backend_buffer_free(workspace.buffer);
    workspace.buffer = ggml.ggml_backend_buft_alloc_buffer(type, size);
    workspace.type = type;
    workspace.size = size;
    if (workspace.buffer) ggml.ggml_backend_buffer_set_usage(workspace.buffer, GGML_FOR_COMPUTING);
    return workspace.buffer != NULL;
}

/* Returns how far the next tensor lies behind this one. The result starts where `guarded` does, which follows it. */
static size_t room_for(GgmlBufferType *type, const GgmlTensor *tensor) {
    if (tensor->view_src || tensor == prepared.result) return 0;
    const size_t alignment = ggml.ggml_backend_buft_get_alignment(type);
    return (ggml.ggml_backend_buft_get_alloc_size(type, tensor) + alignment - 1) / alignment * alignment;
}

static bool allocate_prepared(GgmlBufferType *type) {
    GgmlTensor *first = ggml.ggml_get_first_tensor(prepared.context);
    size_t size = 0;
    for (GgmlTensor *each = first; each; each = ggml.ggml_get_next_tensor(prepared.context, each)) {
        size += room_for(type, each);
    }
    if (!reserve_workspace(type, size)) return false;
    char *next = ggml.ggml_backend_buffer_get_base(workspace.buffer);
    for (GgmlTensor *each = first; each; each = ggml.ggml_get_next_tensor(prepared.context, each)) {
        const int status = each->view_src ? ggml.ggml_backend_view_init(each)
                                          : ggml.ggml_backend_tensor_alloc(workspace.buffer, each, next);
        if (status != GGML_SUCCESS) return false;
        next += room_for(type, each);
    }
    return true;
}

/* ---- Requests ---- */

static void add_input(GgmlTensor *seen) {
    GgmlTensor *whole = seen->view_src ? seen->view_src : seen;
    prepared.inputs[prepared.input_count++] = whole;
    prepared.input_bytes += ggml.ggml_nbytes(whole);
}

/* The guard is over a row of results long. It begins after any room that the backend asks for beyond the result. */
static void add_guard(GgmlBufferType *type, GgmlTensor *result) {
    prepared.result = result;
    prepared.guard_bytes = result->nb[1] + LEAST_GUARD_BYTES;
    const size_t floats = (ggml.ggml_backend_buft_get_alloc_size(type, result) + prepared.guard_bytes + 3) / 4;
    prepared.guarded = ggml.ggml_new_tensor_4d(prepared.context, GGML_F32, (int64_t)floats, 1, 1, 1);
}

/* Builds one graph with that many products of the same activations. */
static Outcome prepare(const Call *call, uint64_t products) {
    if (products < 1 || products > MAX_PRODUCTS) return refuse("the number of products is out of range");
    drop_prepared();
    prepared.device = device_for(call);
    if (!prepared.device) return refuse("the backend declines the product");
    if (!backend_of(prepared.device)) return refuse("ggml cannot open the device");
    GgmlBufferType *type = ggml.ggml_backend_dev_buffer_type(prepared.device);
    const size_t nodes = CALL_TENSORS * ((size_t)products + 1);
    prepared.context = new_context(nodes, ggml.ggml_graph_overhead_custom(nodes, false));
    prepared.graph = ggml.ggml_new_graph_custom(prepared.context, nodes, false);
    prepared.is_routed = call->operation == MUL_MAT_ID;

    GgmlTensor *operand = new_operand(prepared.context, call, weights.copies[0]->ne[0]);
    add_input(operand);
    for (size_t i = 0; i < products; i++) {
        GgmlTensor *result = new_result(prepared.context, call, weights.copies[i % weights.copy_count], operand);
        if (prepared.is_routed) add_input(result->src[2]);
        if (i == 0) add_guard(type, result);
        ggml.ggml_build_forward_expand(prepared.graph, result);
    }
    return allocate_prepared(type) ? GO_ON : refuse("the device is out of memory");
}

/* The OpenCL backend groups a bank's tokens by expert only when it has sorted a tensor with "_moe" in its name since
 * the last time, as it always has in a model. So it gets a small one to sort, apart from the product. */
static bool announce_routing(GgmlDevice *device) {
    enum { DESCENDING = 1, NODES = 2 };
    static GgmlGraph *graph;
    if (strcmp(ggml.ggml_backend_reg_name(ggml.ggml_backend_dev_backend_reg(device)), "OpenCL") != 0) return true;
    if (!graph) {
        GgmlContext *context = new_context(NODES, ggml.ggml_graph_overhead_custom(NODES, false));
        GgmlTensor *votes = ggml.ggml_set_name(ggml.ggml_new_tensor_4d(context, GGML_F32, 2, 2, 1, 1), "ffn_moe_probs");
        GgmlTensor *sorted = ggml.ggml_argsort(context, votes, DESCENDING);
        if (!ggml.ggml_backend_dev_supports_op(device, sorted)) return false; /* asking builds the kernel */
        if (!ggml.ggml_backend_alloc_ctx_tensors_from_buft(context, workspace.type)) return false;
        ggml.ggml_backend_tensor_set(votes, (const float[]){0, 1, 0, 1}, 0, ggml.ggml_nbytes(votes));
        graph = ggml.ggml_new_graph_custom(context, NODES, false);
        ggml.ggml_build_forward_expand(graph, sorted);
    }
    return ggml.ggml_backend_graph_compute(backend_of(device), graph) == GGML_SUCCESS;
}

static void set_inputs(const unsigned char *next) {
    for (size_t i = 0; i < prepared.input_count; i++) {
        const size_t size = ggml.ggml_nbytes(prepared.inputs[i]);
        ggml.ggml_backend_tensor_set(prepared.inputs[i], next, 0, size);
        next += size;
    }
}

static void mark_unwritten(unsigned char *scratch, size_t size) {
    const bool is_reachable = ggml.ggml_backend_buft_is_host(workspace.type);
    memset(is_reachable ? prepared.guarded->data : scratch, UNWRITTEN, size);
    if (!is_reachable) ggml.ggml_backend_tensor_set(prepared.guarded, scratch, 0, size);
}

/* Returns how many bytes into the guard the last change lies. */
static size_t overrun_of(const unsigned char *guard, size_t size) {
    if (guard[0] == UNWRITTEN && memcmp(guard, guard + 1, size - 1) == 0) return 0;
    while (guard[size - 1] == UNWRITTEN) size--;
    return size;
}

/* Runs the graph once for each of that many staged sets of inputs, and stages the first product's results behind
 * them. It answers with the nanoseconds that the runs took, and with the furthest write past a result as a u64. */
static Outcome compute(uint64_t runs) {
    if (!prepared.graph) return refuse("no product is prepared");
    if (!is_count(runs) || staged.size != runs * prepared.input_bytes) return refuse("the inputs have the wrong size");
    const size_t result_bytes = ggml.ggml_nbytes(prepared.result), guarded_bytes = ggml.ggml_nbytes(prepared.guarded);
    if (!reserve_staged(staged.size + (runs - 1) * result_bytes + guarded_bytes))
        return refuse("the runner is out of memory");
    GgmlBackend *backend = backend_of(prepared.device);
    uint64_t elapsed = 0;
    size_t furthest = 0;
    for (size_t run = 0; run < runs; run++) {
        unsigned char *results = staged.bytes + staged.size + run * result_bytes;
        set_inputs(staged.bytes + run * prepared.input_bytes);
        mark_unwritten(results, guarded_bytes);
        if (prepared.is_routed && !announce_routing(prepared.device)) return refuse("the backend cannot sort");
        ggml.ggml_backend_synchronize(backend);
        const uint64_t start = nanoseconds();
        const int status = ggml.ggml_backend_graph_compute(backend, prepared.graph);
        elapsed += nanoseconds() - start;
        if (status != GGML_SUCCESS) return refuse(ggml.ggml_status_to_string(status));
        ggml.ggml_backend_tensor_get(prepared.guarded, results, 0, guarded_bytes);
        const size_t overrun = overrun_of(results + guarded_bytes - prepared.guard_bytes, prepared.guard_bytes);
        if (overrun > furthest) furthest = overrun;
    }
    put64(payload, furthest);
    return reply(DONE, elapsed, 8);
}

#endif
