// What every reader returns, and what a type's decoder builds on.
//
// A decoder, such as q4_k.cl, says all that the readers and the products know of a type:
//   BLOCKS_PER_SOURCE_BLOCK   how many blocks of 32 weights one of GGUF's blocks holds
//   Q_BYTES, QH_BYTES         a block's share of the fields `q` and `qh`
//   HAS_SIGNS                 defined only if a block has a word of the field `signs`
//   SUB_SCALE_BYTES           of a source block, in the field `s` and then in `sh`
//   HAS_MIN                   whether Block.min can be other than zero
//   MIN_CODE                  defined only if the min is always this many times the scale
//   SCALE_PER_HALF            whether the two halves of a block can differ in scale, and in min
//   HAS_HUGE_SCALES           defined only if a scale can be near the top of f32's range
//   READ_SCALARS(i)           the bits of up to two scale fields of source block i, from planes with the fields' names
//   DECODE_SCALARS(fields)    their values; defined only if they are not an f16 each
//   scaled_block              a Block, from its codes and the source's scales
// Where each weight has a code of its own, with its low bits in `q` and its high bits in `qh`:
//   HAS_CODEBOOK              whether a code stands for an entry of CODEBOOK, sixteen signed bytes
//   CODES_ARE_FP4             defined only if those are twice the floats of a sign, two bits of exponent and one more
//   ZERO_CODE                 otherwise, what is taken from a code to make its signed byte
//   READ_SOURCE_LOW(i, j), READ_SOURCE_HIGH(i, j)
//                             the bits of block j of source block i, from planes in GGUF's order, each in its byte;
//                             not defined if that order is linear
// Where several weights share an index into a grid (see grid.cl):
//   linear_codes              a block's signed bytes, from its Bits; codes.cl has this for the other types
//   HAS_DELTAS                defined only if the weights of an entry move up or down together, by 1/8
//   SUB_SCALE_IN(bits)        defined only if the block's sub-scale lies among those, and not in a field `s`

// 32 weights: weight i is scale[i / 16] * (signed byte i of codes) - min[i / 16].
typedef struct {
    uint8 codes;
    float2 scale;
    float2 min;
} Block;
#define NO_MIN (float2)(0.0f)
#define MIN_PER_HALF (HAS_MIN && SCALE_PER_HALF)

// A block's share of each field of codes, in linear order and from the lowest bit on. What lies above it is undefined.
typedef struct {
    uint4 q;
    uint2 qh;
    uint signs;
} Bits;

#define NON_LINEAR_CODEBOOK (uint4)(0xBFAD9881u, 0xF6EADDCFu, 0x26190D01u, 0x71594535u)

uint nth(uint4 words, uint i) { return i & 2 ? (i & 1 ? words.w : words.z) : (i & 1 ? words.y : words.x); }

// The finite f16 in a word's low half. Not vload_half: the embedded profile lets that flush subnormals, and nearly all
// real q6_k scales are such.
float from_half(uint word) {
#ifdef DOT_PTX
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((ushort)word));
    return value;
#else
    const uint size = word & 0x7FFFu;
    const uint bits = size < 0x400u ? as_uint((float)size * 0x1p-24f) : (size << 13) + (112u << 23);
    return as_float(bits | (word & 0x8000u) << 16);
#endif
}

#define READ_16_BITS(plane, i) ((global const ushort *)plane)[i]
#define READ_HALF(plane, i) from_half(READ_16_BITS(plane, i))
#define READ_WORD(plane, i) ((global const uint *)plane)[i]
#define READ_32_BYTES(plane, i) ((global const uint8 *)plane)[i]

// The order of most types with blocks of 32: byte i holds weights i and i + 16.
uint8 split_nibbles(uint4 q) { return (uint8)(q, q >> 4) & 0x0F0F0F0Fu; }
#define READ_SPLIT_NIBBLES(i) split_nibbles(((global const uint4 *)q_plane)[i])

// One linear bit for each weight, moved to bit `place` of its byte. The product has no overlapping terms.
uint8 spread_bits(uint bits, uint place) {
    const uint8 fours = (uint8)(bits) >> (uint8)(0, 4, 8, 12, 16, 20, 24, 28) & 0xFu;
    return fours * (0x00204081u << place) & 0x01010101u << place;
}

// The same for two bits, which go to that bit and the next.
uint8 spread_pairs(uint2 bits, uint place) {
    const uint8 fours = bits.s00001111 >> (uint8)(0, 8, 16, 24, 0, 8, 16, 24) & 0xFFu;
    return (fours * 0x1001u & 0x000F000Fu) * (0x41u << place) & 0x03030303u << place;
}

// Two bits of each weight of block j, where each of 32 bytes holds those of four blocks. `i` counts runs of 256.
#define READ_SPLIT_PAIRS(plane, i, j) (READ_32_BYTES(plane, (i) * 2 + (j) / 4) >> ((j) % 4 * 2) & 0x03030303u)

// Entry j of the eight six-bit scales and mins that twelve bytes hold: (scale, min).
float2 six_bit_factors(uint4 s, uint j) {
    const uint2 first_four = s.xy & 0x3F3F3F3Fu;
    const uint2 last_four = ((uint2)(s.z, s.z >> 4) & 0x0F0F0F0Fu) | (s.xy >> 2 & 0x30303030u);
    const uint2 four = bitselect(first_four, last_four, (uint2)(-(j / 4)));  // all ones from j = 4 on
    return convert_float2(four >> (j % 4 * 8) & 0xFFu);
}

// Weights 0 to 15 of a block, or for `side` 1 weights 16 to 31.
float16 half_block_weights(Block block, uint side) {
    const uint4 words = side ? block.codes.hi : block.codes.lo;
    const uint16 to_top_byte = (uint16)(24, 16, 8, 0, 24, 16, 8, 0, 24, 16, 8, 0, 24, 16, 8, 0);
    const int16 codes = as_int16(words.s0000111122223333 << to_top_byte) >> 24;
    const float scale = side ? block.scale.y : block.scale.x;
    return scale * convert_float16(codes) - (side ? block.min.y : block.min.x);
}
