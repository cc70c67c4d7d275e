// Decodes a lopsided type in f32, and rounds only the result: weight = bf16((scale * code - min) * DITHER).
//
// A code at bit p of an f32 is code * 2^(p - 149), if it ends below bit 24. With p from 12 up, the largest scale can
// still make up for all of that but WEIGHT_UNIT.
#if IS_LOPSIDED

#define WEIGHT_UNIT 0x1p32f
#define UNIT_AT_BIT_12 0x1p105f
#define UNIT_AT_BIT_16 0x1p101f
#define UNIT_AT_BIT_20 0x1p97f

uint4 bytes_at_bit_16(uint bytes) {
    return (uint4)(choose_bytes(bytes, 0u, 0x4044), choose_bytes(bytes, 0u, 0x4144), choose_bytes(bytes, 0u, 0x4244),
                   choose_bytes(bytes, 0u, 0x4344));
}

// `eight_codes` gives codes 8i to 8i + 7, plus BIAS. Times CODE_UNITS, they are the codes over WEIGHT_UNIT.
#if TAKES_BITS && Q_BYTES == 8
// A byte's four codes stay where they are in it, at bits 16, 18, 20 and 22.
#define FOUR_UNITS (UNIT_AT_BIT_16 * (float4)(1.0f, 0x1p-2f, 0x1p-4f, 0x1p-6f))
#define CODE_UNITS (float8)(FOUR_UNITS, FOUR_UNITS)
uint8 eight_codes(Fetched fetched, uint i) {
    const uint4 four_bytes = bytes_at_bit_16(nth(fetched.bits.q, i / 2));
    const uint2 bytes = i % 2 ? four_bytes.hi : four_bytes.lo;
    const uint4 masks = (uint4)(0x30000, 0xC0000, 0x300000, 0xC00000);
    return (uint8)(bytes.x & masks, bytes.y & masks);
}
#elif TAKES_BITS && !HAS_CODEBOOK
//   bit        28  24  20  16  12   8   4   0
//   q << 12     4   3  [2] [1] [0]  .   .   .
//   q           7   6  [5] [4] [3]  2   1   0
//   q >> 8      .   .  [7] [6]  5   4   3   2
#define THREE_UNITS UNIT_AT_BIT_12, UNIT_AT_BIT_16, UNIT_AT_BIT_20
#define CODE_UNITS (float8)(THREE_UNITS, THREE_UNITS, UNIT_AT_BIT_16, UNIT_AT_BIT_20)
uint8 eight_codes(Fetched fetched, uint i) {
    const uint q = nth(fetched.bits.q, i), up = q << 12, down = q >> 8;
    const uint8 masks = (uint8)(0xF000, 0xF0000, 0xF00000, 0xF000, 0xF0000, 0xF00000, 0xF0000, 0xF00000);
    return (uint8)(up, up, up, q, q, q, down, down) & masks;
}
#else
#define CODE_UNITS UNIT_AT_BIT_16

#if TAKES_BITS
// For the four low nibbles. The codebook's first half is negative. Sizes are looked up in both halves, and for a nibble
// with its top bit set `choose_bytes` gives zero.
uint biased_entries(uint nibbles) {
    const uint4 table = CODEBOOK;
    const uint2 sizes = ~table.xy + 0x01010101u;
    const uint if_positive = choose_bytes(table.z, table.w, nibbles ^ 0x8888u);
    return BIAS * 0x01010101u - choose_bytes(sizes.x, sizes.y, nibbles) + if_positive;
}
#endif

uint8 eight_codes(Fetched fetched, uint i) {
#if TAKES_BITS
    const uint q = nth(fetched.bits.q, i);
    const uint2 bytes = (uint2)(biased_entries(q), biased_entries(q >> 16));
#else
    const uint2 bytes = biased_bytes(fetched.block, i);
#endif
    return (uint8)(bytes_at_bit_16(bytes.x), bytes_at_bit_16(bytes.y));
}
#endif

// With codes of under four bits, many of a block's weights are equal, and would all round the same way. These factors
// spread them over about a last place of bf16, so that their mean stays right.
#if Q_BYTES < 16
#define DITHER (1.0f + (float8)(-7, 7, -1, 1, -5, 5, -3, 3) * 0x1p-12f)
#else
#define DITHER 1.0f
#endif

Eight eight_weights(Fetched fetched, uint i) {
    const float2 terms = scale_and_min(fetched.block, i);
    const float offset = HAS_MIN ? terms.y * (-1.0f / WEIGHT_UNIT) : terms.x * (-BIAS / WEIGHT_UNIT);
    const float8 weights = fma(as_float8(eight_codes(fetched, i)), terms.x * CODE_UNITS, offset);
    return eight_in_bf16(weights * DITHER);
}

#endif
