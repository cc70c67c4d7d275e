#include "decoders.h"

INLINED uint32_t u16_at(const uint8_t *bytes) {
    uint16_t value;
    memcpy(&value, bytes, sizeof value);
    return value;
}

/* Masks choose among the three cases, so that a loop over this is vectorised. */
INLINED float f16_at(const uint8_t *bytes) {
    const uint32_t half = u16_at(bytes);
    const int32_t magnitude = (int32_t)(half & 0x7FFF);
    const uint32_t if_subnormal = -(uint32_t)(magnitude < 0x0400);
    const uint32_t if_not_finite = -(uint32_t)(magnitude >= 0x7C00);
    const uint32_t subnormal = bits_of_float((float)magnitude * 0x1p-24f);
    const uint32_t normal = (((uint32_t)magnitude << 13) + ((127u - 15u) << 23)) | (if_not_finite & 0x7F800000u);
    return float_of_bits(((half & 0x8000) << 16) | (subnormal & if_subnormal) | (normal & ~if_subnormal));
}

INLINED void set_group(Run *run, ptrdiff_t group, float scale, float minimum) {
    run->scales[group] = scale;
    run->minimums[group] = minimum;
}

/* For the types with a scale for each 32 weights. */
INLINED void set_two_groups(Run *run, ptrdiff_t pair, float scale, float minimum) {
    set_group(run, 2 * pair, scale, minimum);
    set_group(run, 2 * pair + 1, scale, minimum);
}

/* 32 codes from 16 bytes: first the low nibbles, then the high ones. */
INLINED void nibbles(const uint8_t *restrict bytes, int8_t *restrict codes) {
    typedef uint8_t Bytes __attribute__((vector_size(16), aligned(1), may_alias));
    *(Bytes *)codes = *(const Bytes *)bytes & 15;
    *(Bytes *)(codes + 16) = *(const Bytes *)bytes >> 4;
}

INLINED void add_fifth_bits(const uint8_t *restrict bytes, int8_t *restrict codes) {
    for (ptrdiff_t byte = 0; byte < 4; byte++) {
        /* Copy the byte eight times, keep bit i of copy i, and let a carry move that bit to the copy's top. */
        const uint64_t kept = (bytes[byte] * 0x0101010101010101u) & 0x8040201008040201u;
        const uint64_t tops = (kept + 0x7F7F7F7F7F7F7F7Fu) & 0x8080808080808080u;
        uint64_t eight;
        memcpy(&eight, codes + 8 * byte, sizeof eight);
        eight |= tops >> 3;
        memcpy(codes + 8 * byte, &eight, sizeof eight);
    }
}

INLINED void looked_up_nibbles(const uint8_t *restrict bytes, const int8_t *values, int8_t *restrict codes) {
    for (ptrdiff_t i = 0; i < 16; i++) {
        codes[i] = values[bytes[i] & 15];
        codes[16 + i] = values[bytes[i] >> 4];
    }
}

static const int8_t NON_LINEAR[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
static const int8_t DOUBLED_E2M1[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

/* Types with blocks of 32. */

VECTORISED static void q4_0(const uint8_t *restrict block, ptrdiff_t count, Run *restrict run) {
    for (ptrdiff_t b = 0; b < count; b++, block += 18) {
        set_two_groups(run, b, f16_at(block), 8 * f16_at(block));
        nibbles(block + 2, run->codes + 32 * b);
    }
}

VECTORISED static void q4_1(const uint8_t *restrict block, ptrdiff_t count, Run *restrict run) {
    for (ptrdiff_t b = 0; b < count; b++, block += 20) {
        set_two_groups(run, b, f16_at(block), -f16_at(block + 2));
        nibbles(block + 4, run->codes + 32 * b);
    }
}

VECTORISED static void q5_0(const uint8_t *restrict block, ptrdiff_t count, Run *restrict run) {
    for (ptrdiff_t b = 0; b < count; b++, block += 22) {
        set_two_groups(run, b, f16_at(block), 16 * f16_at(block));
        nibbles(block + 6, run->codes + 32 * b);
        add_fifth_bits(block + 2, run->codes + 32 * b);
    }
}

VECTORISED static void q5_1(const uint8_t *restrict block, ptrdiff_t count, Run *restrict run) {
    for (ptrdiff_t b = 0; b < count; b++, block += 24) {
        set_two_groups(run, b, f16_at(block), -f16_at(block + 2));
        nibbles(block + 8, run->codes + 32 * b);
        add_fifth_bits(block + 4, run->codes + 32 * b);
    }
}

VECTORISED static void q8_0(const uint8_t *restrict block, ptrdiff_t count, Run *restrict run) {
    for (ptrdiff_t b = 0; b < count; b++, block += 34) {
        set_two_groups(run, b, f16_at(block), 0);
        memcpy(run->codes + 32 * b, block + 2, 32);
    }
}

static void iq4_nl(const uint8_t *restrict block, ptrdiff_t count, Run *restrict run) {
    for (ptrdiff_t b = 0; b < count; b++, block += 18) {
        set_two_groups(run, b, f16_at(block), 0);
        looked_up_nibbles(block + 2, NON_LINEAR, run->codes + 32 * b);
    }
}

static void mxfp4(const uint8_t *restrict block, ptrdiff_t count, Run *restrict run) {
    for (ptrdiff_t b = 0; b < count; b++, block += 17) {
        const uint32_t exponent = block[0]; /* the scale is 2^(exponent - 128), which is subnormal for 0 and 1 */
        set_two_groups(run, b, float_of_bits(exponent < 2 ? 1u << (21 + exponent) : (exponent - 1) << 23), 0);
        looked_up_nibbles(block + 1, DOUBLED_E2M1, run->codes + 32 * b);
    }
}

/* Types with blocks of 256, of which a run has one. */

/* Each half of the block has 32 bytes, which hold four runs of 32 codes, from the lowest two bits up. */
INLINED void bit_pairs(const uint8_t *restrict bytes, int8_t *restrict codes) {
    for (ptrdiff_t part = 0; part < 8; part++) {
        const uint8_t *half = bytes + (part < 4 ? 0 : 32);
        for (ptrdiff_t i = 0; i < 32; i++) codes[32 * part + i] = (int8_t)((half[i] >> (2 * (part % 4))) & 3);
    }
}

VECTORISED static void q2_k(const uint8_t *restrict block, ptrdiff_t count, Run *restrict run) {
    (void)count;
    const float scale = f16_at(block + 80);
    const float minimum = f16_at(block + 82);
    for (int g = 0; g < 16; g++) set_group(run, g, scale * (float)(block[g] & 15), minimum * (float)(block[g] >> 4));
    bit_pairs(block + 16, run->codes);
}

VECTORISED static void q3_k(const uint8_t *restrict block, ptrdiff_t count, Run *restrict run) {
    (void)count;
    const uint8_t *factors = block + 96;
    const float scale = f16_at(block + 108);
    for (int g = 0; g < 16; g++) {
        const int low = (factors[g % 8] >> (4 * (g / 8))) & 15;
        const int high = (factors[8 + g % 4] >> (2 * (g / 4))) & 3;
        set_group(run, g, scale * (float)(low + 16 * high - 32), 0);
    }
    bit_pairs(block + 32, run->codes);
    for (ptrdiff_t part = 0; part < 8; part++) {
        int8_t *codes = run->codes + 32 * part;
        const uint8_t bit = (uint8_t)(1 << part);
        for (ptrdiff_t i = 0; i < 32; i++) codes[i] = (int8_t)(codes[i] - (block[i] & bit ? 0 : 4));
    }
}

/* The first 16 bytes of q4_k and q5_k: two f16, and for each 32 weights a factor of six bits for either. */
INLINED void six_bit_factors(const uint8_t *block, Run *run) {
    const float scale = f16_at(block);
    const float minimum = f16_at(block + 2);
    const uint8_t *bytes = block + 4;
    for (int i = 0; i < 4; i++) {
        const int late_scale = (bytes[8 + i] & 15) + 16 * (bytes[i] >> 6);
        const int late_minimum = (bytes[8 + i] >> 4) + 16 * (bytes[4 + i] >> 6);
        set_two_groups(run, i, scale * (float)(bytes[i] & 63), minimum * (float)(bytes[4 + i] & 63));
        set_two_groups(run, 4 + i, scale * (float)late_scale, minimum * (float)late_minimum);
    }
}

/* 256 codes from runs of `span` bytes: of each run first the low nibbles, then the high ones. */
INLINED void long_nibbles(const uint8_t *restrict bytes, ptrdiff_t span, int8_t *restrict codes) {
    for (ptrdiff_t start = 0; start < 128; start += span) {
        for (ptrdiff_t i = 0; i < span; i++) {
            codes[2 * start + i] = (int8_t)(bytes[start + i] & 15);
            codes[2 * start + span + i] = (int8_t)(bytes[start + i] >> 4);
        }
    }
}

VECTORISED static void q4_k(const uint8_t *restrict block, ptrdiff_t count, Run *restrict run) {
    (void)count;
    six_bit_factors(block, run);
    long_nibbles(block + 16, 32, run->codes);
}

VECTORISED static void q5_k(const uint8_t *restrict block, ptrdiff_t count, Run *restrict run) {
    (void)count;
    six_bit_factors(block, run);
    long_nibbles(block + 48, 32, run->codes);
    for (ptrdiff_t part = 0; part < 8; part++) {
        int8_t *codes = run->codes + 32 * part;
        const uint8_t bit = (uint8_t)(1 << part);
        for (ptrdiff_t i = 0; i < 32; i++) codes[i] = (int8_t)(codes[i] + (block[16 + i] & bit ? 16 : 0));
    }
}

VECTORISED static void q6_k(const uint8_t *restrict block, ptrdiff_t count, Run *restrict run) {
    (void)count;
    const float scale = f16_at(block + 208);
    for (int g = 0; g < 16; g++) set_group(run, g, scale * (float)(int8_t)block[192 + g], 0);
    int8_t high[RUN];
    bit_pairs(block + 128, high);
    long_nibbles(block, 64, run->codes);
    for (int i = 0; i < RUN; i++) run->codes[i] = (int8_t)(run->codes[i] + 16 * high[i] - 32);
}

static void iq4_xs(const uint8_t *restrict block, ptrdiff_t count, Run *restrict run) {
    (void)count;
    const float scale = f16_at(block);
    for (ptrdiff_t part = 0; part < 8; part++) {
        const int low = (block[4 + part / 2] >> (4 * (part % 2))) & 15;
        const int high = (int)(u16_at(block + 2) >> (2 * part)) & 3;
        set_two_groups(run, part, scale * (float)(low + 16 * high - 32), 0);
        looked_up_nibbles(block + 8 + 16 * part, NON_LINEAR, run->codes + 32 * part);
    }
}

/* Types that are not quantised. */

static void f32(const uint8_t *restrict numbers, ptrdiff_t count, float *restrict weights) {
    memcpy(weights, numbers, (size_t)count * sizeof *weights);
}

VECTORISED static void f16(const uint8_t *restrict numbers, ptrdiff_t count, float *restrict weights) {
    for (ptrdiff_t i = 0; i < count; i++) weights[i] = f16_at(numbers + 2 * i);
}

VECTORISED static void bf16(const uint8_t *restrict numbers, ptrdiff_t count, float *restrict weights) {
    for (ptrdiff_t i = 0; i < count; i++) weights[i] = float_of_bits(u16_at(numbers + 2 * i) << 16);
}

static const Decoder DECODERS[] = {
    {"q4_0", 32, 18, .unpack = q4_0},       {"q4_1", 32, 20, .unpack = q4_1},   {"q5_0", 32, 22, .unpack = q5_0},
    {"q5_1", 32, 24, .unpack = q5_1},       {"q8_0", 32, 34, .unpack = q8_0},   {"iq4_nl", 32, 18, .unpack = iq4_nl},
    {"mxfp4", 32, 17, .unpack = mxfp4},     {"q2_k", 256, 84, .unpack = q2_k},  {"q3_k", 256, 110, .unpack = q3_k},
    {"q4_k", 256, 144, .unpack = q4_k},     {"q5_k", 256, 176, .unpack = q5_k}, {"q6_k", 256, 210, .unpack = q6_k},
    {"iq4_xs", 256, 136, .unpack = iq4_xs}, {"f32", 1, 4, .widen = f32},        {"f16", 1, 2, .widen = f16},
    {"bf16", 1, 2, .widen = bf16},
};

const Decoder *reference_decoder(const char *name) {
    for (size_t i = 0; i < sizeof DECODERS / sizeof *DECODERS; i++) {
        if (strcmp(DECODERS[i].name, name) == 0) return &DECODERS[i];
    }
    return NULL;
}
