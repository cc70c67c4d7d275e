// bf16 on NVIDIA's GPUs (compute capability 8.0 and up). A word holds a pair of them, and everything rounds to nearest.
//
// An mma may take a row's columns in any order that the activations share. Here eight neighbouring numbers are four
// words, and word i holds numbers i and i + 4, since a word of eight nibbles comes apart that way most cheaply.
typedef uint4 Eight;
#define BLOCK_EIGHTS 4

// The four lanes of a quad have the same rows, and a block each.
#define STEP_BLOCKS 4

// Where a reader has the codes' bits as they are stored, codes of 2, 4 and 6 bits come apart faster than by way of
// signed bytes.
#if defined(HAS_READ_BITS) && !defined(GRID_WIDTH) && (Q_BYTES == 16 && QH_BYTES != 4 || Q_BYTES == 8 && QH_BYTES == 0)
#define TAKES_BITS 1
#else
#define TAKES_BITS 0
#endif

uint to_bf16(float low, float high) {
    uint pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// With a single rounding. Subnormals are kept.
uint fma_bf16(uint a, uint b, uint c) {
    uint pair;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
    return pair;
}

// A pair of a number that bf16 holds exactly.
uint twice_in_bf16(float number) { return (as_uint(number) >> 16) * 0x10001u; }

uint times_bf16(uint pair, float number) { return fma_bf16(pair, twice_in_bf16(number), twice_in_bf16(-0.0f)); }

Eight eight_in_bf16(float8 x) {  // @activations
    return (Eight)(to_bf16(x.s0, x.s4), to_bf16(x.s1, x.s5), to_bf16(x.s2, x.s6), to_bf16(x.s3, x.s7));
}

// Lane 4g + t gives four of the 16 columns: of rows g and g + 8, and of slot g.
Fragment mma_bf16(uint2 row, uint2 other_row, uint2 x, Fragment sums) {
    float a = sums.x, b = sums.y, c = sums.z, d = sums.w;
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
        " {%0, %1, %2, %3};"
        : "+f"(a), "+f"(b), "+f"(c), "+f"(d)
        : "r"(row.x), "r"(other_row.x), "r"(row.y), "r"(other_row.y), "r"(x.x), "r"(x.y));
    return (Fragment)(a, b, c, d);
}
