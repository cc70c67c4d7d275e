// What the products on tensor cores do with a lane's share of a fragment.

// An mma's result less its start, times the weights' scales, with a single rounding.
Fragment scaled_dots(Fragment dots, Fragment scales) { return fma(dots, scales, -START * scales); }

// `sum` plus one block's share, but for its min. `w_scales` holds a pair for each of the lane's two rows: the scales of
// both halves, or else the scale and anything.
Fragment add_dots(Fragment sum, uint4 w, uint2 x, float4 w_scales, Fragment x_scale) {
#if SCALE_PER_HALF
    sum += x_scale * scaled_dots(mma_half_block(w.lo, x.x), w_scales.xxzz);
    return sum + x_scale * scaled_dots(mma_half_block(w.hi, x.y), w_scales.yyww);
#else
    return sum + x_scale * scaled_dots(mma_block(w, x), w_scales.xxzz);
#endif
}
