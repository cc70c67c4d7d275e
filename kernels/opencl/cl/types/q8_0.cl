// q8_0: weight = d * code, where the code is a signed byte.
#define BLOCKS_PER_SOURCE_BLOCK 1
#define Q_BYTES 32
#define QH_BYTES 0
#define SUB_SCALE_BYTES 0
#define HAS_MIN 0
#define SCALE_PER_HALF 0
#define HAS_CODEBOOK 0
#define ZERO_CODE 0

#define READ_SCALARS(i) (uint2)(READ_16_BITS(d_plane, i), 0u)
#define READ_SOURCE_LOW(i, j) READ_32_BYTES(q_plane, i)
#define READ_SOURCE_HIGH(i, j) (uint8)(0u)

Block scaled_block(uint8 codes, float2 scalars, uint4 sub_scales, uint j) {
    const Block block = {codes, scalars.xx, NO_MIN};
    return block;
}
