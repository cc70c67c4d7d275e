// moe: q [E, K/8, M] or int8 [E, M, K], qh [E, B or K/16, M], scale [E, M, B, 2], min [E, M, B]. M is padded.
#if Q_PLANE_ITEM_BYTES != 4
#define BLOCKS_LIE_IN_ROWS
#else
#define TRANSPOSED_ROWS (ceil_div(M, 64) * 64)
#define HAS_READ_BITS
Bits read_bits(READ_PARAMS) {
    const Bits bits = TRANSPOSED_BITS((Index)e * (K / 32) + RUN_BLOCKS * run + j, TRANSPOSED_ROWS, m);
    return bits;
}
#endif

Block read_block(READ_PARAMS) {
    const uint rows = ceil_div(M, 64) * 64, B = K / 32, b = RUN_BLOCKS * run + j;
    const Index row = (Index)e * rows + m;
    Block block;

#if Q_PLANE_ITEM_BYTES == 4
    block.codes = linear_codes(read_bits(PLANES, M, K, e, m, run, j));
#elif defined(CODE_IMAGE)
    block.codes = (uint8)(READ_LOW_WORDS((row * B + b) * 8, 1), READ_LOW_WORDS((row * B + b) * 8 + 4, 1));
#else
    block.codes = READ_32_BYTES(q_plane, row * B + b);
#endif

    uint min_bits = 0;
#if BLOCKS_PER_SOURCE_BLOCK == RUN_BLOCKS
    // Neighbouring rows' scales lie far apart, so fetch them in wide loads. A row of whole runs is aligned for those.
    const Index run_at = row * (B / RUN_BLOCKS) + run;
    const uint scale_bits = nth(((global const uint4 *)scale_plane)[2 * run_at + j / 4], j % 4);
#if HAS_MIN
    min_bits = nth(((global const uint4 *)min_plane)[run_at], j / 2) >> (j % 2 * 16);
#endif
#else
    const uint scale_bits = ((global const uint *)scale_plane)[row * B + b];
#if HAS_MIN
    min_bits = ((global const ushort *)min_plane)[row * B + b];
#endif
#endif
    block.scale = (float2)(from_half(scale_bits), from_half(scale_bits >> 16));
    block.min = HAS_MIN ? from_half(min_bits) : 0.0f;  // @block
    return block;
}
