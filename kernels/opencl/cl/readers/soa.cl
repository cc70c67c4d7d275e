// soa: each field of the source block is a plane [E, M, blocks in a row, bytes]. Codes are in GGUF's order.
#define BLOCKS_LIE_IN_ROWS
Block read_block(READ_PARAMS) {
    const Index at = ((Index)e * M + m) * source_blocks_in_row(K) + source_block(run, j);
#ifdef READ_SOURCE_LOW
    const uint8 codes = signed_codes(READ_SOURCE_LOW(at, j), READ_SOURCE_HIGH(at, j));
#else
    // That order is linear, so the codes are those of a transposed plane with a single row.
    const Bits bits = TRANSPOSED_BITS(at * BLOCKS_PER_SOURCE_BLOCK + j % BLOCKS_PER_SOURCE_BLOCK, 1, 0);
    const uint8 codes = linear_codes(bits);
#endif
    const uint2 scalars = READ_SCALARS(at);
    Block block = scaled_block(codes, DECODE_SCALARS(scalars), READ_SUB_SCALES(at), j);  // @block
    return block;
}
