// q2_k: weight = d * sc * code - dm * mn, with a byte of four-bit sc and mn for each 16 weights.
#define BLOCKS_PER_SOURCE_BLOCK 8
#define Q_BYTES 8
#define QH_BYTES 0
#define SUB_SCALE_BYTES 16
#define HAS_MIN 1
#define SCALE_PER_HALF 1
#define HAS_CODEBOOK 0
#define ZERO_CODE 0

// d and dm lie side by side, in one plane.
#define READ_SCALARS(i) (uint2)(READ_WORD(d_plane, i), 0u)
#define DECODE_SCALARS(fields) (float2)(from_half((fields).x), from_half((fields).x >> 16))
#define READ_SOURCE_LOW(i, j) READ_SPLIT_PAIRS(q_plane, i, j)
#define READ_SOURCE_HIGH(i, j) (uint8)(0u)

Block scaled_block(uint8 codes, float2 scalars, uint4 sub_scales, uint j) {
    const uint pair = nth(sub_scales, j / 2) >> (j % 2 * 16);
    const uint2 bytes = (uint2)(pair, pair >> 8);
    const float2 scale = scalars.x * convert_float2(bytes & 0xFu);
    const Block block = {codes, scale, scalars.y * convert_float2(bytes >> 4 & 0xFu)};
    return block;
}
