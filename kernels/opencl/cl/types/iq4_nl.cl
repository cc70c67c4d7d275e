// iq4_nl: weight = d * CODEBOOK[code].
#define BLOCKS_PER_SOURCE_BLOCK 1
#define Q_BYTES 16
#define QH_BYTES 0
#define SUB_SCALE_BYTES 0
#define HAS_MIN 0
#define SCALE_PER_HALF 0
#define HAS_CODEBOOK 1
#define CODEBOOK NON_LINEAR_CODEBOOK

#define READ_SCALARS(i) (uint2)(READ_16_BITS(d_plane, i), 0u)
#define READ_SOURCE_LOW(i, j) READ_SPLIT_NIBBLES(i)
#define READ_SOURCE_HIGH(i, j) (uint8)(0u)

Block scaled_block(uint8 codes, float2 scalars, uint4 sub_scales, uint j) {
    const Block block = {codes, scalars.xx, NO_MIN};
    return block;
}
