// q1_0: weight = d if its bit is set, and else -d.
#define BLOCKS_PER_SOURCE_BLOCK 4
#define Q_BYTES 4
#define QH_BYTES 0
#define SUB_SCALE_BYTES 0
#define HAS_MIN 0
#define SCALE_PER_HALF 0
#define HAS_CODEBOOK 0
#define ZERO_CODE 0

#define READ_SCALARS(i) (uint2)(READ_16_BITS(d_plane, i), 0u)

Block scaled_block(uint8 codes, float2 scalars, uint4 sub_scales, uint j) {
    const Block block = {~(codes * 0xFEu), scalars.xx, NO_MIN};  // the bytes 1 and 0 become 1 and -1
    return block;
}
