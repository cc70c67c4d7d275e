// One block of a tile's weights and activations in local memory, and their product on the tensor cores.
#define SLOT_FRAGMENTS (TILE_SLOTS / FRAGMENT_SLOTS)
#define ROW_FRAGMENTS (WARP / FRAGMENT_ROWS)

// Where the min is a whole number of steps, a wide tile takes that from each code, and not from each sum.
#if defined(MIN_CODE) && TILE_SLOTS > 8
#define APPLIES_MIN 0
#else
#define APPLIES_MIN HAS_MIN
#endif

// A warp's, for its 32 rows.
typedef struct {
    Fragment fragments[SLOT_FRAGMENTS][ROW_FRAGMENTS];
} Sums;

typedef struct {
    uint4 codes[2][ITEMS];  // [half][row]
    float2 scales[ITEMS];   // (scale, min), or both halves' scales; row g lies beside g + 8
#if MIN_PER_HALF
    float2 mins[ITEMS];  // of both halves, placed as the scales
#endif
    uint4 spare[2];  // spreads the stores of a row's blocks over the banks
} WBlock;

// `tile_x` writes these too.
typedef struct {
    uint2 codes[TILE_SLOTS][4];  // word t of each half
    float scales[TILE_SLOTS];    // times DOT_UNIT
    float minus_sums[2][TILE_SLOTS];  // of the block, or with a min for each half, of each half
} XBlock;

void stage_weights(local WBlock *staged, uint row, Block block) {
#if HAS_MIN && !APPLIES_MIN
    block.codes = (block.codes + (128u - MIN_CODE) * 0x01010101u) ^ 0x80808080u;  // with no borrow between bytes
#endif
    const uint paired_row = row / FRAGMENT_ROWS * FRAGMENT_ROWS + row % 8 * 2 + row / 8 % 2;
    staged->codes[0][row] = block.codes.lo;
    staged->codes[1][row] = block.codes.hi;
    staged->scales[paired_row] = SCALE_PER_HALF ? block.scale : (float2)(block.scale.x, block.min.x);
#if MIN_PER_HALF
    staged->mins[paired_row] = block.min;
#endif
}

// The four lanes of a quad call it for one slot.
void stage_quarter(local XBlock *staged, uint slot, Quarter quarter) {
    const uint t = get_local_id(0) % 4;
    staged->codes[slot][t] = quarter.codes;
    if (t == 0) staged->scales[slot] = quarter.scales.x * DOT_UNIT;
    if (t == 0 && APPLIES_MIN) staged->minus_sums[0][slot] = MIN_PER_HALF ? -quarter.scales.z : -quarter.scales.y;
    if (t == 0 && MIN_PER_HALF) staged->minus_sums[1][slot] = -quarter.scales.w;
}

#define OF_SLOT_PAIR(values) ((local const float2 *)(values))[FRAGMENT_SLOTS / 2 * s + t].xyxy

void multiply_block(Sums *sums, local const WBlock *w, local const XBlock *x) {
    const uint lane = get_local_id(0) % WARP, warp_row = get_local_id(0) - lane;
    const uint g = lane / 4, t = lane % 4;
    uint4 w_codes[ROW_FRAGMENTS];
    float4 w_scales[ROW_FRAGMENTS];
    UNROLL for (uint r = 0; r < ROW_FRAGMENTS; r++) {
        const uint first_row = warp_row + FRAGMENT_ROWS * r;
        w_codes[r] = load_matrices(&w->codes[lane / 16][first_row + lane % 16]);
        w_scales[r] = ((local const float4 *)w->scales)[first_row / 2 + g];
    }
    UNROLL for (uint s = 0; s < SLOT_FRAGMENTS; s++) {
        const uint2 x_codes = x->codes[FRAGMENT_SLOTS * s + g][t];
        UNROLL for (uint r = 0; r < ROW_FRAGMENTS; r++) {
            Fragment sum = add_dots(sums->fragments[s][r], w_codes[r], x_codes, w_scales[r], OF_SLOT_PAIR(x->scales));
#if MIN_PER_HALF
            const float4 mins = ((local const float4 *)w->mins)[(warp_row + FRAGMENT_ROWS * r) / 2 + g];
            sum += mins.xxzz * OF_SLOT_PAIR(x->minus_sums[0]);
            sum += mins.yyww * OF_SLOT_PAIR(x->minus_sums[1]);
#elif APPLIES_MIN
            sum += w_scales[r].yyww * OF_SLOT_PAIR(x->minus_sums[0]);
#endif
            sums->fragments[s][r] = sum;  // @sum
        }
    }
}
