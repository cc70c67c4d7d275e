// iq4_xs: weight = d * (s - 32) * CODEBOOK[code], with a six-bit s for each 32 weights.
#define BLOCKS_PER_SOURCE_BLOCK 8
#define Q_BYTES 16
#define QH_BYTES 0
#define SUB_SCALE_BYTES 6
#define HAS_MIN 0
#define SCALE_PER_HALF 0
#define HAS_CODEBOOK 1
#define CODEBOOK NON_LINEAR_CODEBOOK

#define READ_SCALARS(i) (uint2)(READ_16_BITS(d_plane, i), 0u)
#define READ_SOURCE_LOW(i, j) READ_SPLIT_NIBBLES((i) * 8 + (j))
#define READ_SOURCE_HIGH(i, j) (uint8)(0u)

Block scaled_block(uint8 codes, float2 scalars, uint4 sub_scales, uint j) {
    const int factor = (sub_scales.x >> (4 * j) & 0xFu) | (sub_scales.y >> (2 * j) & 3u) << 4;
    const Block block = {codes, scalars.xx * (float)(factor - 32), NO_MIN};
    return block;
}
