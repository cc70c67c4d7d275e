// What the decoders of the types with a grid build on. An index picks an entry: the signed bytes of 4 or 8 weights.
// The host defines GRID_WIDTH, the weights of an entry, and GRID_ENTRIES, which it takes from the gguf package.

#if GRID_WIDTH == 8
typedef uint2 GridEntry;
#else
typedef uint GridEntry;
#endif
constant GridEntry GRID[] = {GRID_ENTRIES};

// NVIDIA's constant cache serves a warp's different addresses one by one. A load from the generic address of the same
// entry goes through the ordinary cache.
GridEntry grid_entry(uint at) {
#if defined(DOT_PTX) && GRID_WIDTH == 8
    uint low, high;
    asm("{ .reg .u64 p; cvta.const.u64 p, %2; ld.v2.u32 {%0, %1}, [p]; }" : "=r"(low), "=r"(high) : "l"(GRID + at));
    return (uint2)(low, high);
#elif defined(DOT_PTX)
    uint entry;
    asm("{ .reg .u64 p; cvta.const.u64 p, %1; ld.u32 %0, [p]; }" : "=r"(entry) : "l"(GRID + at));
    return entry;
#else
    return GRID[at];
#endif
}

#if GRID_WIDTH == 8
uint8 grid_entries(uint4 at) { return (uint8)(grid_entry(at.x), grid_entry(at.y), grid_entry(at.z), grid_entry(at.w)); }
#else
uint4 four_grid_entries(uint4 at) {
    return (uint4)(grid_entry(at.x), grid_entry(at.y), grid_entry(at.z), grid_entry(at.w));
}
uint8 grid_entries(uint8 at) { return (uint8)(four_grid_entries(at.lo), four_grid_entries(at.hi)); }
#endif

// The first four numbers of `width` bits in a word.
uint4 four_numbers(uint word, uint width) { return (uint4)(word) >> (uint4)(0, 1, 2, 3) * width & (1u << width) - 1; }

uint8 eight_bytes(uint2 words) { return (uint8)(four_numbers(words.x, 8), four_numbers(words.y, 8)); }

// Weight i is negated if bit i of `signs` is set. No entry of a grid with signs is zero, so no byte carries.
uint8 with_signs(uint8 sizes, uint signs) {
    const uint8 ones = spread_bits(signs, 0);
    return (sizes ^ ones * 0xFFu) + ones;
}

// All 32 signs, from seven of every eight. The eighth makes their count even.
uint completed_signs(uint4 sevens) {
    const uint4 eights = (sevens | (popcount(sevens) & 1u) << 7) << (uint4)(0, 8, 16, 24);
    return eights.x | eights.y | eights.z | eights.w;
}

// Eight times each weight of -1, 0 or 1, and then one more, or one less in the entries whose `lowered` is 1.
uint8 with_deltas(uint8 entries, uint4 lowered) {
    const uint8 biased = (entries << 3 & 0xF8F8F8F8u) ^ 0x80808080u;  // so that no byte borrows
    return (biased + 0x01010101u - lowered.s00112233 * 0x02020202u) ^ 0x80808080u;
}

// Each scale of these types is an f16 times an odd number, 2s + 1, and times a power of two.
float2 odd_factors(uint2 s) { return convert_float2(2 * s + 1); }

// The two nibbles of byte j.
uint2 nibbles_of_byte(uint4 words, uint j) { return (uint2)(nth(words, j / 4) >> (j % 4 * 8)) >> (uint2)(0, 4) & 0xFu; }
