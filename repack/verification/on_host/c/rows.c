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
    char *memory; /* of all three */
    float *weights;
    float *sizes;
    float *steps; /* of each group; infinite where it has none, or one that is too small to tell from rounding */
} Row;

/* Of the groups of a run. */
typedef struct {
    float sizes[RUN / GROUP];
    float steps[RUN / GROUP]; /* as a row's */
    uint32_t largest_size;    /* see magnitude_bits */
    int unresolved;           /* groups whose step is too small */
} Magnitudes;

static bool allocate(Row *row, ptrdiff_t columns) {
    const ptrdiff_t padded = (columns + RUN - 1) / RUN * RUN;
    const size_t cache_line = 64; /* Windows has no aligned_alloc, nor has the Android that Termux builds for */
    row->memory = malloc((size_t)(2 * padded + padded / GROUP) * sizeof(float) + cache_line);
    if (!row->memory) return false;
    row->weights = (float *)(row->memory + -(uintptr_t)row->memory % cache_line);
    row->sizes = row->weights + padded;
    row->steps = row->sizes + padded;
    for (ptrdiff_t group = 0; group < padded / GROUP; group++) row->steps[group] = INFINITY;
    return true;
}

INLINED ptrdiff_t smaller(ptrdiff_t a, ptrdiff_t b) { return a < b ? a : b; }

INLINED uint32_t larger(uint32_t a, uint32_t b) { return a > b ? a : b; }

/* These are in the order of the magnitudes, with NaN above them all. */
INLINED uint32_t magnitude_bits(float value) { return bits_of_float(value) & 0x7FFFFFFFu; }

INLINED uint32_t largest_magnitude(const float *values, ptrdiff_t count) {
    uint32_t largest = 0;
    for (ptrdiff_t i = 0; i < count; i++) largest = larger(largest, magnitude_bits(values[i]));
    return largest;
}

/* A run that the row's end cuts short is filled up with zeros. */
INLINED void unpack_run(const Decoder *decoder, const uint8_t *blocks, ptrdiff_t weights, Run *run) {
    if (weights < RUN) memset(run, 0, sizeof *run);
    decoder->unpack(blocks, (int32_t)weights / (int32_t)decoder->block_weights, run);
}

INLINED void measure(const Rows *restrict rows, const Run *restrict run, Magnitudes *restrict magnitudes) {
    uint32_t largest_size = 0;
    int unresolved = 0;
#pragma GCC unroll 2 /* unrolled in full, it is not vectorised */
    for (ptrdiff_t g = 0; g < RUN / GROUP; g++) {
        const float size = fabsf(run->scales[g]) * rows->reach + fabsf(run->minimums[g]);
        const float step = fabsf(run->scales[g]) * rows->step;
        const uint32_t if_hidden = -(uint32_t)(step <= rows->least_share * size + rows->least_step);
        magnitudes->sizes[g] = size;
        magnitudes->steps[g] = float_of_bits((bits_of_float(step) & ~if_hidden) | (bits_of_float(INFINITY) & if_hidden));
        largest_size = larger(largest_size, magnitude_bits(size));
        unresolved += (if_hidden & bits_of_float(step)) != 0;
    }
    magnitudes->largest_size = largest_size;
    magnitudes->unresolved = unresolved;
}

INLINED void expand(const Run *restrict run, float *restrict weights) {
    int32_t codes[RUN];
    for (ptrdiff_t i = 0; i < RUN; i++) codes[i] = (int32_t)run->codes[i];
    for (ptrdiff_t i = 0; i < RUN; i += LANES) {
        const Floats values = __builtin_convertvector(*(const Ints *)(codes + i), Floats);
        *(Floats *)(weights + i) = run->scales[i / GROUP] * values - run->minimums[i / GROUP];
    }
}

/* `start` is a multiple of RUN, and so is `stop` unless the row ends there. */
VECTORISED static void decode_row(const Rows *rows, ptrdiff_t index, ptrdiff_t start, ptrdiff_t stop, const Row *row) {
    const Decoder *decoder = rows->decoder;
    const uint8_t *blocks = rows->blocks + bytes_of(decoder, index * rows->columns + start);
    if (decoder->widen) {
        decoder->widen(blocks, stop - start, row->weights + start);
        for (ptrdiff_t i = start; i < stop; i++) row->sizes[i] = fabsf(row->weights[i]);
        return;
    }
    const ptrdiff_t run_bytes = bytes_of(decoder, RUN);
    for (; start < stop; start += RUN, blocks += run_bytes) {
        Run run;
        Magnitudes magnitudes;
        unpack_run(decoder, blocks, smaller(RUN, stop - start), &run);
        measure(rows, &run, &magnitudes);
        expand(&run, row->weights + start);
        memcpy(row->steps + start / GROUP, magnitudes.steps, sizeof magnitudes.steps);
        float *sizes = row->sizes + start;
        for (ptrdiff_t i = 0; i < RUN; i += LANES) *(Floats *)(sizes + i) = magnitudes.sizes[i / GROUP] - (Floats){0};
    }
}

bool reference_decode(const Rows *rows, float *weights) {
    Row row;
    if (!allocate(&row, rows->columns)) return false;
    for (ptrdiff_t index = 0; index < rows->count; index++) {
        decode_row(rows, index, 0, rows->columns, &row);
        memcpy(weights + index * rows->columns, row.weights, (size_t)rows->columns * sizeof(float));
    }
    free(row.memory);
    return true;
}

VECTORISED void reference_survey(const Rows *rows, Survey *survey) {
    const Decoder *decoder = rows->decoder;
    const ptrdiff_t run_bytes = bytes_of(decoder, RUN);
    uint32_t largest_size = 0;
    uint32_t largest_weight = 0;
    *survey = (Survey){0};
    for (ptrdiff_t index = 0; index < rows->count; index++) {
        const uint8_t *blocks = rows->blocks + bytes_of(decoder, index * rows->columns);
        uint32_t largest_of_row = 0; /* among the runs that are decoded */
        for (ptrdiff_t start = 0; start < rows->columns; start += RUN, blocks += run_bytes) {
            const ptrdiff_t count = smaller(RUN, rows->columns - start);
            float weights[RUN];
            if (decoder->widen) {
                decoder->widen(blocks, count, weights);
            } else {
                Run run;
                Magnitudes magnitudes;
                unpack_run(decoder, blocks, count, &run);
                measure(rows, &run, &magnitudes);
                largest_size = larger(largest_size, magnitudes.largest_size);
                survey->unresolved += (ptrdiff_t)GROUP * magnitudes.unresolved;
                /* No weight is larger than its size, so most runs can tell nothing new. */
                if (largest_of_row && magnitudes.largest_size <= largest_weight) continue;
                expand(&run, weights);
            }
            largest_of_row = larger(largest_of_row, largest_magnitude(weights, count));
        }
        largest_weight = larger(largest_weight, largest_of_row);
        survey->zero_rows += largest_of_row == 0;
    }
    survey->largest_size = float_of_bits(larger(largest_size, largest_weight));
    survey->largest_weight = float_of_bits(largest_weight);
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
    free(row.memory);
    return true;
}

VECTORISED float reference_worst_error(const float *results, float factor, const float *expected, const float *sizes,
                                       float underflow, ptrdiff_t count) {
    const float inverse = 1 / factor;
    uint32_t worst = 0;
    for (ptrdiff_t i = 0; i < count; i++) {
        worst = larger(worst, magnitude_bits((results[i] * inverse - expected[i]) / (sizes[i] + underflow)));
    }
    return float_of_bits(worst);
}
