// iq1_s: weight = d * (2s + 1) * (GRID[index] + sign / 8), with an eleven-bit index for each 8 weights.
// A block has 16 bits of `qh`: the top three bits of each index, three bits of s, and the sign.
#define BLOCKS_PER_SOURCE_BLOCK 8
#define Q_BYTES 4
#define QH_BYTES 2
#define SUB_SCALE_BYTES 0
#define HAS_MIN 0
#define HAS_DELTAS
#define SCALE_PER_HALF 0

#define READ_SCALARS(i) (uint2)(READ_16_BITS(d_plane, i), 0u)
#define SUB_SCALE_IN(bits) (bits.qh.x >> 12 & 7u)

uint8 linear_codes(Bits bits) {
    const uint4 indices = four_numbers(bits.q.x, 8) | four_numbers(bits.qh.x, 3) << 8;
    return with_deltas(grid_entries(indices), bits.qh.x >> 15 & 1u);
}

Block scaled_block(uint8 codes, float2 scalars, uint4 sub_scales, uint j) {
    const Block block = {codes, 0.125f * scalars.x * odd_factors(sub_scales.xx), NO_MIN};
    return block;
}
