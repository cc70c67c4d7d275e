// q6_k: weight = d * s * (code - 32), with a signed byte s for each 16 weights.
#define BLOCKS_PER_SOURCE_BLOCK 8
#define Q_BYTES 16
#define QH_BYTES 8
#define SUB_SCALE_BYTES 16
#define HAS_MIN 0
#define SCALE_PER_HALF 1
#define HAS_CODEBOOK 0
#define ZERO_CODE 32

#define READ_SCALARS(i) (uint2)(READ_16_BITS(d_plane, i), 0u)
#define READ_SOURCE_LOW(i, j) (READ_32_BYTES(q_plane, (i) * 4 + (j) / 4 * 2 + (j) % 2) >> (((j) & 2) * 2) & 0x0F0F0F0Fu)
#define READ_SOURCE_HIGH(i, j) (READ_SPLIT_PAIRS(qh_plane, i, j) << 4)

Block scaled_block(uint8 codes, float2 scalars, uint4 sub_scales, uint j) {
    const uint pair = nth(sub_scales, j / 2) >> (j % 2 * 16);
    const int2 factors = as_int2((uint2)(pair << 24, pair << 16)) >> 24;
    const Block block = {codes, scalars.x * convert_float2(factors), NO_MIN};
    return block;
}
