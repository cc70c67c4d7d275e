// iq3_xxs: weight = d * (2s + 1) / 4 * sign * GRID[index], with a byte of index for each 4 weights.
// A word of `signs` has seven signs for each 8 weights, and then s.
#define BLOCKS_PER_SOURCE_BLOCK 8
#define Q_BYTES 8
#define QH_BYTES 0
#define HAS_SIGNS
#define SUB_SCALE_BYTES 0
#define HAS_MIN 0
#define SCALE_PER_HALF 0

#define READ_SCALARS(i) (uint2)(READ_16_BITS(d_plane, i), 0u)
#define SUB_SCALE_IN(bits) (bits.signs >> 28)

uint8 linear_codes(Bits bits) {
    const uint signs = completed_signs(four_numbers(bits.signs, 7));
    return with_signs(grid_entries(eight_bytes(bits.q.xy)), signs);
}

Block scaled_block(uint8 codes, float2 scalars, uint4 sub_scales, uint j) {
    const Block block = {codes, 0.25f * scalars.x * odd_factors(sub_scales.xx), NO_MIN};
    return block;
}
