// How a lane of a product on tensor cores fetches a turn's weights: STEPS blocks, in each of LANE_ROWS rows.
//
// A turn is a run of blocks, or half of one. In each step, the four lanes of a quad have STEP_BLOCKS different blocks
// between them, and `block_of_step` says which is this lane's. If those are fewer than four, they share out rows too.
#define TURN_BLOCKS (STEPS * STEP_BLOCKS)
#define QUAD_ROWS (4 / STEP_BLOCKS)
#define LANE_ROWS (WARP_ROWS * STEP_BLOCKS / WARP)
#define FOR_EACH_BLOCK UNROLL for (uint step = 0; step < STEPS; step++) UNROLL for (uint r = 0; r < LANE_ROWS; r++)

#ifndef HAS_STORED
typedef Block Stored;
Stored read_stored(READ_PARAMS) { return read_block(PLANES, M, K, e, m, run, j); }
Block decode_stored(Stored stored, uint j) { return stored; }
#endif

// What is not used of it is not worked out.
typedef struct {
    Block block;
    Bits bits;  // if TAKES_BITS
} Fetched;

#if TAKES_BITS && defined(TRANSPOSED_ROWS)
// Neighbouring rows' words lie side by side, so that one load serves all of a lane's.
#define ROW_STEP 1

uint4 word_of_rows(global const uint *plane, Index word, uint rows, uint m) {
    global const uint *first = plane + (word * rows + m);
    return LANE_ROWS == 4 ? *(global const uint4 *)first : (*(global const uint2 *)first).xyxy;
}

void read_bits_of_rows(Bits *bits, READ_PARAMS) {
    const Index block = (Index)e * (K / 32) + RUN_BLOCKS * run + j;
    const uint rows = TRANSPOSED_ROWS;
    uint4 q[4] = {0}, qh[2] = {0};
    m = min(m, rows - LANE_ROWS);
    UNROLL for (uint i = 0; i < Q_BYTES / 4; i++) q[i] = word_of_rows(q_plane, block * (Q_BYTES / 4) + i, rows, m);
#if QH_BYTES
    UNROLL for (uint i = 0; i < 2; i++) qh[i] = word_of_rows(qh_plane, block * 2 + i, rows, m);
#endif
    UNROLL for (uint r = 0; r < LANE_ROWS; r++) {
        bits[r].q = (uint4)(nth(q[0], r), nth(q[1], r), nth(q[2], r), nth(q[3], r));
        bits[r].qh = (uint2)(nth(qh[0], r), nth(qh[1], r));
    }
}
#else
#define ROW_STEP (WARP / STEP_BLOCKS)
#endif

// Among the warp's. Its others follow ROW_STEP apart.
uint first_row_of_lane(void) {
    const uint lane = get_local_id(0) % WARP, among_lanes = lane / 4 * QUAD_ROWS + lane % QUAD_ROWS;
    return ROW_STEP == 1 ? LANE_ROWS * among_lanes : among_lanes;
}

bool has_block(uint K, uint turn, uint step) {
    return block_of_step(get_local_id(0) % 4, step) < blocks_in_run(K / 32 - TURN_BLOCKS * turn);
}

// Past the row's end, the turn's first block stands in.
uint place_in_run(uint K, uint turn, uint step) {
    return TURN_BLOCKS * turn % RUN_BLOCKS + (has_block(K, turn, step) ? block_of_step(get_local_id(0) % 4, step) : 0);
}

// For the lane's rows from m on. A row past the last reads the last instead.
void fetch_weights(Stored (*stored)[LANE_ROWS], PLANE_PARAMS, uint M, uint K, uint e, uint m, uint turn) {
    const uint run = TURN_BLOCKS * turn / RUN_BLOCKS;
#define OF_BLOCK PLANES, M, K, e, min(m + ROW_STEP * r, M - 1), run, place_in_run(K, turn, step)
#if ROW_STEP == 1
    Bits bits[STEPS][LANE_ROWS];
    if (TRANSPOSED_ROWS % LANE_ROWS == 0) {
        UNROLL for (uint step = 0; step < STEPS; step++)
            read_bits_of_rows(bits[step], PLANES, M, K, e, m, run, place_in_run(K, turn, step));
    } else {
        FOR_EACH_BLOCK bits[step][r] = read_bits(OF_BLOCK);
    }
#endif
    FOR_EACH_BLOCK stored[step][r] = read_stored(OF_BLOCK);
#if ROW_STEP == 1
    FOR_EACH_BLOCK stored[step][r].bits = bits[step][r];
#endif
}

// A block that only stands in has weights of zero.
Fetched decode_fetched(Stored stored, uint K, uint turn, uint step) {
    Fetched fetched = {decode_stored(stored, place_in_run(K, turn, step))};
    if (!has_block(K, turn, step)) fetched.block.scale = fetched.block.min = 0.0f;
#if TAKES_BITS
    fetched.bits = stored.bits;
#endif
    return fetched;
}
