// Which rows a lane of matmul_bf16.cl takes, and how it fetches a block of each.

#if TAKES_BITS && defined(TRANSPOSED_ROWS) && LANE_ROWS == 4
// Neighbouring rows' words lie side by side, so that one load serves four.
#define FIRST_ROW_OF_QUAD(g) (LANE_ROWS * (g))
#define ROW_STEP 1

uint4 word_of_four_rows(global const uint *plane, Index word, uint rows, uint m) {
    return ((global const uint4 *)plane)[word * (rows / 4) + m / 4];
}

void fetch_bits_of_four(Fetched *fetched, READ_PARAMS) {
    const Index block = (Index)e * (K / 32) + RUN_BLOCKS * run + j;
    const uint rows = TRANSPOSED_ROWS;
    uint4 q[4] = {0}, qh[2] = {0};
    m = min(m, rows - 4);
    UNROLL for (uint i = 0; i < Q_BYTES / 4; i++) q[i] = word_of_four_rows(q_plane, block * (Q_BYTES / 4) + i, rows, m);
#if QH_BYTES
    UNROLL for (uint i = 0; i < 2; i++) qh[i] = word_of_four_rows(qh_plane, block * 2 + i, rows, m);
#endif
    UNROLL for (uint r = 0; r < 4; r++) {
        fetched[r].bits.q = (uint4)(nth(q[0], r), nth(q[1], r), nth(q[2], r), nth(q[3], r));
        fetched[r].bits.qh = (uint2)(nth(qh[0], r), nth(qh[1], r));
    }
}
#else
#define FIRST_ROW_OF_QUAD(g) (g)
#define ROW_STEP 8
#endif

// The lane's block of that step, among those of the run.
uint block_of_step(uint step) { return STEP_BLOCKS * step + get_local_id(0) % STEP_BLOCKS; }

bool has_block(uint K, uint run, uint step) { return block_of_step(step) < blocks_in_run(K / 32 - RUN_BLOCKS * run); }

// Both steps' blocks, for the lane's rows from m on. A row past the last reads the last instead, and a block past the
// row's end reads the run's first. What is not used of a Fetched is not loaded. The codes are asked for first, since
// decoding the scales waits for their loads.
void fetch_run(Fetched fetched[2][LANE_ROWS], PLANE_PARAMS, uint M, uint K, uint e, uint m, uint run) {
#define J (has_block(K, run, step) ? block_of_step(step) : 0)
#define FOR_EACH_STEP UNROLL for (uint step = 0; step < 2; step++)
#define FETCH_EACH(part, read)                                \
    FOR_EACH_STEP UNROLL for (uint r = 0; r < LANE_ROWS; r++) \
        fetched[step][r].part = read(PLANES, M, K, e, min(m + ROW_STEP * r, M - 1), run, J)
#if ROW_STEP == 1
    if (TRANSPOSED_ROWS % 4 == 0) FOR_EACH_STEP fetch_bits_of_four(fetched[step], PLANES, M, K, e, m, run, J);
    else FETCH_EACH(bits, read_bits);
#elif TAKES_BITS
    FETCH_EACH(bits, read_bits);
#endif
    FETCH_EACH(block, read_block);
}
