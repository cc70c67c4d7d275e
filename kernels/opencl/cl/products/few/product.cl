// The product of a few tokens on NVIDIA's tensor cores, in one launch. A work-group computes team_warps * WARP_ROWS
// rows by a tile of TILE_SLOTS slots, over its share of K. in_q8_1.cl or in_bf16.cl has the arithmetic.
// Groups: (tiles * splits, ceil(M / those rows)) of teams * team_warps warps, with no global offset.
// `boxes` must start as zeros, and is left so.

#if TILE_SLOTS == 1
// A tile is a position, with an expert of its own as in matvec.cl. An id >= `all_experts` gives a row of NaN,
// unless that is 0.
#define TILE_NUMBERS uint E, uint first_expert, uint all_experts
#define TILE_BUFFERS global const uint *restrict ids
#else
// If `routed`, the buffers are `route`'s.
#define TILE_NUMBERS uint N, uint routed
#define TILE_BUFFERS global const uint *restrict slots, global const ushort *restrict experts, global const int *count
#endif

// It has no reqd_work_group_size, with which the compiler would ignore the limit on registers. What only a bank needs
// comes last, since each further 64 bytes of arguments that a kernel reads cost it a wait.
kernel void few_tokens(PLANE_PARAMS, global const float8 *restrict x, global ulong *boxes, global float *restrict y,
                       uint M, uint K, uint y_stride, uint y_first, uint teams, uint team_warps, uint teams_in_a_warp,
                       uint log2_splits, TILE_NUMBERS, uint picks, TILE_BUFFERS) {
    local union {
        Stage stages[MOST_TEAMS][STAGES];
        float2 pairs[PAIRS_OF_TEAMS];
    } memory;
    local uint4 zeros[ZEROS + 1];
    const uint2 group = group_without_offset();
    const uint splits = 1u << log2_splits, split = group.x & (splits - 1), lane = (uint)get_local_id(0) % WARP;
    const Team team = my_team(team_warps, teams_in_a_warp);
    const uint warp_row = (group.y * team_warps + team.place) * WARP_ROWS;
#if TILE_SLOTS == 1
    const Tile tile = {0, group.x >> log2_splits, UINT_MAX, false};
    const bool routed = E != 0;
#else
    const Tile tile = {slots, group.x >> log2_splits, N, routed};
#endif

    const Tile in_order = {0, tile.index, tile.N, false};
    Source source = {.x = x, .M = M, .K = K, .e = 0, .m = warp_row + first_row_of_lane()};
    FOR_EACH_ROUND source.x_rows[round] = position_in(in_order, slot_of_round(team, round));
    if (routed) {
#if TILE_SLOTS == 1
        const bool is_unknown = all_experts != 0 && ids[tile.index] >= all_experts;
        if (is_unknown && lane < WARP_ROWS && warp_row + lane < M)
            y[(Index)tile.index * y_stride + y_first + warp_row + lane] = NAN;
        source.e = ids[tile.index] - first_expert;
        if (source.e >= E) return;
#else
        if (tile.index >= *count) return;
        source.e = experts[tile.index];
#endif
        FOR_EACH_ROUND {
            const uint position = position_in(tile, slot_of_round(team, round));
            source.x_rows[round] = position / (position == EMPTY_SLOT ? 1 : picks);  // @row
        }
    }

    const uint first_turn = team.index * splits + split, turns = ceil_div(K / 32, TURN_BLOCKS), apart = teams * splits;
    Loads loads;
    FOR_EACH_ROUND loads.x[round] = 0.0f;
    if (first_turn < turns) load_turn(&loads, PLANES, &source, first_turn);
    UNROLL for (uint i = 0; i < ZEROS; i += WARP)  // by every warp, so that none waits for another
        if (i + lane < ZEROS) zeros[i + lane] = 0u;
    local Stage *stages = memory.stages[team.index];
    Sums sums = {0};
    // tools/emulation rewrites this loop, to give all teams equally many turns.
#pragma unroll 1
    for (uint turn = first_turn, taken = 0; turn < turns; turn += apart, taken++)
        take_turn(&sums, &loads, stages + taken % STAGES, zeros, team, PLANES, &source, turn, turn + apart);

    Results results;
    FOR_EACH_PAIR results.pairs[i] = pair_of_results(&sums, i / RESULT_ROWS, i % RESULT_ROWS);
    FOR_EACH_PAIR results.is_in[i] = has_results();
    add_teams(&results, memory.pairs, team, teams);
    const uint first_split = group.y * groups_across() + group.x - split;
    const uint first_box = (first_split * team_warps + team.place) * WARP_PAIRS + lane;
    const uint row = warp_row + first_row_of_results();
    if (team.index == 0 && add_splits(&results, boxes, first_box, team_warps * WARP_PAIRS, split, splits))
        store_results(&results, y, y_stride, y_first + row, M - row, tile);
}
