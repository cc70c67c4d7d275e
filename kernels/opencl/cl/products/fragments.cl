// What the integer products on tensor cores do with a lane's share of a fragment.

// `add_scaled` is `sum` plus an mma's dot products times both scales. It takes the weights' scales times SCALE_UNIT.
#ifdef HAS_HUGE_SCALES
#define SCALE_UNIT 1.0f  // these have no range to spare
Fragment add_scaled(Fragment sum, Fragment dots, Fragment w_scales, Fragment x_scales) {
    return sum + w_scales * (x_scales * fma(dots, DOT_UNIT, -START * DOT_UNIT));
}
#else
#define SCALE_UNIT DOT_UNIT
Fragment add_scaled(Fragment sum, Fragment dots, Fragment w_scales, Fragment x_scales) {
    return sum + x_scales * fma(dots, w_scales, -START * w_scales);
}
#endif

// `sum` plus one block's share, but for its min. `w_scales` holds a pair for each of the lane's two rows: the scales of
// both halves, or else the scale and anything.
Fragment add_dots(Fragment sum, uint4 w, uint2 x, float4 w_scales, Fragment x_scale) {
#if SCALE_PER_HALF
    sum = add_scaled(sum, mma_half_block(w.lo, x.x), w_scales.xxzz, x_scale);
    return add_scaled(sum, mma_half_block(w.hi, x.y), w_scales.yyww, x_scale);
#else
    return add_scaled(sum, mma_block(w, x, START), w_scales.xxzz, x_scale);
#endif
}
