// trans4: q, qh and signs [E, words in a row, M], s and sh [E, M, S, bytes], d, m, dm and e [E, blocks in a row, M].
#define TRANSPOSED_ROWS M
#define HAS_READ_BITS
Bits read_bits(READ_PARAMS) {
    const Bits bits = TRANSPOSED_BITS((Index)e * (K / 32) + RUN_BLOCKS * run + j, M, m);
    return bits;
}

Block read_block(READ_PARAMS) {
    const uint S = source_blocks_in_row(K);
    const Bits bits = read_bits(PLANES, M, K, e, m, run, j);
    const uint8 codes = linear_codes(bits);
    const float2 scalars = READ_SCALARS(((Index)e * S + source_block(run, j)) * M + m);
    const uint4 sub_scales = READ_SUB_SCALES(((Index)e * M + m) * S + run);
    Block block = scaled_block(codes, scalars, sub_scales, j);  // @block
    return block;
}
