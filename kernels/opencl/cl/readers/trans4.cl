// trans4: q, qh and signs [E, words in a row, M], s and sh [E, M, S, bytes], d, m, dm and e [E, blocks in a row, M].
#define TRANSPOSED_ROWS M
#define HAS_READ_BITS
Bits read_bits(READ_PARAMS) {
    const Bits bits = TRANSPOSED_BITS((Index)e * (K / 32) + RUN_BLOCKS * run + j, M, m);
    return bits;
}

#define HAS_STORED
typedef Fields Stored;
Stored read_stored(READ_PARAMS) {
    const uint S = source_blocks_in_row(K);
    const Bits bits = read_bits(PLANES, M, K, e, m, run, j);
    const uint2 scalars = READ_SCALARS(((Index)e * S + source_block(run, j)) * M + m);
    const Stored stored = {bits, scalars, READ_SUB_SCALES(((Index)e * M + m) * S + run)};
    return stored;
}

Block decode_stored(Stored stored, uint j) { return decode_fields(stored, j); }

Block read_block(READ_PARAMS) {
    Block block = decode_stored(read_stored(PLANES, M, K, e, m, run, j), j);  // @block
    return block;
}
