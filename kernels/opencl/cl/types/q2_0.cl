// q2_0: weight = d * (code - 1).
#define BLOCKS_PER_SOURCE_BLOCK 2
#define Q_BYTES 8
#define QH_BYTES 0
#define SUB_SCALE_BYTES 0
#define HAS_MIN 0
#define SCALE_PER_HALF 0
#define HAS_CODEBOOK 0
#define ZERO_CODE 1

#define READ_SCALARS(i) (uint2)(READ_16_BITS(d_plane, i), 0u)

Block scaled_block(uint8 codes, float2 scalars, uint4 sub_scales, uint j) {
    const Block block = {codes, scalars.xx, NO_MIN};
    return block;
}
