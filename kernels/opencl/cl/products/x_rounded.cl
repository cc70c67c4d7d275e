// Feeds a narrow tile from the f32 activations, which spares it a launch. Each team rounds a step of them into local
// memory, [eight][slot][block], while the next step's are on their way.
#define STAGED_EIGHTS BLOCK_EIGHTS
#define EIGHT_STRIDE (STEP_BLOCKS * TILE_SLOTS + 2)  // the spare ones spread the stores over the banks
#define STAGE_SIZE (STAGED_EIGHTS * EIGHT_STRIDE)

// Sixteen neighbouring items take a slot.
#define STEP_EIGHTS (STEP_BLOCKS * BLOCK_EIGHTS)
#define X_ROUNDS ((STEP_EIGHTS * TILE_SLOTS + TEAM_ITEMS - 1) / TEAM_ITEMS)
#define SLOT_OF_ROUND(i) (((i) * TEAM_ITEMS + place_in_team()) / STEP_EIGHTS)

typedef float8 XType;

typedef struct {
    global const float8 *x;
    uint rows[X_ROUNDS];  // of x, or EMPTY_SLOT
    float8 values[X_ROUNDS];
    uint K;
} Feed;

// An empty slot's results are dropped, and past the end of the row the weights are zero. Those keep what they have.
void read_step(Feed *feed, uint step) {
    const uint eight = step * STEP_EIGHTS + get_local_id(0) % STEP_EIGHTS, in_row = feed->K / 8;
    const bool exists = BLOCKS_PER_SOURCE_BLOCK >= RUN_BLOCKS || eight < in_row;
    UNROLL for (uint i = 0; i < X_ROUNDS; i++)
        if (exists && feed->rows[i] != EMPTY_SLOT) feed->values[i] = feed->x[(Index)feed->rows[i] * in_row + eight];
}

void start_feed(Feed *feed, local Eight *stages, global const XType *x, Tile tile, uint K, uint picks, Runs runs) {
    feed->x = x;
    feed->K = K;
    UNROLL for (uint i = 0; i < X_ROUNDS; i++) feed->values[i] = 0.0f;
    UNROLL for (uint i = 0; i < X_ROUNDS; i++) feed->rows[i] = position_in(tile, SLOT_OF_ROUND(i));  // @row
    if (picks > 1)
        UNROLL for (uint i = 0; i < X_ROUNDS; i++) feed->rows[i] /= feed->rows[i] == EMPTY_SLOT ? 1 : picks;
    if (runs.first < runs.end) read_step(feed, 2 * runs.first);
}

local const Eight *next_stage(Feed *feed, local Eight *stages, Runs runs, uint run, uint step) {
    const uint me = get_local_id(0);
#if STAGES == 1
    wait_for_team();
#endif
    local Eight *stage = stages + step % STAGES * STAGE_SIZE;
    local Eight *mine = stage + (me % BLOCK_EIGHTS * EIGHT_STRIDE + me / BLOCK_EIGHTS % STEP_BLOCKS);
    UNROLL for (uint i = 0; i < X_ROUNDS; i++)
        if (SLOT_OF_ROUND(i) < TILE_SLOTS) mine[SLOT_OF_ROUND(i) * STEP_BLOCKS] = eight_in_bf16(feed->values[i]);
    if (step == 0) read_step(feed, 2 * run + 1);
    else if (run + TEAMS < runs.end) read_step(feed, 2 * (run + TEAMS));
    wait_for_team();
    return stage;
}
