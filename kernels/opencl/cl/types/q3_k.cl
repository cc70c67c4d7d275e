// q3_k: weight = d * (s - 32) * (code - 4), with a six-bit s for each 16 weights.
#define BLOCKS_PER_SOURCE_BLOCK 8
#define Q_BYTES 8
#define QH_BYTES 4
#define SUB_SCALE_BYTES 12
#define HAS_MIN 0
#define SCALE_PER_HALF 1
#define HAS_CODEBOOK 0
#define ZERO_CODE 4

#define READ_SCALARS(i) (uint2)(READ_16_BITS(d_plane, i), 0u)
#define READ_SOURCE_LOW(i, j) READ_SPLIT_PAIRS(q_plane, i, j)
#define READ_SOURCE_HIGH(i, j) ((READ_32_BYTES(qh_plane, i) >> (j) & 0x01010101u) << 2)

Block scaled_block(uint8 codes, float2 scalars, uint4 sub_scales, uint j) {
    // Four scales, for two blocks: one of the first two words has their nibbles, and the third their top bits.
    const uint nibbles = (j & 2 ? sub_scales.y : sub_scales.x) >> (j / 4 * 4) & 0x0F0F0F0Fu;
    const uint four = nibbles | (sub_scales.z >> (j / 2 * 2) & 0x03030303u) << 4;
    const uint2 two = (uint2)(four >> (j % 2 * 16)) >> (uint2)(0, 8) & 0xFFu;
    const Block block = {codes, scalars.x * convert_float2(as_int2(two) - 32), NO_MIN};
    return block;
}
