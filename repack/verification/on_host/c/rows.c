#include "rows.h"

#include <math.h>
#include <stdlib.h>

/* GCC's and Clang's vectors. They may lie wherever a float does. */
enum { LANES = 8 };
typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
#define MAGNITUDES(floats) ((Floats)((Ints)(floats) & 0x7FFFFFFF))

/* One decoded row. */
typedef struct {
    float *weights;
    float *sizes;
    float *steps; /* of each group; infinite where it has none, or one that is too small to tell from rounding */
    ptrdiff_t unresolved; /* weights of the latter kind */
} Row;

static bool allocate(Row *row, ptrdiff_t columns) {
    const ptrdiff_t padded = (columns + RUN - 1) / RUN * RUN;
    row->weights = aligned_alloc(64, (size_t)(2 * padded + padded / GROUP) * sizeof(float));
    if (!row->weights) return false;
    row->sizes = row->weights + padded;
    row->steps = row->sizes + padded;
    row->unresolved = 0;
    for (ptrdiff_t group = 0; group < padded / GROUP; group++) row->steps[group] = INFINITY;
    return true;
}

INLINED ptrdiff_t smaller(ptrdiff_t a, ptrdiff_t b) { return a < b ? a : b; }

/* Fills in the row from column `start` on. Returns how many groups are unresolved. */
INLINED int expand(const Rows *rows, const Run *restrict run, ptrdiff_t groups, const Row *row, ptrdiff_t start) {
    float *restrict weights = row->weights + start;
    float *restrict sizes = row->sizes + start;
    float *restrict steps = row->steps + start / GROUP;
    const Rows rule = *rows;
    float group_sizes[RUN / GROUP];
    int unresolved = 0;
    for (ptrdiff_t g = 0; g < groups; g++) {
        group_sizes[g] = fabsf(run->scales[g]) * rule.reach + fabsf(run->minimums[g]);
        const float step = fabsf(run->scales[g]) * rule.step;
        const uint32_t if_hidden = -(uint32_t)(step <= rule.least_share * group_sizes[g] + rule.least_step);
        steps[g] = float_of_bits((bits_of_float(step) & ~if_hidden) | (bits_of_float(INFINITY) & if_hidden));
        unresolved += (if_hidden & bits_of_float(step)) != 0;
    }
    int32_t codes[RUN];
    for (ptrdiff_t i = 0; i < GROUP * groups; i++) codes[i] = (int32_t)run->codes[i];
    for (ptrdiff_t g = 0; g < groups; g++) {
        for (int part = 0; part < GROUP; part += LANES) {
            const ptrdiff_t i = GROUP * g + part;
            const Floats values = __builtin_convertvector(*(const Ints *)(codes + i), Floats);
            *(Floats *)(weights + i) = run->scales[g] * values - run->minimums[g];
            *(Floats *)(sizes + i) = (Floats){0} + group_sizes[g];
        }
    }
    return unresolved;
}

/* `start` is a multiple of RUN, and so is `stop` unless the row ends there. */
VECTORISED static void decode_row(const Rows *rows, ptrdiff_t index, ptrdiff_t start, ptrdiff_t stop, Row *row) {
    const Decoder *decoder = rows->decoder;
    const uint8_t *blocks = rows->blocks + bytes_of(decoder, index * rows->columns + start);
    if (decoder->widen) {
        decoder->widen(blocks, stop - start, row->weights + start);
        for (ptrdiff_t i = start; i < stop; i++) row->sizes[i] = fabsf(row->weights[i]);
        return;
    }
    const ptrdiff_t run_blocks = RUN / decoder->block_weights;
    for (; start < stop; start += RUN, blocks += run_blocks * decoder->block_bytes) {
        const ptrdiff_t weights = smaller(RUN, stop - start);
        Run run;
        decoder->unpack(blocks, run_blocks * weights / RUN, &run);
        row->unresolved += (ptrdiff_t)GROUP * expand(rows, &run, weights / GROUP, row, start);
    }
}

bool reference_decode(const Rows *rows, float *weights) {
    Row row;
    if (!allocate(&row, rows->columns)) return false;
    for (ptrdiff_t index = 0; index < rows->count; index++) {
        decode_row(rows, index, 0, rows->columns, &row);
        memcpy(weights + index * rows->columns, row.weights, (size_t)rows->columns * sizeof(float));
    }
    free(row.weights);
    return true;
}

/* As its bits, which are in the order of the magnitudes, with NaN above them all. */
VECTORISED static uint32_t largest_magnitude(const float *values, ptrdiff_t count) {
    uint32_t largest = 0;
    for (ptrdiff_t i = 0; i < count; i++) {
        const uint32_t magnitude = bits_of_float(values[i]) & 0x7FFFFFFFu;
        largest = magnitude > largest ? magnitude : largest;
    }
    return largest;
}

bool reference_survey(const Rows *rows, Survey *survey) {
    Row row;
    if (!allocate(&row, rows->columns)) return false;
    uint32_t largest_size = 0;
    uint32_t largest_weight = 0;
    ptrdiff_t zero_rows = 0;
    for (ptrdiff_t index = 0; index < rows->count; index++) {
        decode_row(rows, index, 0, rows->columns, &row);
        const uint32_t size = largest_magnitude(row.sizes, rows->columns);
        const uint32_t weight = largest_magnitude(row.weights, rows->columns);
        largest_size = size > largest_size ? size : largest_size;
        largest_weight = weight > largest_weight ? weight : largest_weight;
        zero_rows += weight == 0;
    }
    *survey = (Survey){float_of_bits(largest_size), float_of_bits(largest_weight), zero_rows, row.unresolved};
    free(row.weights);
    return true;
}

INLINED float total(const Floats *two) {
    const Floats sums = two[0] + two[1];
    return ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]));
}

INLINED void sum_window(const Row *row, const float *x, Window window, float *expected, float *size) {
    Floats products[2] = {{0}};
    Floats sizes[2] = {{0}};
    ptrdiff_t column = window.start;
    for (; column + GROUP <= window.stop; column += GROUP) {
        for (ptrdiff_t half = 0; half < 2; half++) {
            const ptrdiff_t i = column + half * LANES;
            const Floats activations = *(const Floats *)(x + i);
            products[half] += activations * *(const Floats *)(row->weights + i);
            sizes[half] += MAGNITUDES(activations) * *(const Floats *)(row->sizes + i);
        }
    }
    float product_sum = total(products);
    float size_sum = total(sizes);
    for (; column < window.stop; column++) {
        product_sum += x[column] * row->weights[column];
        size_sum += fabsf(x[column]) * row->sizes[column];
    }
    *expected = product_sum;
    *size = size_sum;
}

INLINED float smallest_step(const Row *row, Window window) {
    uint32_t smallest = bits_of_float(INFINITY);
    const ptrdiff_t stop = ((ptrdiff_t)window.stop + GROUP - 1) / GROUP;
    for (ptrdiff_t group = window.start / GROUP; group < stop; group++) {
        const uint32_t step = bits_of_float(row->steps[group]);
        smallest = step < smallest ? step : smallest;
    }
    return float_of_bits(smallest);
}

VECTORISED static void multiply_row(const Rows *rows, ptrdiff_t index, const Row *row, const float *vectors,
                                    const Window *windows, ptrdiff_t count, Sums sums) {
    for (ptrdiff_t w = 0; w < count; w++) {
        const ptrdiff_t place = w * sums.pitch + index;
        const float *x = vectors + windows[w].vector * rows->columns;
        sum_window(row, x, windows[w], sums.expected + place, sums.sizes + place);
        sums.steps[place] = smallest_step(row, windows[w]);
    }
}

bool reference_multiply(const Rows *rows, const float *vectors, const Window *windows, ptrdiff_t count, Sums sums) {
    ptrdiff_t start = rows->columns;
    ptrdiff_t stop = 0;
    for (ptrdiff_t w = 0; w < count; w++) {
        start = smaller(start, windows[w].start);
        stop = windows[w].stop > stop ? windows[w].stop : stop;
    }
    start = start / RUN * RUN;
    stop = smaller((stop + RUN - 1) / RUN * RUN, rows->columns);

    Row row;
    if (!allocate(&row, rows->columns)) return false;
    for (ptrdiff_t index = 0; index < rows->count && count > 0; index++) {
        decode_row(rows, index, start, stop, &row);
        multiply_row(rows, index, &row, vectors, windows, count, sums);
    }
    free(row.weights);
    return true;
}
