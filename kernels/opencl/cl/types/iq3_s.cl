// iq3_s: weight = d * (2s + 1) * sign * GRID[index].
// Each 4 weights have a nine-bit index, and each 32 a nibble s.
#define BLOCKS_PER_SOURCE_BLOCK 8
#define Q_BYTES 8
#define QH_BYTES 1
#define HAS_SIGNS
#define SUB_SCALE_BYTES 4
#define HAS_MIN 0
#define SCALE_PER_HALF 0

#define READ_SCALARS(i) (uint2)(READ_16_BITS(d_plane, i), 0u)

uint8 linear_codes(Bits bits) {
    const uint8 ninth_bits = (uint8)(bits.qh.x) >> (uint8)(0, 1, 2, 3, 4, 5, 6, 7) & 1u;
    return with_signs(grid_entries(eight_bytes(bits.q.xy) | ninth_bits << 8), bits.signs);
}

Block scaled_block(uint8 codes, float2 scalars, uint4 sub_scales, uint j) {
    const Block block = {codes, scalars.x * odd_factors(sub_scales.xx >> (4 * j) & 0xFu), NO_MIN};
    return block;
}
