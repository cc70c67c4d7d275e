// tiled: q [T, S, 8, 64, 4], qh [T, S, 4, 64, 4], s [T, S, 64, bytes], d and dm [T, S, 64].
Index super_block_of(uint K, uint m, uint run) { return (Index)(m / 64) * source_blocks_in_row(K) + run; }

#define HAS_READ_BITS
Bits read_bits(READ_PARAMS) {
    const Index super_block = super_block_of(K, m, run);
    const uint row = m % 64;
    Bits bits = {((global const uint4 *)q_plane)[(super_block * 8 + j) * 64 + row], (uint2)(0u), 0u};
#if QH_BYTES
    const uint4 two_blocks = ((global const uint4 *)qh_plane)[(super_block * 4 + j / 2) * 64 + row];
    bits.qh = j % 2 ? two_blocks.hi : two_blocks.lo;
#endif
    return bits;
}

Block read_block(READ_PARAMS) {
    const uint8 codes = linear_codes(read_bits(PLANES, M, K, e, m, run, j));
    const Index scales_at = super_block_of(K, m, run) * 64 + m % 64;
    Block block = scaled_block(codes, READ_SCALARS(scales_at), READ_SUB_SCALES(scales_at), j);  // @block
    return block;
}
