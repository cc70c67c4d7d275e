// The arithmetic of product.cl in bf16, for 8 tokens or more.
#define EIGHT_STRIDE (STEP_BLOCKS * TILE_SLOTS + 2)

// A turn's activations: [step][eight][slot][lane of a quad]. The spare entries spread the stores over the banks.
typedef struct {
    Eight eights[STEPS][BLOCK_EIGHTS * EIGHT_STRIDE + 1];
} Stage;

#define ZEROS 0  // only in_q8_1.cl reads any

// Puts it where the lane and the step to which `block_of_step` gives that block will look.
void stage_eight(local Stage *stage, uint slot, uint block, uint eight, float8 x, bool is_filled) {
    const bool is_by_steps = block_of_step(1, 0) == 1;
    const uint step = is_by_steps ? block / STEP_BLOCKS : block % STEPS;
    const uint t = is_by_steps ? block % STEP_BLOCKS : block / STEPS;
    if (is_filled) stage->eights[step][eight * EIGHT_STRIDE + slot * STEP_BLOCKS + t] = eight_in_bf16(x);
}

void add_turn(Sums *sums, Fetched fetched[STEPS][LANE_ROWS], local const Stage *stage, local const uint4 *zeros) {
    UNROLL for (uint step = 0; step < STEPS; step++) {
        local const Eight *x = stage->eights[step] + get_local_id(0) % WARP;
        UNROLL for (uint i = 0; i < BLOCK_EIGHTS; i++) add_eights(sums, fetched[step], i, x + i * EIGHT_STRIDE);
    }
}

// In the end a lane has its own rows, for two slots of each fragment.
#define RESULT_ROWS LANE_ROWS
#define RESULT_PAIRS SLOT_FRAGMENTS
bool has_results(void) { return true; }
uint first_row_of_results(void) { return first_row_of_lane(); }
uint first_slot_of_pair(uint pair) { return FRAGMENT_SLOTS * pair + (uint)get_local_id(0) % 4 * 2; }
