/* An exact dot product, and how far a sound kernel's may lie from it.
 * docs/internals/checking-a-run.md derives the bound. */
#ifndef CHECK_DOT_H
#define CHECK_DOT_H

#include <stdbool.h>
#include <stdint.h>

#define F16_ROUNDING 0x1p-11
#define DEVIATIONS 7.0 /* a sum of independent roundings passes this many once in 10^10 times */

/* What the bound needs to know of a run of 32 values. */
typedef struct {
    float energy; /* the sum of their squares */
    float peak;
    float step;  /* of activations: between their 8-bit codes, with one scale for 256 of them */
    float drift; /* of activations: the sum of their errors, with a scale for these 32 */
} Run;

typedef struct {
    const float *values;
    Run *runs;
    int64_t length;
} Operand;

typedef struct {
    double exact;
    double deviation; /* of the roundings that are independent */
    double bias;      /* the most that the others add */
} Dot;

int64_t run_count(int64_t length);

/* Both fill `runs`. Activations are rounded to 8 bits only where the weights are quantised. */
Operand weights_operand(const float *values, int64_t length, Run *runs);
Operand activations_operand(const float *values, int64_t length, Run *runs, bool may_be_quantized);

/* `rounding` is the relative error with which the kernel may take each operand. */
Dot dot_of(const Operand *weights, const Operand *activations, double rounding);

/* Whether a kernel that got this wrong result must have met a value beyond the range of f16. */
bool dot_overflows(const Operand *weights, const Operand *activations, float result);

#endif
