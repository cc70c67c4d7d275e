// tiled: q [T, S, 8, 64, 4], qh [T, S, 4, 64, 4], s [T, S, 64, bytes], d and dm [T, S, 64].
Block read_block(READ_PARAMS) {
    const Index super_block = (Index)(m / 64) * source_blocks_in_row(K) + run;
    const uint row = m % 64;
    const uint4 q = ((global const uint4 *)q_plane)[(super_block * 8 + j) * 64 + row];
    uint2 qh = 0u;
#if QH_BYTES
    const uint4 two_blocks = ((global const uint4 *)qh_plane)[(super_block * 4 + j / 2) * 64 + row];
    qh = j % 2 ? two_blocks.hi : two_blocks.lo;
#endif
    const Index scales_at = super_block * 64 + row;
    const Bits bits = {q, qh, 0u};
    Block block = scaled_block(linear_codes(bits), READ_SCALARS(scales_at), READ_SUB_SCALES(scales_at), j);  // @block
    return block;
}
