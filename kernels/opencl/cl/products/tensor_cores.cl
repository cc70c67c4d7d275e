// NVIDIA's tensor cores (compute capability 8.0 and up), through inline PTX. A warp's 32 lanes call each together.
//
// An mma multiplies 16 rows by 8 slots. Its result, a fragment, is spread over the warp: lane 4g + t receives rows g
// and g + 8 of slots 2t and 2t + 1. The mma here multiply signed bytes exactly, and bf16.cl has another.
#define FRAGMENT_ROWS 16
#define FRAGMENT_SLOTS 8

// The integer sums start from the bits of 0.75f, so that they come out as the floats 0.75 + dot / 2^24. That saves a
// conversion for each.
#define START 0.75f
#define DOT_UNIT 0x1p24f

// A lane's share of a fragment: (row g, slot 2t), (row g, slot 2t + 1), and the same for row g + 8.
typedef float4 Fragment;

// Writes what the lane holds of one position: rows `row` and `row + 8`.
void store_pair(global float *results, uint M, uint row, float2 pair) {
    if (row < M) results[row] = pair.x;
    if (row + 8 < M) results[row + 8] = pair.y;
}

// Four 8x16-byte matrices, as mma takes them. Lanes 8i to 8i + 7 name the rows of matrix i.
uint4 load_matrices(local const uint4 *row) {
    uint a, b, c, d;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "l"(row) : "memory");
    return (uint4)(a, b, c, d);
}

Fragment mma_half_block(uint2 w, uint x) {
    int a, b, c, d;
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%7, %7, %7, %7};"
        : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(w.x), "r"(w.y), "r"(x), "r"(as_int(START)));
    return as_float4((int4)(a, b, c, d));
}

// Adds to `dots`, which are START or the result of another.
Fragment mma_block(uint4 w, uint2 x, Fragment dots) {
    int a = as_int(dots.x), b = as_int(dots.y), c = as_int(dots.z), d = as_int(dots.w);
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
        " {%0, %1, %2, %3};"
        : "+r"(a), "+r"(b), "+r"(c), "+r"(d) : "r"(w.x), "r"(w.y), "r"(w.z), "r"(w.w), "r"(x.x), "r"(x.y));
    return as_float4((int4)(a, b, c, d));
}
