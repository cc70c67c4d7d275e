/* What the checker asks about some rows of weights. reference.py gives the same answers, and defines the terms. */
#ifndef REPACK_REFERENCE_ROWS_H
#define REPACK_REFERENCE_ROWS_H

#include <stdbool.h>

#include "decoders.h"

typedef struct {
    const Decoder *decoder;
    const uint8_t *blocks;
    ptrdiff_t count;
    ptrdiff_t columns;
    float reach; /* the size of a weight without its minimum, in units of its scale */
    float step;  /* the least distance between two codes' values, in the same units */
    /* A code step can be told from rounding if it is over least_share * size + least_step. */
    float least_share;
    float least_step;
} Rows;

typedef struct {
    float largest_size;
    float largest_weight;
    ptrdiff_t zero_rows;
    ptrdiff_t unresolved;
} Survey;

/* The columns from `start` up to `stop` of one vector of activations. */
typedef struct {
    int32_t vector;
    int32_t start;
    int32_t stop;
} Window;

/* Each array has the value for window w and row r at w * pitch + r. */
typedef struct {
    float *expected;
    float *sizes;
    float *steps;
    ptrdiff_t pitch;
} Sums;

INLINED ptrdiff_t bytes_of(const Decoder *decoder, ptrdiff_t weights) {
    return weights / decoder->block_weights * decoder->block_bytes;
}

void reference_survey(const Rows *rows, Survey *survey);

/* The largest relative error of some results, which is NaN if any is. See table.py. */
float reference_worst_error(const float *results, float factor, const float *expected, const float *sizes,
                            float underflow, ptrdiff_t count);

/* These return false if memory ran out. */
bool reference_decode(const Rows *rows, float *weights);
bool reference_multiply(const Rows *rows, const float *vectors, const Window *windows, ptrdiff_t count, Sums sums);

#endif
