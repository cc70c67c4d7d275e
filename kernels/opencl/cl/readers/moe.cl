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

#define HAS_STORED
typedef struct {
#ifdef HAS_READ_BITS
    Bits bits;
#else
    uint8 codes;
#endif
    uint4 scales, mins;  // the block's in x; where rows are whole runs, those of four and of eight blocks
} Stored;

Stored read_stored(READ_PARAMS) {
    const uint rows = ceil_div(M, 64) * 64, B = K / 32, b = RUN_BLOCKS * run + j;
    const Index row = (Index)e * rows + m;
    Stored stored;

#ifdef HAS_READ_BITS
    stored.bits = read_bits(PLANES, M, K, e, m, run, j);
#elif defined(CODE_IMAGE)
    stored.codes = (uint8)(READ_LOW_WORDS((row * B + b) * 8, 1), READ_LOW_WORDS((row * B + b) * 8 + 4, 1));
#else
    stored.codes = READ_32_BYTES(q_plane, row * B + b);
#endif

    stored.mins = 0u;
#if BLOCKS_PER_SOURCE_BLOCK == RUN_BLOCKS
    // Neighbouring rows' scales lie far apart, so fetch them in wide loads. A row of whole runs is aligned for those.
    const Index run_at = row * (B / RUN_BLOCKS) + run;
    stored.scales = ((global const uint4 *)scale_plane)[2 * run_at + j / 4];
#if HAS_MIN
    stored.mins = ((global const uint4 *)min_plane)[run_at];
#endif
#else
    stored.scales = READ_WORD(scale_plane, row * B + b);
#if HAS_MIN
    stored.mins = (uint)READ_16_BITS(min_plane, row * B + b);
#endif
#endif
    return stored;
}

Block decode_stored(Stored stored, uint j) {
    const uint place = BLOCKS_PER_SOURCE_BLOCK == RUN_BLOCKS ? j : 0;
    const uint scale_bits = nth(stored.scales, place % 4), min_bits = nth(stored.mins, place / 2) >> (place % 2 * 16);
    Block block;
#ifdef HAS_READ_BITS
    block.codes = linear_codes(stored.bits);
#else
    block.codes = stored.codes;
#endif
    block.scale = (float2)(from_half(scale_bits), from_half(scale_bits >> 16));
    block.min = HAS_MIN ? from_half(min_bits) : 0.0f;
    return block;
}

Block read_block(READ_PARAMS) {
    Block block = decode_stored(read_stored(PLANES, M, K, e, m, run, j), j);  // @block
    return block;
}
