// iq2_s: weight = d * (2s + 1) / 8 * sign * GRID[index].
// Each 8 weights have a ten-bit index, and each 16 a nibble s.
#define BLOCKS_PER_SOURCE_BLOCK 8
#define Q_BYTES 4
#define QH_BYTES 1
#define HAS_SIGNS
#define SUB_SCALE_BYTES 8
#define HAS_MIN 0
#define SCALE_PER_HALF 1

#define READ_SCALARS(i) (uint2)(READ_16_BITS(d_plane, i), 0u)

uint8 linear_codes(Bits bits) {
    const uint4 indices = four_numbers(bits.q.x, 8) | four_numbers(bits.qh.x, 2) << 8;
    return with_signs(grid_entries(indices), bits.signs);
}

Block scaled_block(uint8 codes, float2 scalars, uint4 sub_scales, uint j) {
    const Block block = {codes, 0.125f * scalars.x * odd_factors(nibbles_of_byte(sub_scales, j)), NO_MIN};
    return block;
}
