#include "expectation.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "messages.h"

enum { LONGEST_PART = 4096 }; /* some operations give their whole result as one row */
enum { NUDGE_MARGIN = 8 };    /* for the few trials, and for kernels that round more than once */

typedef struct {
    int64_t start, length;
} Part;

static int64_t part_count(const Expectation *expectation) { return expectation->row_count * expectation->parts; }

static Part part_at(const Expectation *expectation, int64_t index) {
    const int64_t part = index % expectation->parts;
    const int64_t start = part * expectation->row_length / expectation->parts;
    const int64_t end = (part + 1) * expectation->row_length / expectation->parts;
    return (Part){index / expectation->parts * expectation->row_length + start, end - start};
}

Expectation expect(const float *values, int type, const int64_t ne[GGML_AXES], double tolerance) {
    Expectation expectation = {.values = values, .row_length = ne[0], .row_count = row_count(ne)};
    expectation.parts = (ne[0] + LONGEST_PART - 1) / LONGEST_PART;
    const size_t count = (size_t)part_count(&expectation);
    expectation.norms = allocate(count, sizeof *expectation.norms);
    expectation.allowed = allocate(count, sizeof *expectation.allowed);
    expectation.moved = allocate(count, sizeof *expectation.moved);
    if (type == GGML_BF16) tolerance += 0x1p-7; /* one step of that type */
    for (size_t index = 0; index < count; index++) {
        const Part part = part_at(&expectation, (int64_t)index);
        double energy = 0;
        for (int64_t i = part.start; i < part.start + part.length; i++)
            energy += isfinite(values[i]) ? (double)values[i] * values[i] : 0;
        expectation.norms[index] = sqrt(energy);
        if (!is_integer_type(type))
            expectation.allowed[index] = tolerance * sqrt(energy) + VALUE_FLOOR * sqrt((double)part.length);
    }
    return expectation;
}

void expectation_free(Expectation *expectation) {
    free(expectation->norms);
    free(expectation->allowed);
    free(expectation->moved);
    *expectation = (Expectation){0};
}

static double difference(float expected, float result) {
    if (isfinite(expected)) return isfinite(result) ? (double)result - expected : INFINITY;
    if (expected == -INFINITY) return result <= -F16_MAX ? 0 : INFINITY; /* a mask */
    return 0;                                                            /* the reference has none to offer */
}

static double distance(const Expectation *expectation, int64_t index, const float *result) {
    const Part part = part_at(expectation, index);
    const float *expected = expectation->values + part.start;
    result += part.start;
    if (memcmp((const void *)expected, (const void *)result, (size_t)part.length * sizeof *result) == 0) return 0;
    double sum = 0;
    for (int64_t i = 0; i < part.length; i++) sum += pow(difference(expected[i], result[i]), 2);
    return sqrt(sum);
}

void allow_for(Expectation *expectation, const float *nudged) {
    for (int64_t index = 0; index < part_count(expectation); index++)
        expectation->moved[index] = fmax(expectation->moved[index], distance(expectation, index, nudged));
}

void allow_anything(Expectation *expectation, int64_t row) {
    for (int64_t part = 0; part < expectation->parts; part++)
        expectation->moved[row * expectation->parts + part] = INFINITY;
}

static int64_t farthest_in(const Expectation *expectation, int64_t index, const float *result) {
    const Part part = part_at(expectation, index);
    const float *expected = expectation->values;
    int64_t found = part.start;
    for (int64_t i = part.start; i < part.start + part.length; i++) {
        if (fabs(difference(expected[i], result[i])) > fabs(difference(expected[found], result[found]))) found = i;
    }
    return found;
}

Judgement compare(const Expectation *expectation, const float *result) {
    Judgement judgement = {0};
    int64_t worst = 0;
    int64_t wrong_rows = 0;
    int64_t last_wrong_row = -1;
    for (int64_t index = 0; index < part_count(expectation); index++) {
        const double allowed = expectation->allowed[index] + NUDGE_MARGIN * expectation->moved[index];
        const double error = isinf(allowed) ? 0 : distance(expectation, index, result);
        if (error > allowed && index / expectation->parts != last_wrong_row) {
            last_wrong_row = index / expectation->parts;
            wrong_rows++;
        }
        if (error == 0 || error / allowed <= judgement.excess) continue;
        judgement.excess = error / allowed;
        judgement.error = error / expectation->norms[index];
        worst = index;
    }
    if (!wrong_rows) return judgement;

    const int64_t at = farthest_in(expectation, worst, result);
    judgement.outcome = WRONG;
    snprintf(judgement.detail, DETAIL_BYTES,
             "value %" PRId64 " of row %" PRId64 " is %.6g and should be %.6g; %" PRId64 " of %" PRId64
             " rows are wrong",
             at % expectation->row_length, at / expectation->row_length, result[at], expectation->values[at],
             wrong_rows, expectation->row_count);
    return judgement;
}

static int ascending(const void *one, const void *other) {
    const float a = *(const float *)one;
    const float b = *(const float *)other;
    if (isnan(a) || isnan(b)) return !!isnan(a) - !!isnan(b);
    return (a > b) - (a < b);
}

double median_difference(const Expectation *expectation, const float *result) {
    float *errors = allocate((size_t)part_count(expectation), sizeof *errors);
    size_t count = 0;
    for (int64_t index = 0; index < part_count(expectation); index++) {
        const double error = distance(expectation, index, result);
        if (error > 0) errors[count++] = (float)(error / (expectation->norms[index] + expectation->allowed[index]));
    }
    qsort(errors, count, sizeof *errors, ascending);
    const double median = count ? errors[(count - 1) / 2] : 0;
    free(errors);
    return median;
}

float *picked_values(const Ggml *ggml, const Values *indices, Values *sorted, bool in_any_order) {
    const int64_t rows = row_count(sorted->ne);
    const int64_t picks = values_count(indices) / rows;
    const int32_t *numbers = (const int32_t *)indices->bytes;
    const float *values = values_floats(ggml, sorted);
    float *picked = allocate((size_t)values_count(indices), sizeof *picked);
    int64_t *last_row_with = allocate((size_t)sorted->ne[0], sizeof *last_row_with); /* counted from 1 */
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t i = row * picks; i < (row + 1) * picks; i++) {
            const bool is_valid = numbers[i] >= 0 && numbers[i] < sorted->ne[0] && last_row_with[numbers[i]] != row + 1;
            picked[i] = is_valid ? values[row * sorted->ne[0] + numbers[i]] : NAN;
            if (is_valid) last_row_with[numbers[i]] = row + 1;
        }
        if (in_any_order) qsort(picked + row * picks, (size_t)picks, sizeof *picked, ascending);
    }
    free(last_row_with);
    return picked;
}
