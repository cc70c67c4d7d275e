#include "dot.h"

#include <math.h>

#include "values.h"

enum { RUN = 32, RUNS_PER_SCALE = 8, LANES = 4, LARGEST_CODE = 127 };

#define F16_TINIEST 0x1p-24

int64_t run_count(int64_t length) { return (length + RUN - 1) / RUN; }

/* A whole run, which is `padded` with zeros if the values end within it. */
static const float *run_at(const float *values, int64_t length, int64_t run, float padded[RUN]) {
    const int64_t left = length - run * RUN;
    if (left >= RUN) return values + run * RUN;
    for (int i = 0; i < RUN; i++) padded[i] = i < left ? values[run * RUN + i] : 0;
    return padded;
}

static float larger(float one, float other) { return one > other ? one : other; }

/* Compilers do not vectorise a sum of floats by themselves. */
typedef float Floats __attribute__((vector_size(LANES * sizeof(float))));
typedef int32_t Bits __attribute__((vector_size(LANES * sizeof(int32_t))));

static Floats floats_at(const float *values) {
    Floats floats;
    memcpy(&floats, values, sizeof floats);
    return floats;
}

static float sum_of(Floats lanes) { return (lanes[0] + lanes[1]) + (lanes[2] + lanes[3]); }

static Run measure(const float values[RUN]) {
    Floats energies = {0};
    Bits peaks = {0}; /* magnitudes sort as their bits do */
    for (int start = 0; start < RUN; start += LANES) {
        const Floats floats = floats_at(values + start);
        const Bits magnitudes = (Bits)floats & INT32_MAX;
        energies += floats * floats;
        peaks ^= (peaks ^ magnitudes) & (magnitudes > peaks);
    }
    const Floats peak = (Floats)peaks;
    return (Run){.energy = sum_of(energies), .peak = larger(larger(peak[0], peak[1]), larger(peak[2], peak[3]))};
}

static float drift_of(const float values[RUN], float peak) {
    const float TO_INTEGER = 0x1.8p23F; /* adding this rounds away the fraction */
    if (peak < 0x1p-100F) return 0;
    const float inverse = LARGEST_CODE / peak;
    Floats errors = {0};
    for (int start = 0; start < RUN; start += LANES) {
        const Floats codes = floats_at(values + start) * inverse;
        errors += (codes + TO_INTEGER - TO_INTEGER) - codes;
    }
    return sum_of(errors) / inverse;
}

Operand weights_operand(const float *values, int64_t length, Run *runs) {
    float padded[RUN];
    for (int64_t run = 0; run < run_count(length); run++) runs[run] = measure(run_at(values, length, run, padded));
    return (Operand){values, runs, length};
}

Operand activations_operand(const float *values, int64_t length, Run *runs, bool may_be_quantized) {
    const Operand operand = weights_operand(values, length, runs);
    const int64_t count = run_count(length);
    for (int64_t first = 0; may_be_quantized && first < count; first += RUNS_PER_SCALE) {
        const int64_t end = first + RUNS_PER_SCALE < count ? first + RUNS_PER_SCALE : count;
        float peak = 0;
        for (int64_t run = first; run < end; run++) peak = larger(peak, runs[run].peak);
        for (int64_t run = first; run < end; run++) {
            float padded[RUN];
            /* The scale is kept in f16, where a tiny one loses its digits. */
            runs[run].step = peak / LARGEST_CODE + LARGEST_CODE * (float)F16_TINIEST;
            runs[run].drift = drift_of(run_at(values, length, run, padded), runs[run].peak);
        }
    }
    return operand;
}

static double exact_dot(const float *one, const float *other, int64_t length) {
    enum { SUMS = 8 };
    double sums[SUMS] = {0};
    int64_t start = 0;
    for (; start + SUMS <= length; start += SUMS) {
        for (int i = 0; i < SUMS; i++) sums[i] += (double)one[start + i] * other[start + i];
    }
    double sum = 0;
    for (; start < length; start++) sum += (double)one[start] * other[start];
    for (int i = 0; i < SUMS; i++) sum += sums[i];
    return sum;
}

Dot dot_of(const Operand *weights, const Operand *activations, double rounding) {
    double quantized = 0;     /* twelve times the variance from 8-bit activations */
    double offsets = 0;       /* from taking a block's offset times the sum of the activations before their rounding */
    double offsets_alike = 0; /* the same as a bias, for offsets that all have one sign */
    double terms = 0;         /* at least the sum of the squares of the terms */
    double typical_terms = 0; /* about that sum */
    double energies = 0;
    for (int64_t run = 0; run < run_count(weights->length); run++) {
        const Run *w = &weights->runs[run];
        const Run *x = &activations->runs[run];
        const double offset = (double)w->peak * x->drift;
        quantized += (double)w->energy * x->step * x->step;
        offsets += offset * offset;
        offsets_alike += offset;
        terms += (double)w->peak * w->peak * x->energy;
        typical_terms += (double)w->energy * x->energy / RUN;
        energies += (double)w->energy + x->energy;
    }
    const double exact = exact_dot(weights->values, activations->values, weights->length);
    const double length = (double)weights->length;
    const double operands = 2 * rounding * rounding / 3 * terms;
    const double sums = F16_ROUNDING * F16_ROUNDING / 3 * length * (typical_terms + exact * exact) / 2;
    const double underflow = F16_TINIEST * F16_TINIEST / 12 * (energies + length);
    return (Dot){
        .exact = exact,
        .deviation = sqrt(quantized / 12 + offsets + operands + sums + underflow),
        .bias = fabs(offsets_alike) + 3 * rounding * fabs(exact),
    };
}

bool dot_overflows(const Operand *weights, const Operand *activations, float result) {
    double sum = 0;
    double largest = 0;    /* of the operands and the partial sums */
    double magnitudes = 0; /* what the partial sums could reach in another order */
    double run_sum = 0;
    for (int64_t i = 0; i < weights->length; i++) {
        const double weight = weights->values[i];
        const double activation = activations->values[i];
        sum += weight * activation;
        magnitudes += fabs(weight * activation);
        run_sum = i % RUN ? run_sum + activation : activation;
        largest = fmax(fmax(largest, fabs(sum)), fmax(fabs(weight), fmax(fabs(activation), fabs(run_sum))));
    }
    const bool is_at_the_limit = !isfinite(result) || fabsf(result) == (float)F16_MAX;
    return largest > F16_MAX || (is_at_the_limit && magnitudes > F16_MAX);
}
