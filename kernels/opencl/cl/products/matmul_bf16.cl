// The product in bf16 on NVIDIA's tensor cores. A work-group computes GROUP_ROWS rows by a tile of TILE_SLOTS slots,
// over `split_runs` runs of K. Groups: (tiles * splits, ceil(M / GROUP_ROWS)), with no global offset.
//
// A lane decodes whole blocks straight into an mma's operands, so no weight passes through local memory.
// If `routed`, then slots, experts and count are `route`'s.
#define STAGES_IN_STEP (BLOCK_EIGHTS / STAGED_EIGHTS)
#define ALL_STAGES (TEAMS * STAGES * STAGE_SIZE)
#define OTHER_TEAMS_SUMS ((TEAMS - 1) * TEAM_ITEMS * FRAGMENTS)

// `x` is the lane's in the first fragment of slots.
void multiply_eights(Sums *sums, const Eight *w, local const Eight *x) {
    UNROLL for (uint s = 0; s < SLOT_FRAGMENTS; s++) {
        const Eight of_slot = x[s * WARP];
        Fragment *fragments = sums->fragments + s * ROW_FRAGMENTS;
        UNROLL for (uint r = 0; r < ROW_FRAGMENTS; r++)
            fragments[r] = mma_bf16(w[2 * r].lo, w[2 * r + 1].lo, of_slot.lo, fragments[r]);
        UNROLL for (uint r = 0; r < ROW_FRAGMENTS; r++)
            fragments[r] = mma_bf16(w[2 * r].hi, w[2 * r + 1].hi, of_slot.hi, fragments[r]);
    }
}

void add_run(Sums *sums, Feed *feed, local Eight *stages, Runs runs, PLANE_PARAMS, uint M, uint K, uint e,
             uint lane_row, uint run) {
    const uint lane = get_local_id(0) % WARP;
    Fetched fetched[2][LANE_ROWS];
    fetch_run(fetched, PLANES, M, K, e, lane_row, run);
    UNROLL for (uint stage = 0; stage < 2 * STAGES_IN_STEP; stage++) {
        const uint step = stage / STAGES_IN_STEP;  // @stage
        const bool exists = has_block(K, run, step);
        local const Eight *x = next_stage(feed, stages, runs, run, stage) + lane % (STEP_BLOCKS * TILE_SLOTS);
        UNROLL for (uint i = 0; i < STAGED_EIGHTS; i++) {
            Eight w[LANE_ROWS];
            UNROLL for (uint r = 0; r < LANE_ROWS; r++)
                w[r] = eight_weights(fetched[step][r], stage % STAGES_IN_STEP * STAGED_EIGHTS + i, exists);
            multiply_eights(sums, w, x + i * EIGHT_STRIDE);
        }
    }
}

void store_sums(const Sums *sums, Tile tile, global float *y, uint y_stride, uint M, uint lane_row) {
    UNROLL for (uint s = 0; s < SLOT_FRAGMENTS; s++) {
        UNROLL for (uint odd = 0; odd < 2; odd++) {
            uint position = position_in(tile, FRAGMENT_SLOTS * s + get_local_id(0) % 4 * 2 + odd);  // @result
            if (position == EMPTY_SLOT) continue;
            global float *results = y + (Index)position * y_stride + lane_row;
            UNROLL for (uint r = 0; r < LANE_ROWS; r++) {
                const float sum = as_float(nth(as_uint4(sums->fragments[s * ROW_FRAGMENTS + r / 2]), r % 2 * 2 + odd));
                if (lane_row + ROW_STEP * r < M) results[ROW_STEP * r] = WEIGHT_UNIT * sum;
            }
        }
    }
}

// It has no reqd_work_group_size, with which the compiler would ignore the limit on registers.
kernel void matmul_bf16(PLANE_PARAMS, global const XType *restrict x, global const uint *restrict slots,
                        global const ushort *restrict experts, global const int *restrict count,
                        global Fragment *partial_sums, global uint *arrivals, global float *restrict y, uint M, uint K,
                        uint y_stride, uint y_first, uint N, uint picks, uint routed, uint log2_splits,
                        uint split_runs) {
    local uint4 memory[ALL_STAGES > OTHER_TEAMS_SUMS ? ALL_STAGES : OTHER_TEAMS_SUMS];
    const uint splits = 1u << log2_splits, split = (uint)get_group_id(0) & (splits - 1);  // a division would take long
    const Tile tile = {slots, (uint)get_group_id(0) >> log2_splits, N, routed};
    if (routed && tile.index >= *count) return;
    const uint e = routed ? experts[tile.index] : 0;
    const uint warp_row = get_group_id(1) * GROUP_ROWS + place_in_team() / WARP * WARP_ROWS;
    const uint lane_row = warp_row + FIRST_ROW_OF_QUAD(get_local_id(0) % WARP / 4);
    Runs runs = {split * split_runs + my_team(), min(ceil_div(K / 32, RUN_BLOCKS), (split + 1) * split_runs)};  // @runs

    local Eight *stages = memory + my_team() * STAGES * STAGE_SIZE;
    Feed feed;
    start_feed(&feed, stages, x, tile, K, picks, runs);
    Sums sums = {0};
    // tools/emulation rewrites this loop, to give all teams equally many turns.
#pragma unroll 1
    for (uint run = runs.first; run < runs.end; run += TEAMS)
        add_run(&sums, &feed, stages, runs, PLANES, M, K, e, lane_row, run);

#if TEAMS > 1
    add_teams(&sums, (local Fragment *)memory);
#endif
    const uint place = (uint)(get_group_id(1) * get_num_groups(0) + get_group_id(0)) >> log2_splits;
    partial_sums += (Index)place * splits * FRAGMENTS * TEAM_ITEMS + place_in_team();
    local uint *arrived = (local uint *)memory;
    if (splits > 1 && !hand_in_split(&sums, partial_sums, arrivals + place, arrived, split, splits)) return;
    if (my_team() == 0) {
        if (splits > 1) read_splits(&sums, partial_sums, splits);
        store_sums(&sums, tile, y + y_first, y_stride, M, lane_row);
    }
}
