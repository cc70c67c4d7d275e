/* A tensor's values on the host, in rows without gaps. */
#ifndef CHECK_VALUES_H
#define CHECK_VALUES_H

#include "regions.h"

#define F16_MAX 65504.0

typedef struct {
    int type;
    int64_t ne[GGML_AXES];
    size_t row_bytes;
    uint8_t *bytes; /* NULL if there are none */
    bool is_borrowed;
    float *converted;
} Values;

/* They are not set yet. */
Values values_new(const Ggml *ggml, int type, const int64_t ne[GGML_AXES]);
Values values_read(const Ggml *ggml, const Region *region);

/* As values_read, but they may lie in the tensor's own memory, and then change with it. */
Values values_borrow(const Ggml *ggml, const Region *region);
void values_free(Values *values);

int64_t values_count(const Values *values);
size_t values_size(const Values *values);

bool is_integer_type(int type);
bool can_decode(const Ggml *ggml, int type);
void decode(const Ggml *ggml, int type, const void *blocks, float *floats, int64_t count);

/* They last as long as the values. */
const float *values_floats(const Ggml *ggml, Values *values);

/* What all the values of a tensor show without a reference. */
typedef struct {
    bool is_spoilt;          /* by NaN or +infinity */
    bool has_minus_infinity; /* as masks have */
    float largest;           /* the magnitude of the finite ones */
    int64_t suspect;         /* the index of the first that is not finite, or else of the largest */
} Survey;

Survey survey_of(const Ggml *ggml, Values *values);

/* Moves each f32 value by as much as rounding it to f16 could. Trials come in pairs with opposite signs, so that one of
 * a pair turns a near tie. */
enum { NUDGE_TRIALS = 4 };
void nudge(const float *from, float *to, size_t count, int trial, uint64_t seed);

#endif
