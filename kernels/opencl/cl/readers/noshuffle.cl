// noshuffle: q, qh and signs [elements in a row, M], d, m and dm [blocks in a row, M]. One expert.
// The axes of `s` differ by type: READ_NOSHUFFLE_SUB_SCALES comes from the file in noshuffle/ that the catalogue names.

// Element i of row m; then eight such elements.
#define DOWN(plane, i) (uint)plane[(Index)(i) * M + m]
#define EIGHT_DOWN(plane, i)                                                            \
    (uint8)(DOWN(plane, i), DOWN(plane, i + 1), DOWN(plane, i + 2), DOWN(plane, i + 3), \
            DOWN(plane, i + 4), DOWN(plane, i + 5), DOWN(plane, i + 6), DOWN(plane, i + 7))

// Bytes 2i and 2i + 1 of row m, then word i, from as many elements as they take.
#define PAIR_DOWN(plane, i) \
    (sizeof(*plane) == 2 ? DOWN(plane, i) : DOWN(plane, 2 * (i)) | DOWN(plane, 2 * (i) + 1) << 8)
#define WORD_DOWN(plane, i) \
    (sizeof(*plane) == 4 ? DOWN(plane, i) : PAIR_DOWN(plane, 2 * (i)) | PAIR_DOWN(plane, 2 * (i) + 1) << 16)

Bits noshuffle_bits(PLANE_PARAMS, uint M, uint m, uint b) {
    Bits bits = {(uint4)(0u), (uint2)(0u), 0u};
#if Q_BYTES == 16
    const uint8 fours = EIGHT_DOWN(q_plane, 8 * b);  // four codes in each
    bits.q = fours.even | fours.odd << 16;
#elif Q_BYTES == 8
    bits.q.xy = (uint2)(WORD_DOWN(q_plane, 2 * b), WORD_DOWN(q_plane, 2 * b + 1));
#elif Q_BYTES == 4
    bits.q.x = WORD_DOWN(q_plane, b);
#endif
#if QH_BYTES == 8
    bits.qh = (uint2)(WORD_DOWN(qh_plane, 2 * b), WORD_DOWN(qh_plane, 2 * b + 1));
#elif QH_BYTES == 4
    bits.qh.x = WORD_DOWN(qh_plane, b);
#elif QH_BYTES == 2
    bits.qh.x = PAIR_DOWN(qh_plane, b);
#elif QH_BYTES == 1
    bits.qh.x = DOWN(qh_plane, b);
#endif
#ifdef HAS_SIGNS
    bits.signs = WORD_DOWN(signs_plane, b);
#endif
    return bits;
}

Block read_block(READ_PARAMS) {
    const uint b = RUN_BLOCKS * run + j;
#if Q_BYTES == 32
    const uint8 codes = EIGHT_DOWN(q_plane, 8 * b);
#else
    const Bits bits = noshuffle_bits(PLANES, M, m, b);
    const uint8 codes = linear_codes(bits);
#endif
#if SUB_SCALE_BYTES
    const uint4 sub_scales = READ_NOSHUFFLE_SUB_SCALES;
#else
    const uint4 sub_scales = READ_SUB_SCALES(0);
#endif
    const uint2 scalars = READ_SCALARS((Index)source_block(run, j) * M + m);
    Block block = scaled_block(codes, DECODE_SCALARS(scalars), sub_scales, j);  // @block
    return block;
}
