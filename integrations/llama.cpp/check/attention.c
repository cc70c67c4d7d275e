/* Holds a sample of flash attention's results against exact arithmetic. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "dot.h"
#include "expectation.h"
#include "judgement.h"
#include "messages.h"

enum { QUERIES, KEYS, VALUES, MASK, SINKS, KEY_ROWS, UNKNOWN }; /* its sources */
enum { BUDGET = 1 << 22, THOROUGH_BUDGET = 1 << 24 };           /* of multiplications */

typedef struct {
    CheckedNode *checked;
    const Ggml *ggml;
    const Values *inputs;
    const float *floats[UNKNOWN];
    float scale, most_bias, cap;
    int64_t positions;
    Run *key_runs;
    bool *is_measured; /* by the row of the keys */

    /* Of the query in hand, by position: */
    double *shares; /* first the scores */
    double *deviations;
    const float **values; /* NULL where it is masked */
    double *exact;
    Run *query_runs;
} Attention;

typedef struct {
    int64_t head, token, sequence;
} Query;

/* ALiBi's factor for the mask. */
static double slope_of(const Attention *attention, int64_t head) {
    if (attention->most_bias <= 0) return 1;
    int64_t power = 1;
    while (2 * power <= attention->inputs[QUERIES].ne[2]) power *= 2;
    const double steps = head < power ? (double)head + 1 : (double)(head - power) + 0.5;
    return exp2(-attention->most_bias * steps / (double)power);
}

/* Heads and sequences share the keys and the values in groups. */
static int64_t first_row_for(const Attention *attention, int source, Query query) {
    const int64_t *all = attention->inputs[QUERIES].ne;
    const int64_t *ne = attention->inputs[source].ne;
    return (query.sequence / (all[3] / ne[3]) * ne[2] + query.head / (all[2] / ne[2])) * ne[1];
}

static double mask_at(const Attention *attention, Query query, int64_t position) {
    if (!attention->floats[MASK]) return 0;
    const int64_t *ne = attention->inputs[MASK].ne;
    const int64_t row = (query.sequence % ne[3] * ne[2] + query.head % ne[2]) * ne[1] + query.token;
    return attention->floats[MASK][row * ne[0] + position];
}

/* The row of the keys and the values at that position, or -1. */
static int64_t row_at(const Attention *attention, Query query, int64_t position) {
    const int32_t *rows = (const int32_t *)attention->inputs[KEY_ROWS].bytes;
    const int64_t row = rows ? rows[query.sequence * attention->positions + position] : position;
    return row >= 0 && row < attention->inputs[KEYS].ne[1] ? row : -1;
}

static Operand key_at(Attention *attention, int64_t row) {
    const int64_t length = attention->inputs[KEYS].ne[0];
    const Operand key = {attention->floats[KEYS] + row * length, attention->key_runs + row * run_count(length), length};
    if (!attention->is_measured[row]) weights_operand(key.values, length, key.runs);
    attention->is_measured[row] = true;
    return key;
}

/* Returns the highest score. */
static double find_scores(Attention *attention, Query query) {
    const int64_t *ne = attention->inputs[QUERIES].ne;
    const int key_type = attention->inputs[KEYS].type;
    const float *numbers =
        attention->floats[QUERIES] + ((query.sequence * ne[2] + query.head) * ne[1] + query.token) * ne[0];
    const Operand asking =
        activations_operand(numbers, ne[0], attention->query_runs, attention->ggml->ggml_is_quantized(key_type));
    const int64_t first_key = first_row_for(attention, KEYS, query);
    const int64_t first_value = first_row_for(attention, VALUES, query);
    const double slope = slope_of(attention, query.head);
    double highest = attention->floats[SINKS] ? attention->floats[SINKS][query.head] : -INFINITY;
    for (int64_t i = 0; i < attention->positions; i++) {
        const double mask = mask_at(attention, query, i);
        const int64_t row = mask == -INFINITY ? -1 : row_at(attention, query, i);
        attention->values[i] = NULL;
        if (row < 0) continue;
        const Operand key = key_at(attention, first_key + row);
        const Dot dot = dot_of(&key, &asking, key_type == GGML_BF16 ? 0x1p-8 : F16_ROUNDING);
        const double score = dot.exact * attention->scale;
        attention->shares[i] =
            (attention->cap != 0 ? attention->cap * tanh(score / attention->cap) : score) + slope * mask;
        attention->deviations[i] = (dot.deviation + dot.bias / DEVIATIONS) * fabsf(attention->scale);
        attention->values[i] = attention->floats[VALUES] + (first_value + row) * attention->inputs[VALUES].ne[0];
        highest = fmax(highest, attention->shares[i]);
    }
    return highest;
}

/* Returns how many positions the query sees. */
static int64_t find_exact(Attention *attention, Query query) {
    const int64_t length = attention->inputs[VALUES].ne[0];
    const double highest = find_scores(attention, query);
    double total = attention->floats[SINKS] ? exp(attention->floats[SINKS][query.head] - highest) : 0;
    int64_t seen = 0;
    for (int64_t i = 0; i < attention->positions; i++) {
        if (!attention->values[i]) continue;
        attention->shares[i] = exp(attention->shares[i] - highest);
        total += attention->shares[i];
        seen++;
    }
    memset(attention->exact, 0, (size_t)length * sizeof *attention->exact);
    for (int64_t i = 0; i < attention->positions; i++) {
        if (!attention->values[i]) continue;
        attention->shares[i] /= total;
        for (int64_t j = 0; j < length; j++) attention->exact[j] += attention->shares[i] * attention->values[i][j];
    }
    return seen;
}

static double distance_from_exact(const Attention *attention, const float *row) {
    double sum = 0;
    for (int64_t j = 0; j < attention->inputs[VALUES].ne[0]; j++) {
        const double difference = (row ? row[j] : 0) - attention->exact[j];
        sum += difference * difference;
    }
    return sqrt(sum);
}

typedef struct {
    double allowed;
    double unscaled_sum; /* what a kernel's sums may reach before it divides them */
} Bound;

/* An error in a score moves the result towards that position's value. The shares and the sums may be f16 too. */
static Bound bound_of(const Attention *attention, int64_t seen) {
    const int64_t length = attention->inputs[VALUES].ne[0];
    double variance = 0;
    double size = 0;
    double largest_share = 0;
    double largest_value = 0;
    for (int64_t i = 0; i < attention->positions; i++) {
        const float *value = attention->values[i];
        if (!value) continue;
        double energy = 0;
        for (int64_t j = 0; j < length; j++) energy += (double)value[j] * value[j];
        const double moved = expm1(fmin(DEVIATIONS * attention->deviations[i], 50)) * attention->shares[i];
        variance += pow(fmin(moved, 1) * distance_from_exact(attention, value), 2);
        size += attention->shares[i] * sqrt(energy);
        largest_share = fmax(largest_share, attention->shares[i]);
        largest_value = fmax(largest_value, sqrt(energy));
    }
    const double rounded = (ROW_TOLERANCE + F16_ROUNDING * sqrt((double)seen)) * size;
    const double underflow = VALUE_FLOOR * ((double)seen * largest_value + sqrt((double)(length * seen)));
    return (Bound){sqrt(variance) + rounded + underflow, size / largest_share};
}

static bool has_large_inputs(const Attention *attention) {
    CheckedNode *checked = attention->checked;
    const double query = survey_of(attention->ggml, &checked->inputs[QUERIES]).largest;
    const double key = survey_of(attention->ggml, &checked->inputs[KEYS]).largest;
    const double value = survey_of(attention->ggml, &checked->inputs[VALUES]).largest;
    return fmax(fmax(query, key), fmax(query * key, value)) > F16_MAX;
}

typedef struct {
    int64_t tried, wrong;
    Judgement judgement;
} Tried;

static void try_row(Attention *attention, int64_t row, Tried *tried) {
    CheckedNode *checked = attention->checked;
    const int64_t *ne = checked->node->ne;
    const Query query = {row % ne[1], row / ne[1] % ne[2], row / ne[1] / ne[2]};
    const int64_t seen = find_exact(attention, query);
    const double size = distance_from_exact(attention, NULL);
    Judgement *judgement = &tried->judgement;
    if (!isfinite(size) && judgement->outcome == RIGHT) judgement->outcome = SPOILT_INPUTS;
    if (!isfinite(size) || !seen) return; /* backends differ on a query that sees nothing */

    const double error = distance_from_exact(attention, values_floats(attention->ggml, &checked->result) + row * ne[0]);
    const Bound bound = bound_of(attention, seen);
    const double excess = isfinite(error) ? error / bound.allowed : INFINITY;
    tried->tried++;
    tried->wrong += excess > 1;
    if (excess <= judgement->excess) return;
    judgement->excess = excess;
    if (excess <= 1) return;
    const bool overflows = !isfinite(error) && (bound.unscaled_sum > F16_MAX || has_large_inputs(attention));
    judgement->outcome = WRONG;
    judgement->cause = overflows ? IN_OVERFLOW : IN_OPERATION;
    judgement->error = isfinite(error) ? error / size : INFINITY;
    snprintf(judgement->detail, DETAIL_BYTES, "head %" PRId64 " of token %" PRId64 " is wrong", query.head,
             query.token);
}

static Judgement try_rows(Attention *attention) {
    CheckedNode *checked = attention->checked;
    const int64_t rows = row_count(checked->node->ne);
    const int64_t row_cost = attention->positions * (attention->inputs[KEYS].ne[0] + attention->inputs[VALUES].ne[0]);
    const int64_t budget = checked->graph->is_thorough ? THOROUGH_BUDGET : BUDGET;
    const int64_t stride = (rows * row_cost + budget - 1) / budget;
    const int64_t suspect = checked->survey.suspect / checked->node->ne[0];
    Tried tried = {0};
    for (int64_t row = 0; row < rows; row++) {
        const bool is_drawn = next_random(&checked->graph->random) % (uint64_t)stride == 0;
        if (is_drawn || row == 0 || row == rows - 1 || row == suspect) try_row(attention, row, &tried);
    }
    if (tried.judgement.outcome == WRONG) {
        const size_t length = strlen(tried.judgement.detail);
        snprintf(tried.judgement.detail + length, DETAIL_BYTES - length,
                 ", as are %" PRId64 " of %" PRId64 " sampled rows", tried.wrong, tried.tried);
    }
    return tried.judgement;
}

Judgement judge_attention(CheckedNode *checked) {
    const Ggml *ggml = checked->graph->ggml;
    Attention attention = {.checked = checked, .ggml = ggml, .inputs = checked->inputs};
    const Values *keys = &checked->inputs[KEYS];
    attention.positions = checked->inputs[KEY_ROWS].bytes ? checked->inputs[KEY_ROWS].ne[0] : keys->ne[1];
    if (checked->node->src[UNKNOWN] || !attention.positions) return (Judgement){.outcome = NO_REFERENCE};
    for (int source = QUERIES; source <= SINKS; source++) {
        if (checked->inputs[source].bytes) attention.floats[source] = values_floats(ggml, &checked->inputs[source]);
    }
    memcpy(&attention.scale, &checked->node->op_params[0], sizeof attention.scale);
    memcpy(&attention.most_bias, &checked->node->op_params[1], sizeof attention.most_bias);
    memcpy(&attention.cap, &checked->node->op_params[2], sizeof attention.cap);

    const size_t positions = (size_t)attention.positions;
    attention.key_runs = allocate_unset((size_t)(row_count(keys->ne) * run_count(keys->ne[0])) * sizeof(Run));
    attention.is_measured = allocate((size_t)row_count(keys->ne), sizeof *attention.is_measured);
    attention.shares = allocate(positions, sizeof *attention.shares);
    attention.deviations = allocate(positions, sizeof *attention.deviations);
    attention.values = (const float **)allocate(positions, sizeof *attention.values);
    attention.exact = allocate((size_t)checked->inputs[VALUES].ne[0], sizeof *attention.exact);
    attention.query_runs = allocate((size_t)run_count(keys->ne[0]), sizeof *attention.query_runs);
    const Judgement judgement = try_rows(&attention);
    free(attention.key_runs);
    free(attention.is_measured);
    free(attention.shares);
    free(attention.deviations);
    free((void *)attention.values);
    free(attention.exact);
    free(attention.query_runs);
    return judgement;
}
