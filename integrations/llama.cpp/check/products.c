/* Holds a sample of a product's results against exact arithmetic. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "dot.h"
#include "judgement.h"
#include "messages.h"

/* The weights that a product's sample may multiply, in rows that meet every token and in rows that meet one. */
enum { LONG_BUDGET = 1 << 22, WIDE_BUDGET = 1 << 17, THOROUGH_WIDE_BUDGET = 1 << 22 };
enum { LEAST_LONG_ROWS = 2, MOST_LONG_ROWS = 16 };

/* One row of the result: a matrix times one row of activations. */
typedef struct {
    int64_t matrix; /* -1 for a pick that is skipped, whose result is zero */
    int64_t activations;
    int64_t index;
} Column;

typedef struct {
    CheckedNode *checked;
    const Ggml *ggml;
    const GgmlTensor *weights;
    int64_t length;
    double rounding;
    const float *results;
    Operand *activations;

    uint8_t *blocks; /* these three hold the row of weights in hand */
    float *row;
    Run *row_runs;

    int64_t tried;
    int64_t wrong;
    double error_energy; /* of the wrong results */
    double true_energy;  /* of all that were tried */
    Judgement judgement;
    int64_t worst_matrix;
    int64_t worst_row;
} Sample;

/* ---- Columns ---- */

static Column column_of_matrices(const GgmlTensor *node, int64_t index) {
    const GgmlTensor *weights = node->src[0];
    const int64_t i2 = index / node->ne[1] % node->ne[2];
    const int64_t i3 = index / node->ne[1] / node->ne[2];
    const int64_t matrix = i2 / (node->ne[2] / weights->ne[2]) + i3 / (node->ne[3] / weights->ne[3]) * weights->ne[2];
    return (Column){matrix, index, index};
}

static Column column_of_experts(const CheckedNode *checked, int64_t index) {
    const GgmlTensor *node = checked->node;
    const int64_t rows_per_token = node->src[1]->ne[1];
    const int32_t expert = ((const int32_t *)checked->inputs[2].bytes)[index];
    return (Column){expert, index / node->ne[1] * rows_per_token + index % node->ne[1] % rows_per_token, index};
}

static int by_matrix(const void *one, const void *other) {
    const Column *a = one;
    const Column *b = other;
    if (a->matrix != b->matrix) return a->matrix < b->matrix ? -1 : 1;
    return a->index < b->index ? -1 : a->index > b->index;
}

/* Sorted by their matrices. NULL if a pick names no expert. */
static Column *list_columns(const CheckedNode *checked, int64_t count) {
    const GgmlTensor *node = checked->node;
    const bool has_picks = operation_of(checked->graph->ggml, node) == OP_EXPERT_PRODUCT;
    Column *columns = allocate((size_t)count, sizeof *columns);
    for (int64_t i = 0; i < count; i++) {
        columns[i] = has_picks ? column_of_experts(checked, i) : column_of_matrices(node, i);
        if (columns[i].matrix >= -1 && columns[i].matrix < node->src[0]->ne[2] * node->src[0]->ne[3]) continue;
        free(columns);
        return NULL;
    }
    qsort(columns, (size_t)count, sizeof *columns, by_matrix);
    return columns;
}

/* ---- One result ---- */

static size_t offset_of_row(const GgmlTensor *weights, int64_t matrix, int64_t row) {
    const Region all = region_of(weights);
    return row_offset(&all, matrix * weights->ne[1] + row);
}

static size_t bytes_of_a_row(const Sample *sample) {
    const GgmlTypeTraits *traits = sample->ggml->ggml_get_type_traits(sample->weights->type);
    return (size_t)(sample->length / traits->block_values) * traits->block_bytes;
}

static Operand take_row(Sample *sample, int64_t matrix, int64_t row) {
    CheckedNode *checked = sample->checked;
    const size_t size = bytes_of_a_row(sample);
    if (matrix < 0) {
        memset(sample->row, 0, (size_t)sample->length * sizeof *sample->row);
    } else if (checked->has_file_weights) {
        file_weight_read(&checked->weights, offset_of_row(sample->weights, matrix, row), size, sample->blocks);
        decode(sample->ggml, sample->weights->type, sample->blocks, sample->row, sample->length);
    } else {
        const uint8_t *blocks = checked->inputs[0].bytes + (size_t)(matrix * sample->weights->ne[1] + row) * size;
        decode(sample->ggml, sample->weights->type, blocks, sample->row, sample->length);
    }
    return weights_operand(sample->row, sample->length, sample->row_runs);
}

static bool is_finite_operand(const Operand *operand) {
    for (int64_t i = 0; i < operand->length; i++) {
        if (!isfinite(operand->values[i])) return false;
    }
    return true;
}

static void note_spoilt(Sample *sample, const Operand *weights, int64_t row) {
    Judgement *judgement = &sample->judgement;
    if (sample->checked->has_file_weights && !is_finite_operand(weights)) {
        *judgement = (Judgement){.outcome = WRONG, .cause = IN_FILE, .excess = INFINITY, .error = INFINITY};
        snprintf(judgement->detail, DETAIL_BYTES, "row %" PRId64 " of the weights holds NaN or an infinity", row);
    } else if (judgement->outcome == RIGHT) {
        judgement->outcome = SPOILT_INPUTS;
    }
}

static void try_result(Sample *sample, const Operand *weights, int64_t row, const Column *column) {
    const GgmlTensor *node = sample->checked->node;
    const Operand *activations = &sample->activations[column->activations];
    const Dot dot = dot_of(weights, activations, sample->rounding);
    if (!isfinite(dot.exact)) {
        note_spoilt(sample, weights, row);
        return;
    }
    const float result = sample->results[column->index * node->ne[0] + row];
    const double error = isfinite(result) ? fabs(result - dot.exact) : INFINITY;
    const double excess = isfinite(result) ? error / (DEVIATIONS * dot.deviation + dot.bias) : INFINITY;
    sample->tried++;
    sample->true_energy += dot.exact * dot.exact;
    if (excess > 1) {
        sample->wrong++;
        sample->error_energy += error * error;
    }

    Judgement *judgement = &sample->judgement;
    if (excess <= judgement->excess) return;
    judgement->excess = excess;
    if (excess <= 1) return;
    judgement->outcome = WRONG;
    judgement->cause = dot_overflows(weights, activations, result) ? IN_OVERFLOW : IN_PRODUCT;
    const bool has_picks = operation_of(sample->ggml, node) == OP_EXPERT_PRODUCT;
    const int64_t token = has_picks ? column->index / node->ne[1] : column->index % node->ne[1];
    snprintf(judgement->detail, DETAIL_BYTES, "row %" PRId64 " of token %" PRId64 " is %.6g and should be %.6g", row,
             token, result, dot.exact);
    sample->worst_matrix = column->matrix;
    sample->worst_row = row;
}

/* ---- The sample ---- */

static int64_t clamp(int64_t value, int64_t least, int64_t most) {
    if (value < least) return least;
    return value > most ? most : value;
}

typedef struct {
    int64_t long_rows;
    int64_t wide_stride;
    int64_t suspect_column;
    int64_t suspect_row;
} Choice;

/* Kernels go wrong at their edges, so the first and the last row meet every token. Rows go up, for planes' sake. */
static void try_matrix(Sample *sample, const Column *columns, int64_t count, const Choice *choice) {
    uint64_t *random = &sample->checked->graph->random;
    const int64_t rows = sample->weights->ne[1];
    const int64_t inner_rows = choice->long_rows - LEAST_LONG_ROWS;
    const int64_t long_stride = inner_rows ? clamp(rows / inner_rows, 1, rows) : rows;
    int64_t next_long = inner_rows ? (int64_t)(next_random(random) % (uint64_t)long_stride) : rows;
    int64_t next_wide = (int64_t)(next_random(random) % (uint64_t)choice->wide_stride);
    bool has_suspect = false;
    for (int64_t i = 0; i < count; i++) has_suspect = has_suspect || columns[i].index == choice->suspect_column;

    for (int64_t row = 0; row < rows; row++) {
        const bool is_long =
            row == next_long || row == 0 || row == rows - 1 || (has_suspect && row == choice->suspect_row);
        const bool is_wide = row == next_wide;
        /* Strides vary, or a fault in every eighth row could fall between them. */
        if (row == next_long) next_long += 1 + (int64_t)(next_random(random) % (uint64_t)(2 * long_stride - 1));
        if (is_wide) next_wide += 1 + (int64_t)(next_random(random) % (uint64_t)(2 * choice->wide_stride - 1));
        if (!is_long && !is_wide) continue;
        const Operand weights = take_row(sample, columns->matrix, row);
        for (int64_t i = 0; is_long && i < count; i++) try_result(sample, &weights, row, &columns[i]);
        if (!is_long) try_result(sample, &weights, row, &columns[next_random(random) % (uint64_t)count]);
    }
}

static void try_matrices(Sample *sample, const Column *columns, int64_t count) {
    const CheckedNode *checked = sample->checked;
    const int64_t rows = sample->weights->ne[1];
    int64_t matrices = 1;
    for (int64_t i = 1; i < count; i++) matrices += columns[i].matrix != columns[i - 1].matrix;
    const int64_t wide_budget = checked->graph->is_thorough ? THOROUGH_WIDE_BUDGET : WIDE_BUDGET;
    const Choice choice = {
        .long_rows = clamp(LONG_BUDGET / (count * sample->length), LEAST_LONG_ROWS, MOST_LONG_ROWS),
        .wide_stride = (matrices * rows * sample->length + wide_budget - 1) / wide_budget,
        .suspect_column = checked->survey.suspect / rows,
        .suspect_row = checked->survey.suspect % rows,
    };
    for (int64_t first = 0, end = 0; first < count; first = end) {
        while (end < count && columns[end].matrix == columns[first].matrix) end++;
        try_matrix(sample, columns + first, end - first, &choice);
    }
}

static void describe_wrong(Sample *sample) {
    CheckedNode *checked = sample->checked;
    Judgement *judgement = &sample->judgement;
    judgement->error =
        sqrt(sample->error_energy / (double)sample->wrong / (sample->true_energy / (double)sample->tried));
    const size_t length = strlen(judgement->detail);
    snprintf(judgement->detail + length, DETAIL_BYTES - length,
             "; %" PRId64 " of %" PRId64 " sampled results are wrong", sample->wrong, sample->tried);
    if (!checked->has_file_weights || sample->worst_matrix < 0) return;
    const size_t offset = offset_of_row(sample->weights, sample->worst_matrix, sample->worst_row);
    if (differs_from_file(sample->ggml, sample->weights, &checked->weights, offset, bytes_of_a_row(sample)))
        judgement->cause = IN_CONVERSION;
}

/* A kernel takes bf16 where an operand is that, or where the graph allows it for the sake of its range. */
static double rounding_of(const GgmlTensor *node) {
    enum { SUMS_MAY_BE_BF16 = 15 };
    const bool has_bf16 = node->src[0]->type == GGML_BF16 || node->src[1]->type == GGML_BF16;
    return has_bf16 || node->op_params[0] == SUMS_MAY_BE_BF16 ? 0x1p-8 : F16_ROUNDING;
}

Judgement judge_product(CheckedNode *checked) {
    const Ggml *ggml = checked->graph->ggml;
    const GgmlTensor *weights = checked->node->src[0];
    const int64_t count = row_count(checked->node->ne);
    const int64_t length = weights->ne[0];
    if (!length || checked->node->src[3]) return (Judgement){.outcome = NO_REFERENCE};
    Column *columns = list_columns(checked, count);
    if (!columns) return (Judgement){.outcome = SPOILT_INPUTS};

    Sample sample = {.checked = checked, .ggml = ggml, .weights = weights, .length = length};
    sample.rounding = rounding_of(checked->node);
    sample.results = values_floats(ggml, &checked->result);
    sample.blocks = allocate_unset(bytes_of_a_row(&sample));
    sample.row = allocate((size_t)length, sizeof *sample.row);
    sample.row_runs = allocate((size_t)run_count(length), sizeof *sample.row_runs);

    const int64_t activation_rows = row_count(checked->inputs[1].ne);
    const float *activations = values_floats(ggml, &checked->inputs[1]);
    Run *runs = allocate((size_t)(activation_rows * run_count(length)), sizeof *runs);
    sample.activations = allocate((size_t)activation_rows, sizeof *sample.activations);
    for (int64_t i = 0; i < activation_rows; i++)
        sample.activations[i] = activations_operand(activations + i * length, length, runs + i * run_count(length),
                                                    ggml->ggml_is_quantized(weights->type));

    try_matrices(&sample, columns, count);
    if (sample.judgement.outcome == WRONG && sample.judgement.cause != IN_FILE) describe_wrong(&sample);
    free(sample.activations);
    free(runs);
    free(sample.row_runs);
    free(sample.row);
    free(sample.blocks);
    free(columns);
    return sample.judgement;
}
