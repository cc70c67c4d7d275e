/* Values that a result should have, with how far each row may lie from them. */
#ifndef CHECK_EXPECTATION_H
#define CHECK_EXPECTATION_H

#include "judgement.h"

/* A sound kernel may pass its values through f16 a few times. That is this share of a row's norm, and for tiny values
 * this much of each. */
#define ROW_TOLERANCE 0x1p-8
#define VALUE_FLOOR 0x1p-22

typedef struct {
    const float *values;
    int64_t row_length;
    int64_t row_count;
    int64_t parts; /* of a row, which are judged by themselves */
    double *norms;
    double *allowed;
    double *moved; /* the farthest that nudged inputs have moved it */
} Expectation;

/* Integers have no tolerance. It borrows the `values`. */
Expectation expect(const float *values, int type, const int64_t ne[GGML_AXES], double tolerance);
void expectation_free(Expectation *expectation);

/* Allows more where `nudged` inputs show that rounding moves the result much: where terms cancel, or at a near tie. */
void allow_for(Expectation *expectation, const float *nudged);
void allow_anything(Expectation *expectation, int64_t row);

/* Its cause is left for the caller. */
Judgement compare(const Expectation *expectation, const float *result);

/* The error of the middle one among the rows that differ at all, as a share of its norm. */
double median_difference(const Expectation *expectation, const float *result);

/* The values of `sorted` that the `indices` pick in each row, so that a near tie may fall either way. An index that is
 * out of range or repeated gives NaN. The caller frees them. */
float *picked_values(const Ggml *ggml, const Values *indices, Values *sorted, bool in_any_order);

#endif
