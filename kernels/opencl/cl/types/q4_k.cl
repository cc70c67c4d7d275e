// q4_k: weight = d * sc * code - dm * mn, with a six-bit sc and mn for each 32 weights.
#define BLOCKS_PER_SOURCE_BLOCK 8
#define Q_BYTES 16
#define QH_BYTES 0
#define SUB_SCALE_BYTES 12
#define HAS_MIN 1
#define SCALE_PER_HALF 0
#define HAS_CODEBOOK 0
#define ZERO_CODE 0

#define READ_SCALARS(i) (uint2)(READ_16_BITS(d_plane, i), READ_16_BITS(dm_plane, i))
#define READ_SOURCE_LOW(i, j) (READ_32_BYTES(q_plane, (i) * 4 + (j) / 2) >> ((j) % 2 * 4) & 0x0F0F0F0Fu)
#define READ_SOURCE_HIGH(i, j) (uint8)(0u)

Block scaled_block(uint8 codes, float2 scalars, uint4 sub_scales, uint j) {
    const float2 scale_and_min = scalars * six_bit_factors(sub_scales, j);
    const Block block = {codes, scale_and_min.xx, scale_and_min.yy};
    return block;
}
