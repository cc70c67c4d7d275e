// Decodes a type that is not lopsided, two weights at a time: weight = bf16(bf16(scale) * code).
#if !IS_LOPSIDED

#define LOW_BYTES_OF_PAIR 0x00FF00FFu

// From the bytes of codes 0, 1, 4 and 5, and of codes 2, 3, 6 and 7.
Eight spread_bytes(uint first, uint second) {
    return (Eight)(first & LOW_BYTES_OF_PAIR, choose_bytes(first, 0u, 0x4341), second & LOW_BYTES_OF_PAIR,
                   choose_bytes(second, 0u, 0x4341));
}

// Every other word's codes are left four bits up.
Eight nibbles_in_place(uint q) { return (Eight)(q, q, q >> 8, q >> 8) & (uint2)(0x000F000Fu, 0x00F000F0u).xyxy; }

// `eight_codes` gives codes 8i to 8i + 7, plus BIAS. Those of each word are CODE_PLACES times too large.
#if !TAKES_BITS
#define CODE_PLACES (float4)(1.0f)
Eight eight_codes(Fetched fetched, uint i) {
    const uint2 bytes = biased_bytes(fetched.block, i);
    return spread_bytes(choose_bytes(bytes.x, bytes.y, 0x5410), choose_bytes(bytes.x, bytes.y, 0x7632));
}
#elif defined(CODES_ARE_FP4)
// Their sign, exponent and fraction are moved to bf16's, which gives the codebook's values times 2^-127, with no bias.
Eight eight_codes(Fetched fetched, uint i) {
    return nibbles_in_place(nth(fetched.bits.q, i)) * (uint2)(0x1040u, 0x104u).xyxy & 0x81C081C0u;
}
#elif QH_BYTES == 8
#define CODE_PLACES (float4)(1.0f)
Eight eight_codes(Fetched fetched, uint i) {
    const uint q = nth(fetched.bits.q, i), qh = i < 2 ? fetched.bits.qh.x : fetched.bits.qh.y;
    const uint high = choose_bytes(qh << 4, qh, i % 2 ? 0x7362 : 0x5140);  // of two codes in each byte's top nibble
    const uint even = (q & 0x0F0F0F0Fu) | (high & 0x30303030u);
    const uint odd = (q >> 4 & 0x0F0F0F0Fu) | (high >> 2 & 0x30303030u);
    return spread_bytes(even, odd).xzyw;
}
#elif Q_BYTES == 8
#define CODE_PLACES (float4)(1.0f, 4.0f, 16.0f, 64.0f)
Eight eight_codes(Fetched fetched, uint i) {
    const uint two_bytes = choose_bytes(nth(fetched.bits.q, i / 2), 0u, i % 2 ? 0x4342 : 0x4140);
    return two_bytes & (Eight)(0x00030003u, 0x000C000Cu, 0x00300030u, 0x00C000C0u);
}
#else
#define CODE_PLACES (float4)(1.0f, 16.0f, 1.0f, 16.0f)
Eight eight_codes(Fetched fetched, uint i) { return nibbles_in_place(nth(fetched.bits.q, i)); }
#endif

#ifdef HAS_HUGE_SCALES
// These scales have no range to spare, so the code becomes a whole number first.
#define WEIGHT_UNIT 1.0f
uint pair_of_weights(uint codes, uint word, uint scale, uint min) {
#if TAKES_BITS
    const uint values = times_bf16(codes, 0x1p127f);
#else
    const uint values = times_bf16(fma_bf16(codes, twice_in_bf16(0x1p127f), twice_in_bf16(-BIAS * 0x1p-6f)), 0x1p6f);
#endif
    return fma_bf16(values, scale, twice_in_bf16(-0.0f));
}
#else
#define WEIGHT_UNIT 0x1p32f
uint pair_of_weights(uint codes, uint word, uint scale, uint min) {
    const float place = as_float(nth(as_uint4(CODE_PLACES), word));
    const uint offset = HAS_MIN ? times_bf16(min, -1.0f / WEIGHT_UNIT) : times_bf16(scale, -BIAS / WEIGHT_UNIT);
    return fma_bf16(codes, times_bf16(scale, 0x1p101f / place), offset);
}
#endif

Eight eight_weights(Fetched fetched, uint i) {
    const float2 terms = scale_and_min(fetched.block, i);
    const uint scale = to_bf16(terms.x, terms.x), min = to_bf16(terms.y, terms.y);
    const Eight codes = eight_codes(fetched, i);
    return (Eight)(pair_of_weights(codes.x, 0, scale, min), pair_of_weights(codes.y, 1, scale, min),
                   pair_of_weights(codes.z, 2, scale, min), pair_of_weights(codes.w, 3, scale, min));
}

#endif
