/* Rebuilds the public reports of docs/internals/public-reports.md in ggml's CPU backend. REPORT=NUMBER chooses one.
 * Preloaded into an RPC server it makes a second device with that fault, and into a program it spoils its CPU. */
#define _GNU_SOURCE
#include <math.h>

#include "stand_in.h"

typedef struct ggml_tensor Tensor;

/* A node, and the call in which the backend got it. */
typedef struct {
    Tensor *node;
    struct ggml_cgraph *graph;
    int index;
    struct ggml_cplan *plan;
} Step;

static void compute(const Step *step, Tensor *node) {
    if (compute_alone(node, step->plan) != GGML_STATUS_SUCCESS) abort();
}

static void compute_with_source(const Step *step, int index, Tensor source) {
    Tensor changed = *step->node;
    changed.src[index] = &source;
    compute(step, &changed);
}

/* Whether the call has that operation so many nodes away. */
static bool has_neighbour(const Step *step, int distance, enum ggml_op op) {
    const int index = step->index + distance;
    return index >= 0 && index < ggml_graph_n_nodes(step->graph) && ggml_graph_node(step->graph, index)->op == op;
}

static void *row_of(const Tensor *tensor, int64_t i1, int64_t i2) {
    return (char *)tensor->data + i1 * tensor->nb[1] + i2 * tensor->nb[2];
}

static void *copy_of(const Tensor *tensor) {
    void *copy = malloc(ggml_nbytes(tensor));
    if (!copy) abort();
    return memcpy(copy, tensor->data, ggml_nbytes(tensor));
}

static Tensor as_if_contiguous(Tensor tensor) {
    for (int axis = 1; axis < GGML_MAX_DIMS; axis++) tensor.nb[axis] = tensor.nb[axis - 1] * tensor.ne[axis - 1];
    return tensor;
}

static int64_t power_of_two_from(int64_t least) {
    int64_t power = 1;
    while (power < least) power *= 2;
    return power;
}

/* ---- Products ---- */

static void first_sequence_only(const Step *step) {
    Tensor result = *step->node;
    Tensor activations = *result.src[1];
    if (result.src[0]->type == GGML_TYPE_Q4_0) result.ne[2] = activations.ne[2] = 1;
    result.src[1] = &activations;
    compute(step, &result);
}

/* One tile is split between two blocks of threads, and never gets the second's sums. */
static void lost_partial_sums(const Step *step) {
    enum { TILE_ROWS = 128, TILE_TOKENS = 8, PART = 64 };
    const Tensor *node = step->node;
    const Tensor *bank = node->src[0];
    compute(step, step->node);
    if (bank->type != GGML_TYPE_MXFP4 || node->ne[2] < 2L * TILE_TOKENS) return;
    for (int64_t token = TILE_TOKENS; token < 2L * TILE_TOKENS; token++) {
        const int32_t expert = *(int32_t *)row_of(node->src[2], token, 0);
        const float *activations = row_of(node->src[1], 0, token);
        float *results = row_of(node, 0, token);
        for (int64_t row = TILE_ROWS; row < 2L * TILE_ROWS; row++) {
            float weights[PART];
            ggml_get_type_traits(bank->type)->to_float(row_of(bank, row, expert), weights, PART);
            for (int i = 0; i < PART; i++) results[row] -= weights[i] * activations[i];
        }
    }
}

static void whole_tiles_only(const Step *step) {
    const Tensor *node = step->node;
    const int64_t ragged = node->src[0]->type == GGML_TYPE_Q6_K ? node->ne[0] % 128 : 0;
    compute(step, step->node);
    for (int64_t token = 0; token < node->ne[1]; token++)
        memset((float *)row_of(node, token, 0) + node->ne[0] - ragged, 0, ragged * sizeof(float));
}

static void sums_in_f16(const Step *step) {
    float *results = step->node->data;
    compute(step, step->node);
    for (int64_t i = 0; step->node->ne[1] >= 64 && i < ggml_nelements(step->node); i++)
        results[i] = ggml_fp16_to_fp32(ggml_fp32_to_fp16(results[i]));
}

/* ---- Weights that are rearranged: all codes of q8_0, and then all scales ---- */

enum { CODES = 32, SCALE = 2, MOST_REARRANGED = 64 };

static struct {
    const void *place;
    void *blocks;
} rearranged[MOST_REARRANGED];

/* The weights as they were before, or NULL if they have not been rearranged. */
static void *blocks_of(const Tensor *weights) {
    for (int i = 0; i < MOST_REARRANGED; i++) {
        if (rearranged[i].place == weights->data) return rearranged[i].blocks;
    }
    return NULL;
}

static bool is_for_one_token(const Tensor *product) { return product->src[0]->type == GGML_TYPE_Q8_0 && product->ne[1] == 1; }

static void note_rearranged(const Tensor *weights) {
    static int count;
    if (blocks_of(weights)) return;
    if (count == MOST_REARRANGED) abort();
    rearranged[count].place = weights->data;
    rearranged[count++].blocks = copy_of(weights);
}

static void rearrange(const Tensor *weights, char *into) {
    const char *block = blocks_of(weights);
    const int64_t count = ggml_nelements(weights) / CODES;
    for (int64_t i = 0; i < count; i++, block += SCALE + CODES) {
        memcpy(into + i * CODES, block + SCALE, CODES);
        memcpy(into + count * CODES + i * SCALE, block, SCALE);
    }
}

static void only_one_token_knows_the_layout(const Step *step) {
    Tensor weights = *step->node->src[0];
    if (is_for_one_token(step->node)) {
        note_rearranged(&weights);
        rearrange(&weights, weights.data);
        weights.data = blocks_of(&weights);
    }
    compute_with_source(step, 0, weights);
}

/* The CPU's weights are mapped read-only, so only the lookup is shown the new layout. */
static void head_rearranges_the_table(const Step *step) {
    if (is_for_one_token(step->node)) note_rearranged(step->node->src[0]);
    compute(step, step->node);
}

static void lookup_in_the_old_layout(const Step *step) {
    Tensor table = *step->node->src[0];
    char *bytes = copy_of(&table);
    if (blocks_of(&table)) rearrange(&table, bytes);
    table.data = bytes;
    compute_with_source(step, 0, table);
    free(bytes);
    float *results = step->node->data; /* the tests' build of ggml aborts on NaN */
    for (int64_t i = 0; i < ggml_nelements(step->node); i++) results[i] = isfinite(results[i]) ? results[i] : 0;
}

void ggml_backend_tensor_set(Tensor *tensor, const void *data, size_t offset, size_t size) {
    upload(tensor, data, offset, size);
    if (!is("REPORT", "25698") || tensor->type != GGML_TYPE_MXFP4) return;
    /* A block is a scale and four words of codes. Of each word only the first byte arrives. */
    for (size_t block = offset; block < offset + size; block += ggml_type_size(tensor->type)) {
        for (size_t word = 0; word < 4; word++) memset((char *)tensor->data + block + 1 + 4 * word + 1, 0, 3);
    }
}

/* ---- Attention. Its result is by head and then by token, and its sources are the other way round. ---- */

static void first_query_is_zero(const Step *step) {
    Tensor queries = *step->node->src[0];
    queries.data = copy_of(&queries);
    const bool takes_this_kernel = queries.ne[1] >= 3 && queries.ne[1] <= 8;
    for (int64_t head = 0; takes_this_kernel && head < queries.ne[2]; head++)
        memset(row_of(&queries, 0, head), 0, queries.ne[0] * sizeof(float));
    compute_with_source(step, 0, queries);
    free(queries.data);
}

/* The heads that pad the first group to a power of two are the second group's. */
static void padded_group_of_heads(const Step *step) {
    const Tensor *node = step->node;
    Tensor keys = *node->src[1];
    Tensor values = *node->src[2];
    const int64_t group = node->ne[1] / keys.ne[2];
    Tensor with_first_keys = *node;
    keys.ne[2] = values.ne[2] = 1;
    with_first_keys.src[1] = &keys;
    with_first_keys.src[2] = &values;
    with_first_keys.data = copy_of(node);
    compute(step, &with_first_keys);
    compute(step, step->node);
    for (int64_t token = 0; token < node->ne[2]; token++)
        memcpy(row_of(node, 0, token), row_of(&with_first_keys, 0, token), power_of_two_from(group) * node->nb[1]);
    free(with_first_keys.data);
}

/* The sum of a query's shares before they are divided, when the highest is 1. The keys are f16. */
static float total_share(const Tensor *node, int64_t head, int64_t token) {
    const Tensor *keys = node->src[1];
    const float *query = row_of(node->src[0], token, head);
    const ggml_fp16_t *mask = row_of(node->src[3], token, 0);
    float scale = 0;
    memcpy(&scale, node->op_params, sizeof scale);
    double total = 0;
    double highest = 0;
    for (int64_t position = 0; position < keys->ne[1]; position++) {
        const ggml_fp16_t *key = row_of(keys, position, head / (node->ne[1] / keys->ne[2]));
        double score = 0;
        for (int64_t i = 0; i < keys->ne[0]; i++) score += query[i] * ggml_fp16_to_fp32(key[i]);
        const double share = exp(score * scale + ggml_fp16_to_fp32(mask[position]));
        total += share;
        highest = fmax(highest, share);
    }
    return (float)(total / highest);
}

static void values_are_summed_in_f16(const Step *step) {
    const Tensor *node = step->node;
    compute(step, step->node);
    for (int64_t row = 0; row < ggml_nrows(node); row++) {
        const float total = total_share(node, row % node->ne[1], row / node->ne[1]);
        float *results = row_of(node, row, 0);
        for (int64_t i = 0; i < node->ne[0]; i++) results[i] = ggml_fp16_to_fp32(ggml_fp32_to_fp16(results[i] * total)) / total;
    }
}

/* ---- RoPE and norms ---- */

static void reads_without_strides(const Step *step) { compute_with_source(step, 0, as_if_contiguous(*step->node->src[0])); }

static void writes_without_strides(const Step *step) {
    Tensor result = as_if_contiguous(*step->node);
    compute(step, &result);
}

/* A thread has four values, and the last group of 32 threads reads one group's sum for each thread that it has. */
static void last_partial_sums_are_dropped(const Step *step) {
    const Tensor *node = step->node;
    const int64_t length = node->ne[0];
    const int64_t last_threads = (length / 4 - 1) % 32 + 1;
    float epsilon = 0;
    memcpy(&epsilon, node->op_params, sizeof epsilon);
    for (int64_t row = 0; row < ggml_nrows(node); row++) {
        const float *values = row_of(node->src[0], row, 0);
        float sum = 0;
        for (int64_t i = 0; i < length && i < last_threads * 32 * 4; i++) sum += values[i] * values[i];
        for (int64_t i = 0; i < length; i++) ((float *)row_of(node, row, 0))[i] = values[i] / sqrtf(sum / (float)length + epsilon);
    }
}

static void squares_in_place_of_differences(const Step *step) {
    const Tensor *node = step->node;
    const float length = (float)node->ne[0];
    for (int64_t row = 0; row < ggml_nrows(node); row++) {
        const float *values = row_of(node->src[0], row, 0);
        float *results = row_of(node, row, 0);
        float mean = 0;
        float variance = 0;
        for (int64_t i = 0; i < node->ne[0]; i++) mean += values[i] / length;
        for (int64_t i = 0; i < node->ne[0]; i++) results[i] = powf(values[i] - mean, 2);
        for (int64_t i = 0; i < node->ne[0]; i++) variance += results[i] / length;
        for (int64_t i = 0; i < node->ne[0]; i++) results[i] /= sqrtf(variance);
    }
}

/* ---- Fusion ---- */

static void epsilon_of_the_next_node(const Step *step) {
    Tensor norm = *step->node;
    if (has_neighbour(step, 1, GGML_OP_MUL)) norm.op_params[0] = ggml_graph_node(step->graph, step->index + 1)->op_params[0];
    compute(step, &norm);
}

static void fused_gate_knows_one_token(const Step *step) {
    const Tensor *node = step->node;
    const bool is_fused = has_neighbour(step, -1, GGML_OP_MUL_MAT_ID) && has_neighbour(step, -2, GGML_OP_MUL_MAT_ID);
    compute(step, step->node);
    for (int64_t token = 1; is_fused && node->ne[2] <= 8 && token < node->ne[2]; token++)
        memcpy(row_of(node, 0, token), node->data, node->nb[2]);
}

/* ---- Captured graphs ---- */

static bool repeats_last_call;

static void note_call(struct ggml_cgraph *graph) {
    static uintptr_t last;
    uintptr_t digest = 0;
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++) digest = digest * 31 + (uintptr_t)ggml_graph_node(graph, i)->data;
    repeats_last_call = digest == last;
    last = digest;
}

/* A call like the last is replayed, and the keys then go where they went when it was captured. */
static void keys_go_where_they_went(const Step *step) {
    static int64_t captured;
    Tensor places = *step->node->src[1];
    if (ggml_is_quantized(step->node->type) && strstr(step->node->name, "cache_k") && ggml_nelements(&places) == 1) {
        if (!repeats_last_call) captured = *(int64_t *)places.data;
        places.data = &captured;
    }
    compute_with_source(step, 1, places);
}

/* ---- The backend ---- */

static const struct {
    const char *report;
    enum ggml_op op;
    void (*kernel)(const Step *);
} KERNELS[] = {
    {"17030", GGML_OP_MUL_MAT, first_sequence_only},
    {"17089", GGML_OP_MUL_MAT_ID, lost_partial_sums},
    {"25464", GGML_OP_MUL_MAT, whole_tiles_only},
    {"13101", GGML_OP_MUL_MAT, sums_in_f16},
    {"21638", GGML_OP_MUL_MAT, only_one_token_knows_the_layout},
    {"3964", GGML_OP_MUL_MAT, head_rearranges_the_table},
    {"3964", GGML_OP_GET_ROWS, lookup_in_the_old_layout},
    {"7904", GGML_OP_FLASH_ATTN_EXT, first_query_is_zero},
    {"19115", GGML_OP_FLASH_ATTN_EXT, padded_group_of_heads},
    {"17746", GGML_OP_FLASH_ATTN_EXT, values_are_summed_in_f16},
    {"2830", GGML_OP_ROPE, reads_without_strides},
    {"19299", GGML_OP_ROPE, writes_without_strides},
    {"26708", GGML_OP_RMS_NORM, last_partial_sums_are_dropped},
    {"16558", GGML_OP_NORM, squares_in_place_of_differences},
    {"14545", GGML_OP_RMS_NORM, epsilon_of_the_next_node},
    {"28113", GGML_OP_GLU, fused_gate_knows_one_token},
    {"7565", GGML_OP_SET_ROWS, keys_go_where_they_went},
};

static void take(const Step *step) {
    for (size_t i = 0; i < sizeof KERNELS / sizeof *KERNELS; i++) {
        if (step->node->op != KERNELS[i].op || !is("REPORT", KERNELS[i].report) || ggml_is_empty(step->node)) continue;
        KERNELS[i].kernel(step);
        return;
    }
    compute(step, step->node);
}

enum ggml_status ggml_graph_compute(struct ggml_cgraph *cgraph, struct ggml_cplan *cplan) {
    note_call(cgraph);
    for (int i = 0; i < ggml_graph_n_nodes(cgraph); i++) take(&(Step){ggml_graph_node(cgraph, i), cgraph, i, cplan});
    return GGML_STATUS_SUCCESS;
}

/* ---- A device that starts late, and reads its inputs where the program writes them ---- */

static ggml_backend_t waiting_backend;
static struct ggml_cgraph *waiting_graph;

static enum ggml_status compute_now(ggml_backend_t backend, struct ggml_cgraph *graph) {
    enum ggml_status (*next)(ggml_backend_t, struct ggml_cgraph *) = dlsym(RTLD_NEXT, "ggml_backend_graph_compute_async");
    return next(backend, graph);
}

static void catch_up(void) {
    struct ggml_cgraph *graph = waiting_graph;
    waiting_graph = NULL;
    if (graph && compute_now(waiting_backend, graph) != GGML_STATUS_SUCCESS) abort();
}

enum ggml_status ggml_backend_graph_compute_async(ggml_backend_t backend, struct ggml_cgraph *cgraph) {
    if (!is("REPORT", "28058")) return compute_now(backend, cgraph);
    catch_up();
    waiting_backend = backend;
    waiting_graph = cgraph;
    return GGML_STATUS_SUCCESS;
}

void ggml_backend_synchronize(ggml_backend_t backend) {
    void (*next)(ggml_backend_t) = dlsym(RTLD_NEXT, "ggml_backend_synchronize");
    catch_up();
    next(backend);
}

void ggml_backend_tensor_get_async(ggml_backend_t backend, const Tensor *tensor, void *data, size_t offset, size_t size) {
    void (*next)(ggml_backend_t, const Tensor *, void *, size_t, size_t) = dlsym(RTLD_NEXT, "ggml_backend_tensor_get_async");
    catch_up();
    next(backend, tensor, data, offset, size);
}

/* A real device would have read the nodes before the program builds others in their memory. */
void ggml_backend_sched_reset(ggml_backend_sched_t sched) {
    void (*next)(ggml_backend_sched_t) = dlsym(RTLD_NEXT, "ggml_backend_sched_reset");
    catch_up();
    next(sched);
}

/* ---- Graphs that are wrong before a backend gets them ---- */

/* Attention reads the keys through another view than the one that they are written through. */
static void attend_before_keys_are_written(struct ggml_cgraph *graph) {
    Tensor **nodes = ggml_graph_nodes(graph);
    Tensor **writing = NULL;
    for (Tensor **node = nodes; node < nodes + ggml_graph_n_nodes(graph); node++) {
        if ((*node)->op == GGML_OP_SET_ROWS && strstr((*node)->name, "cache_k")) writing = node;
        if ((*node)->op != GGML_OP_FLASH_ATTN_EXT || !writing) continue;
        Tensor *moved = *writing;
        for (; writing < node; writing++) writing[0] = writing[1];
        *node = moved;
        writing = NULL;
    }
}

void ggml_backend_sched_split_graph(ggml_backend_sched_t sched, struct ggml_cgraph *graph) {
    void (*next)(ggml_backend_sched_t, struct ggml_cgraph *) = dlsym(RTLD_NEXT, "ggml_backend_sched_split_graph");
    if (is("REPORT", "27812")) attend_before_keys_are_written(graph);
    next(sched, graph);
}

/* llama.cpp rotates in place only to shift the cache. */
Tensor *ggml_rope_ext_inplace(struct ggml_context *ctx, Tensor *a, Tensor *b, Tensor *c, int n_dims, int mode, int n_ctx_orig,
                              float freq_base, float freq_scale, float ext_factor, float attn_factor, float beta_fast,
                              float beta_slow) {
    __typeof__(ggml_rope_ext_inplace) *next = dlsym(RTLD_NEXT, "ggml_rope_ext_inplace");
    const float base = is("REPORT", "12373") ? 1e6F : freq_base;
    return next(ctx, a, b, c, n_dims, mode, n_ctx_orig, base, freq_scale, ext_factor, attn_factor, beta_fast, beta_slow);
}
