// The product of many tokens in bf16, on NVIDIA's tensor cores. A work-group computes GROUP_ROWS rows by a tile of
// TILE_SLOTS slots, over `split_runs` runs of K.
// Groups: (tiles * splits, ceil(M / GROUP_ROWS)), with no global offset.
//
// A lane decodes whole blocks straight into an mma's operands, so no weight passes through local memory.
// If `routed`, then slots, experts and count are `route`'s.

void add_run(Sums *sums, Feed feed, PLANE_PARAMS, uint M, uint K, uint e, uint lane_row, uint run) {
    Stored stored[STEPS][LANE_ROWS];
    Fetched fetched[STEPS][LANE_ROWS];
    fetch_weights(stored, PLANES, M, K, e, lane_row, run);
    FOR_EACH_BLOCK fetched[step][r] = decode_fetched(stored[step][r], K, run, step);
    UNROLL for (uint stage = 0; stage < STAGES_IN_RUN; stage++) {
        local const Eight *x = next_stage(feed, run, stage) + get_local_id(0) % WARP;
        const uint step = stage / STAGES_IN_STEP, first_eight = stage % STAGES_IN_STEP * STAGED_EIGHTS;  // @stage
        UNROLL for (uint i = 0; i < STAGED_EIGHTS; i++)
            add_eights(sums, fetched[step], first_eight + i, x + i * EIGHT_STRIDE);
    }
}

void store_sums(const Sums *sums, Tile tile, global float *y, uint y_stride, uint M, uint lane_row) {
    UNROLL for (uint s = 0; s < SLOT_FRAGMENTS; s++) {
        UNROLL for (uint odd = 0; odd < 2; odd++) {
            uint position = position_in(tile, FRAGMENT_SLOTS * s + get_local_id(0) % 4 * 2 + odd);  // @result
            if (position == EMPTY_SLOT) continue;
            global float *results = y + (Index)position * y_stride + lane_row;
            UNROLL for (uint r = 0; r < LANE_ROWS; r++) {
                const float2 pair = pair_of_results(sums, s, r);
                if (lane_row + ROW_STEP * r < M) results[ROW_STEP * r] = odd ? pair.y : pair.x;
            }
        }
    }
}

// It has no reqd_work_group_size, with which the compiler would ignore the limit on registers.
kernel void matmul_bf16(PLANE_PARAMS, global const Eight *restrict x, global const uint *restrict slots,
                        global const ushort *restrict experts, global const int *restrict count,
                        global Fragment *partial_sums, global uint *arrivals, global float *restrict y, uint M, uint K,
                        uint y_stride, uint y_first, uint N, uint routed, uint log2_splits, uint split_runs) {
    local Eight stages[2 * STAGE_SIZE];
    local uint arrived;
    const uint me = get_local_id(0), runs = ceil_div(K / 32, RUN_BLOCKS);
    const uint splits = 1u << log2_splits, split = (uint)get_group_id(0) & (splits - 1);  // a division would take long
    const Tile tile = {slots, (uint)get_group_id(0) >> log2_splits, N, routed};
    if (routed && tile.index >= *count) return;
    const uint e = routed ? experts[tile.index] : 0;
    const uint lane_row = get_group_id(1) * GROUP_ROWS + me / WARP * WARP_ROWS + first_row_of_lane();
    uint first_run = split * split_runs, end = min(runs, first_run + split_runs);  // @runs

    const Feed feed = {x + ((Index)tile.index * runs * STAGES_IN_RUN * STAGE_SIZE + me), stages, end};
    request_stage(feed, first_run, 0);
    Sums sums = {0};
#pragma unroll 1
    for (uint run = first_run; run < end; run++) add_run(&sums, feed, PLANES, M, K, e, lane_row, run);

    if (splits > 1) {
        const uint place = (uint)(get_group_id(1) * get_num_groups(0) + get_group_id(0)) >> log2_splits;
        partial_sums += (Index)place * splits * FRAGMENTS * ITEMS + me;
        if (!hand_in_split(&sums, partial_sums, arrivals + place, &arrived, split, splits)) return;
        read_splits(&sums, partial_sums, splits);
    }
    store_sums(&sums, tile, y + y_first, y_stride, M, lane_row);
}
