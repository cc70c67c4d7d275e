// moe: q [E, K/8, M] or int8 [E, M, K], qh [E, B or K/16, M], scale [E, M, B, 2], min [E, M, B]. M is padded.
Block read_block(PLANE_PARAMS, uint M, uint K, uint e, uint m, uint b) {
    const uint rows = (M + 63) / 64 * 64, B = K / 32;
    const size_t at = ((size_t)e * rows + m) * B + b;
    Block block;
#if !defined(Q8_0) && !defined(MXFP4)
    block.codes = TRANSPOSED_CODES((size_t)e * B + b, rows, m);
#elif defined(CODE_IMAGE)
    block.codes = (uint8)(LOW_WORDS(at * 8, 1), LOW_WORDS(at * 8 + 4, 1));
#else
    block.codes = ((global const uint8 *)q_plane)[at];
#endif
    block.scale = vloada_half2(at, scale_plane);
#if defined(Q6_K) || defined(Q8_0) || defined(MXFP4)
    block.min = 0.0f;
#else
    block.min = vload_half(at, min_plane);
#endif
    return block;
}
