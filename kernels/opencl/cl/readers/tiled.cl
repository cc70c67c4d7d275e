// tiled: q [T, S, 8, 64, 4], qh [T, S, 4, 64, 4], s [T, S, 64, bytes], d and dm [T, S, 64].
Index super_block_of(uint K, uint m, uint run) { return (Index)(m / 64) * source_blocks_in_row(K) + run; }

#define HAS_READ_BITS
Bits read_bits(READ_PARAMS) {
    const Index super_block = super_block_of(K, m, run);
    const uint row = m % 64;
    global const uint4 *q = (global const uint4 *)q_plane + (super_block * 8 * 64 + row);
    Bits bits = {q[j * 64], (uint2)(0u), 0u};
#if QH_BYTES
    global const uint4 *qh = (global const uint4 *)qh_plane + (super_block * 4 * 64 + row);
    const uint4 two_blocks = qh[j / 2 * 64];
    bits.qh = j % 2 ? two_blocks.hi : two_blocks.lo;
#endif
    return bits;
}

#define HAS_STORED
typedef Fields Stored;
Stored read_stored(READ_PARAMS) {
    const Index scales_at = super_block_of(K, m, run) * 64 + m % 64;
    const Stored stored = {read_bits(PLANES, M, K, e, m, run, j), READ_SCALARS(scales_at), READ_SUB_SCALES(scales_at)};
    return stored;
}

Block decode_stored(Stored stored, uint j) { return decode_fields(stored, j); }

Block read_block(READ_PARAMS) {
    Block block = decode_stored(read_stored(PLANES, M, K, e, m, run, j), j);  // @block
    return block;
}
