// How a work-group of product.cl is divided.
//
// Its warps form teams of `team_warps`, from LEAST_TEAM_WARPS up. Each team takes all of the group's rows, WARP_ROWS
// to a warp, and the teams take turns along K. In a turn each lane has four blocks, of two rows or of four.
#define STEPS (4 * WARP / WARP_ROWS / STEP_BLOCKS)
#define MOST_TEAMS (ITEMS / WARP / LEAST_TEAM_WARPS)

// For lane t of a quad. Neighbouring blocks share scales and high bits, so a lane takes those where it can.
uint block_of_step(uint t, uint step) {
    const uint of_lane = t * STEP_BLOCKS / 4;
#ifdef BLOCKS_LIE_IN_ROWS
    return step * STEP_BLOCKS + of_lane;
#else
    return of_lane * STEPS + step;
#endif
}

typedef struct {
    uint index, warps;
    uint place;  // of this warp in it
} Team;

// A division would take long, so the host gives `teams_in_a_warp`: 2^16 / team_warps, rounded up.
Team my_team(uint team_warps, uint teams_in_a_warp) {
    const uint warp = same_in_all_lanes((uint)get_local_id(0) / WARP), index = warp * teams_in_a_warp >> 16;
    const Team team = {index, team_warps, warp - index * team_warps};
    return team;
}

void wait_for_team(Team team) {
    if (LEAST_TEAM_WARPS == 1 && team.warps == 1) wait_for_warp();
    else wait_at_barrier(1 + team.index, team.warps * WARP);
}
