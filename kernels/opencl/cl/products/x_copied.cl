// Feeds a wide tile with what `tile_x` has rounded. Each team copies it into two stages in local memory by turns, so
// that one is on its way while the other is multiplied.
#if TILE_SLOTS > 64
#define STAGED_EIGHTS (BLOCK_EIGHTS / 2)  // of each block of a step
#else
#define STAGED_EIGHTS BLOCK_EIGHTS
#endif
#define EIGHT_STRIDE (STEP_BLOCKS * TILE_SLOTS)
#define STAGE_SIZE (STAGED_EIGHTS * EIGHT_STRIDE)
#define STAGES_IN_RUN (2 * BLOCK_EIGHTS / STAGED_EIGHTS)

#if STAGES != 2 || STAGE_SIZE % TEAM_ITEMS
#error "one stage is copied while another is multiplied, and a team's items have equal shares of it"
#endif

typedef Eight XType;

typedef struct {
    global const Eight *x;  // this item's first, in its tile
    uint next;              // of the two stages
} Feed;

// `stage` counts from the start of `run`, on into the team's later runs.
void request_stage(const Feed *feed, local Eight *to, Runs runs, uint run, uint stage) {
    run += stage / STAGES_IN_RUN * TEAMS;
    global const Eight *from = feed->x + (Index)(run * STAGES_IN_RUN + stage % STAGES_IN_RUN) * STAGE_SIZE;
    to += place_in_team();
    if (run < runs.end) UNROLL for (uint i = 0; i < STAGE_SIZE; i += TEAM_ITEMS) copy_later(to + i, from + i);
    end_batch_of_copies();
}

void start_feed(Feed *feed, local Eight *stages, global const XType *x, Tile tile, uint K, uint picks, Runs runs) {
    feed->x = x + ((Index)tile.index * ceil_div(K / 32, RUN_BLOCKS) * STAGES_IN_RUN * STAGE_SIZE + place_in_team());
    feed->next = 0;
    request_stage(feed, stages, runs, runs.first, 0);
}

local const Eight *next_stage(Feed *feed, local Eight *stages, Runs runs, uint run, uint stage) {
    const uint now = feed->next, spent = 1 - now;
    feed->next = spent;
    wait_for_copies();
    wait_for_team();
    request_stage(feed, stages + spent * STAGE_SIZE, runs, run, stage + 1);
    return stages + now * STAGE_SIZE;
}
