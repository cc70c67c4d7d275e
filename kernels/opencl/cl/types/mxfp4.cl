// mxfp4: weight = 2^(e - 128) * CODEBOOK[code].
#define BLOCKS_PER_SOURCE_BLOCK 1
#define Q_BYTES 16
#define QH_BYTES 0
#define SUB_SCALE_BYTES 0
#define HAS_MIN 0
#define SCALE_PER_HALF 0
#define HAS_HUGE_SCALES
#define HAS_CODEBOOK 1
#define CODES_ARE_FP4
#define CODEBOOK (uint4)(0x03020100u, 0x0C080604u, 0xFDFEFF00u, 0xF4F8FAFCu)

// The two smallest scales are subnormal.
float exponent_scale(uint e) { return as_float(e < 2 ? 0x00200000u << e : (e - 1) << 23); }

#define READ_SCALARS(i) (uint2)(e_plane[i], 0u)
#define DECODE_SCALARS(fields) (float2)(exponent_scale((fields).x), 0.0f)
#define READ_SOURCE_LOW(i, j) READ_SPLIT_NIBBLES(i)
#define READ_SOURCE_HIGH(i, j) (uint8)(0u)

Block scaled_block(uint8 codes, float2 scalars, uint4 sub_scales, uint j) {
    const Block block = {codes, scalars.xx, NO_MIN};
    return block;
}
