// Feeds a tile with what `tile_x` has rounded. The group copies it into two stages in local memory by turns, so that
// one is on its way while the other is multiplied.
#if TILE_SLOTS > 64
#define STAGED_EIGHTS (BLOCK_EIGHTS / 2)  // of each block of a step
#else
#define STAGED_EIGHTS BLOCK_EIGHTS
#endif
#define EIGHT_STRIDE (STEP_BLOCKS * TILE_SLOTS)
#define STAGE_SIZE (STAGED_EIGHTS * EIGHT_STRIDE)
#define STAGES_IN_STEP (BLOCK_EIGHTS / STAGED_EIGHTS)
#define STAGES_IN_RUN (STEPS * STAGES_IN_STEP)

#if STAGE_SIZE % ITEMS
#error "the items have equal shares of a stage"
#endif

typedef struct {
    global const Eight *x;  // this item's first, in its tile
    local Eight *stages;
    uint end;  // of the group's runs
} Feed;

// `stage` counts from the start of `run`, on into the next.
void request_stage(Feed feed, uint run, uint stage) {
    global const Eight *from = feed.x + (Index)(run * STAGES_IN_RUN + stage) * STAGE_SIZE;
    local Eight *to = feed.stages + stage % 2 * STAGE_SIZE + get_local_id(0);
    if (run + stage / STAGES_IN_RUN < feed.end)
        UNROLL for (uint i = 0; i < STAGE_SIZE; i += ITEMS) copy_later(to + i, from + i);
    end_batch_of_copies();
}

local const Eight *next_stage(Feed feed, uint run, uint stage) {
    wait_for_copies();
    barrier(CLK_LOCAL_MEM_FENCE);
    request_stage(feed, run, stage + 1);
    return feed.stages + stage % 2 * STAGE_SIZE;
}
