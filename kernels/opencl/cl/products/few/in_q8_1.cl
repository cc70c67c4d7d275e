// The arithmetic of product.cl with activations in q8_1, for up to four tokens.
//
// Here an mma serves as a dot product for each lane alone. Lane t of a quad gives eight codes of its own block, and
// gets columns 2t and 2t + 1. Those hold two tokens where they meet that lane's codes, and zeros where they meet the
// others'. So a lane gets its own block's dot products, and applies the scales that it has decoded itself.

#if TAKES_BITS && QH_BYTES == 8
#define CODE_UNIT 0.25f  // six bits at the top of a byte need only one flipped to be signed

uint8 signed_bytes(Fetched fetched) {
    const uint2 qh = fetched.bits.qh, up = qh << 4;
    // Of two codes in each byte's top nibble.
    const uint4 high = (uint4)(choose_bytes(up.x, qh.x, 0x5140), choose_bytes(up.x, qh.x, 0x7362),
                               choose_bytes(up.y, qh.y, 0x5140), choose_bytes(up.y, qh.y, 0x7362));
    const uint4 even = bitselect(fetched.bits.q, high, (uint4)(0xF0F0F0F0u)) << 2;
    const uint4 odd = bitselect(fetched.bits.q >> 2, high, (uint4)(0xC0C0C0C0u));
    return ((uint8)(even, odd).s04152637 & 0xFCFCFCFCu) ^ 0x80808080u;
}
#elif TAKES_BITS
#define CODE_UNIT 1.0f
uint8 signed_bytes(Fetched fetched) { return (uint8)(fetched.bits.q, fetched.bits.q >> 4).s04152637 & 0x0F0F0F0Fu; }
#else
#define CODE_UNIT 1.0f
uint8 signed_bytes(Fetched fetched) { return fetched.block.codes; }
#endif

#define SLOT_PAIRS ((TILE_SLOTS + 1) / 2)

// A turn's activations.
typedef struct {
    uint4 codes[SLOT_PAIRS][TURN_BLOCKS][2][2];  // [pair of slots][block][half of it][slot of the pair]
    XScales scales[SLOT_PAIRS][TURN_BLOCKS][2];
} Stage;

// What the lanes read whose part of a column is zeros. It has room to start in another bank than the activations.
#define ZEROS (SLOT_PAIRS * TURN_BLOCKS * 4 + 8)

typedef struct {
    Fragment of_pair[SLOT_PAIRS];
} Sums;

// All lanes call it, since they quantise together.
void stage_eight(local Stage *stage, uint slot, uint block, uint eight, float8 x, bool is_filled) {
    const Quarter quarter = quantize_quarter(TAKES_BITS ? (float8)(x.even, x.odd) : x);
    if (!is_filled) return;
    ((local uint2 *)&stage->codes[slot / 2][block][eight / 2][slot % 2])[eight % 2] = quarter.codes;
    if (eight == 0) stage->scales[slot / 2][block][slot % 2] = quarter.scales;
}

// Adds the dot products of 16 codes of two rows to `dots`.
Fragment dots_of_half(uint4 row, uint4 other_row, uint4 x, Fragment dots) {
    const uint8 w = (uint8)(row, other_row).s04152637;
    return mma_block(w.hi, x.hi, mma_block(w.lo, x.lo, dots));
}

// `sum` plus a block of two rows times two tokens.
Fragment add_blocks(Fragment sum, const Fetched *rows, local const uint4 *x, local const XScales *x_scales) {
    const uint8 w = signed_bytes(rows[0]), other_w = signed_bytes(rows[1]);
    const float4 scales = (float4)(rows[0].block.scale, rows[1].block.scale) * (SCALE_UNIT * CODE_UNIT);
    const float4 mins = (float4)(rows[0].block.min, rows[1].block.min);
#define OF_TOKENS(field) (float2)(x_scales[0].field, x_scales[1].field).xyxy
    Fragment dots = dots_of_half(w.lo, other_w.lo, x[0], START);
#if SCALE_PER_HALF
    sum = add_scaled(sum, dots, scales.xxzz, OF_TOKENS(x));
    dots = START;
#endif
    sum = add_scaled(sum, dots_of_half(w.hi, other_w.hi, x[2], dots), scales.yyww, OF_TOKENS(x));
#if MIN_PER_HALF
    sum -= mins.xxzz * OF_TOKENS(z) + mins.yyww * OF_TOKENS(w);
#elif HAS_MIN
    sum -= mins.xxzz * OF_TOKENS(y);
#endif
    return sum;
}

void add_turn(Sums *sums, Fetched fetched[STEPS][LANE_ROWS], local const Stage *stage, local const uint4 *zeros) {
    const uint column = get_local_id(0) % WARP / 4, t = get_local_id(0) % 4;
    const uint first_block = block_of_step(column / 2, 0);
    const bool has_token = column / 2 == t && column % 2 < TILE_SLOTS;
    local const uint4 *x = has_token ? &stage->codes[0][first_block][0][column % 2] : zeros + first_block % 2 * 4 + 2;
    UNROLL for (uint step = 0; step < STEPS; step++) {
        UNROLL for (uint pair = 0; pair < SLOT_PAIRS; pair++) {
            local const uint4 *codes = x + 4 * (pair * TURN_BLOCKS + block_of_step(0, step));
            local const XScales *scales = stage->scales[pair][block_of_step(t, step)];
            sums->of_pair[pair] = add_blocks(sums->of_pair[pair], fetched[step], codes, scales);
        }
    }
}

// In the end a lane has one row, for all slots. With four blocks to a step, two lanes have the same.
#define RESULT_ROWS 1
#define RESULT_PAIRS SLOT_PAIRS
bool has_second_row(void) { return get_local_id(0) & QUAD_ROWS; }
bool has_results(void) { return get_local_id(0) % 4 < 2 * QUAD_ROWS; }
uint first_row_of_results(void) { return first_row_of_lane() + ROW_STEP * has_second_row(); }
uint first_slot_of_pair(uint pair) { return 2 * pair; }

float2 pair_from_lane(float2 pair, uint bits) {
    return (float2)(from_lane(pair.x, bits), TILE_SLOTS > 1 ? from_lane(pair.y, bits) : 0.0f);
}

// The lanes that have other blocks of the same rows add up their sums.
float2 pair_of_results(const Sums *sums, uint pair, uint only_row) {
    const Fragment rows = sums->of_pair[pair];
    const float2 kept = has_second_row() ? rows.hi : rows.lo, given = has_second_row() ? rows.lo : rows.hi;
    float2 sum = kept + pair_from_lane(given, QUAD_ROWS);
    if (STEP_BLOCKS == 4) sum += pair_from_lane(sum, 2);
    return TILE_SLOTS > 1 ? sum : (float2)(sum.x, 0.0f);
}
