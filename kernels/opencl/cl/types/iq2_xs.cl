// iq2_xs: weight = d * (2s + 1) / 8 * sign * GRID[index], with a nibble s for each 16 weights.
// Each 8 weights have 16 bits of `q`: a nine-bit index, and then seven signs.
#define BLOCKS_PER_SOURCE_BLOCK 8
#define Q_BYTES 8
#define QH_BYTES 0
#define SUB_SCALE_BYTES 8
#define HAS_MIN 0
#define SCALE_PER_HALF 1

#define READ_SCALARS(i) (uint2)(READ_16_BITS(d_plane, i), 0u)

uint8 linear_codes(Bits bits) {
    const uint4 sixteens = bits.q.xxyy >> (uint4)(0, 16, 0, 16);
    return with_signs(grid_entries(sixteens & 0x1FFu), completed_signs(sixteens >> 9 & 0x7Fu));
}

Block scaled_block(uint8 codes, float2 scalars, uint4 sub_scales, uint j) {
    const Block block = {codes, 0.125f * scalars.x * odd_factors(nibbles_of_byte(sub_scales, j)), NO_MIN};
    return block;
}
