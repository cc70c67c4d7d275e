// What the two ways to decode a block to bf16 share. Each defines `eight_weights(fetched, i)`, which gives
// weights 8i to 8i + 7, over WEIGHT_UNIT.
//
// A code needs no conversion: an unsigned byte in a bf16's low bits is the subnormal byte * 2^-133. The scale makes up
// for as much of that as its range allows, and WEIGHT_UNIT, by which the kernel multiplies its results, for the rest.
// A signed code is first made unsigned by a BIAS, which then counts as a min.

// Whether a block's weights lack their opposites. An error in a term that they share then does not cancel among them,
// and activations of one sign add it up.
#if HAS_MIN && !defined(MIN_CODE) || HAS_CODEBOOK && !defined(CODES_ARE_FP4) || defined(HAS_DELTAS)
#define IS_LOPSIDED 1
#else
#define IS_LOPSIDED 0
#endif

#if TAKES_BITS && !HAS_CODEBOOK
#define BIAS ZERO_CODE
#else
#define BIAS (HAS_MIN ? 0 : 128)
#endif

// Codes 8i to 8i + 7, plus BIAS.
uint2 biased_bytes(Block block, uint i) {
    const uint4 four_words = i < 2 ? block.codes.lo : block.codes.hi;
    return (i % 2 ? four_words.hi : four_words.lo) ^ BIAS * 0x01010101u;
}

// Of weights 8i to 8i + 7.
float2 scale_and_min(Block block, uint i) {
    const bool in_second_half = SCALE_PER_HALF && i >= 2;
    return in_second_half ? (float2)(block.scale.y, block.min.y) : (float2)(block.scale.x, block.min.x);
}
