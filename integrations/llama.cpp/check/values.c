#include "values.h"

#include <math.h>
#include <stdlib.h>

#include "messages.h"

static Values described(const Ggml *ggml, int type, const int64_t ne[GGML_AXES]) {
    const GgmlTypeTraits *traits = ggml->ggml_get_type_traits(type);
    Values values = {.type = type, .row_bytes = (size_t)(ne[0] / traits->block_values) * traits->block_bytes};
    memcpy(values.ne, ne, sizeof values.ne);
    return values;
}

Values values_new(const Ggml *ggml, int type, const int64_t ne[GGML_AXES]) {
    Values values = described(ggml, type, ne);
    values.bytes = allocate_unset(values_size(&values));
    return values;
}

static bool is_dense(const Ggml *ggml, const Region *region) {
    return !region->row_offsets && ggml->ggml_is_contiguous(region->tensor);
}

static void copy_row(uint8_t *to, size_t size, const uint8_t *from, size_t block_bytes, size_t stride) {
    if (stride == block_bytes) {
        memcpy(to, from, size);
        return;
    }
    for (size_t done = 0; done < size; done += block_bytes, from += stride) memcpy(to + done, from, block_bytes);
}

Values values_read(const Ggml *ggml, const Region *region) {
    const GgmlTensor *tensor = region->tensor;
    Values values = values_new(ggml, tensor->type, region->ne);
    if (!values_size(&values)) return values;
    if (is_dense(ggml, region)) {
        ggml->ggml_backend_tensor_get(tensor, values.bytes, 0, values_size(&values));
        return values;
    }
    Excerpt excerpt = is_on_host(ggml, tensor) ? (Excerpt){0} : excerpt_take(ggml, region);
    const size_t block_bytes = ggml->ggml_get_type_traits(tensor->type)->block_bytes;
    for (int64_t row = 0; row < row_count(region->ne); row++) {
        uint8_t *to = values.bytes + (size_t)row * values.row_bytes;
        const size_t offset = row_offset(region, row);
        if (offset == NO_ROW) {
            memset(to, 0, values.row_bytes);
            continue;
        }
        const uint8_t *from = excerpt.bytes ? excerpt_at(&excerpt, offset) : (const uint8_t *)tensor->data + offset;
        copy_row(to, values.row_bytes, from, block_bytes, tensor->nb[0]);
    }
    excerpt_free(&excerpt);
    return values;
}

Values values_borrow(const Ggml *ggml, const Region *region) {
    if (!is_dense(ggml, region) || !is_on_host(ggml, region->tensor)) return values_read(ggml, region);
    Values values = described(ggml, region->tensor->type, region->ne);
    values.bytes = region->tensor->data;
    values.is_borrowed = true;
    return values;
}

void values_free(Values *values) {
    if (!values->is_borrowed) free(values->bytes);
    free(values->converted);
    *values = (Values){0};
}

int64_t values_count(const Values *values) { return values->ne[0] * row_count(values->ne); }

size_t values_size(const Values *values) { return values->row_bytes * (size_t)row_count(values->ne); }

/* ---- As floats ---- */

bool is_integer_type(int type) { return type == GGML_I8 || type == GGML_I16 || type == GGML_I32 || type == GGML_I64; }

bool can_decode(const Ggml *ggml, int type) {
    return type == GGML_F32 || is_integer_type(type) || ggml->ggml_get_type_traits(type)->to_float;
}

static int64_t integer_at(int type, const void *integers, int64_t index) {
    if (type == GGML_I64) return ((const int64_t *)integers)[index];
    if (type == GGML_I32) return ((const int32_t *)integers)[index];
    return type == GGML_I16 ? ((const int16_t *)integers)[index] : ((const int8_t *)integers)[index];
}

void decode(const Ggml *ggml, int type, const void *blocks, float *floats, int64_t count) {
    if (type == GGML_F32) {
        memcpy(floats, blocks, (size_t)count * sizeof *floats);
    } else if (is_integer_type(type)) {
        for (int64_t i = 0; i < count; i++) floats[i] = (float)integer_at(type, blocks, i);
    } else {
        ggml->ggml_get_type_traits(type)->to_float(blocks, floats, count);
    }
}

const float *values_floats(const Ggml *ggml, Values *values) {
    if (values->type == GGML_F32) return (const float *)values->bytes;
    if (!values->converted) {
        values->converted = allocate_unset((size_t)values_count(values) * sizeof *values->converted);
        decode(ggml, values->type, values->bytes, values->converted, values_count(values));
    }
    return values->converted;
}

/* ---- Surveys ---- */

/* Magnitudes sort as their bits do, with the infinities and NaN on top. Unlike floats, integers get vectorised. */
static int32_t magnitude_bits(const float *value) {
    int32_t bits = 0;
    memcpy(&bits, value, sizeof bits);
    return bits & INT32_MAX;
}

static int64_t index_of_largest(const float *floats, int64_t count) {
    enum { STRETCH = 1024 };
    int32_t largest = 0;
    int64_t found = 0;
    for (int64_t start = 0; start < count; start += STRETCH) {
        const int64_t end = start + STRETCH < count ? start + STRETCH : count;
        int32_t here = 0;
        for (int64_t i = start; i < end; i++)
            here = magnitude_bits(floats + i) > here ? magnitude_bits(floats + i) : here;
        if (here <= largest) continue;
        largest = here;
        found = start;
    }
    while (largest && magnitude_bits(floats + found) != largest) found++;
    return found;
}

Survey survey_of(const Ggml *ggml, Values *values) {
    const int64_t count = values_count(values);
    if (!count || is_integer_type(values->type) || !can_decode(ggml, values->type)) return (Survey){0};
    const float *floats = values_floats(ggml, values);
    Survey survey = {.suspect = index_of_largest(floats, count)};
    if (isfinite(floats[survey.suspect])) {
        survey.largest = fabsf(floats[survey.suspect]);
        return survey;
    }
    for (int64_t i = count - 1; i >= 0; i--) {
        if (isfinite(floats[i])) {
            if (fabsf(floats[i]) > survey.largest) survey.largest = fabsf(floats[i]);
            continue;
        }
        survey.suspect = i;
        if (floats[i] == -INFINITY)
            survey.has_minus_infinity = true;
        else
            survey.is_spoilt = true;
    }
    return survey;
}

void nudge(const float *from, float *to, size_t count, int trial, uint64_t seed) {
    const float step = trial % 2 ? -0x1p-11F : 0x1p-11F;
    uint64_t state = seed * NUDGE_TRIALS + (uint64_t)(trial / 2);
    for (size_t i = 0; i < count; i++) {
        const float share = (float)(int32_t)next_random(&state) * 0x1p-31F; /* from -1 to 1 */
        to[i] = isfinite(from[i]) ? from[i] + from[i] * step * share : from[i];
    }
}
