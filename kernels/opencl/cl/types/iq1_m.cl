// iq1_m: weight = d * (2s + 1) * (GRID[index] + sign / 8), with an eleven-bit index for each 8 weights.
// Each 8 weights have a nibble of `qh`: the top three bits of their index, and the sign.
// Each 16 bits of `s` have a three-bit s for each of four runs of 16 weights, and then a nibble of d.
#define BLOCKS_PER_SOURCE_BLOCK 8
#define Q_BYTES 4
#define QH_BYTES 2
#define SUB_SCALE_BYTES 8
#define HAS_MIN 0
#define HAS_DELTAS
#define SCALE_PER_HALF 1

#define READ_SCALARS(i) (uint2)(0u)

uint8 linear_codes(Bits bits) {
    const uint4 nibbles = four_numbers(bits.qh.x, 4);
    return with_deltas(grid_entries(four_numbers(bits.q.x, 8) | (nibbles & 7u) << 8), nibbles >> 3);
}

Block scaled_block(uint8 codes, float2 scalars, uint4 sub_scales, uint j) {
    const uint2 bytes_of_d = (sub_scales.xy >> 12 & 0xFu) | (sub_scales.xy >> 24 & 0xF0u);
    const float d = from_half(bytes_of_d.x | bytes_of_d.y << 8);
    const uint six_bits = nth(sub_scales, j / 4) >> (j / 2 % 2 * 16 + j % 2 * 6);
    const Block block = {codes, 0.125f * d * odd_factors(four_numbers(six_bits, 3).xy), NO_MIN};
    return block;
}
