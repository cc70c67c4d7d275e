// How a work-group of matmul_bf16.cl is divided, and what its parts hold.
//
// A team of TEAM_WARPS warps takes all of the group's rows, and the TEAMS teams take turns at the runs of K.
// A run is two steps of four blocks. Lane 4g + t has block t of a step: of slot g, and of LANE_ROWS rows.
#define TEAM_ITEMS (ITEMS / TEAMS)
#define TEAM_WARPS (TEAM_ITEMS / WARP)
#define WARP_ROWS (GROUP_ROWS / TEAM_WARPS)
#define LANE_ROWS (WARP_ROWS / 8)
#define ROW_FRAGMENTS (WARP_ROWS / FRAGMENT_ROWS)
#define SLOT_FRAGMENTS ((TILE_SLOTS + FRAGMENT_SLOTS - 1) / FRAGMENT_SLOTS)
#define FRAGMENTS (SLOT_FRAGMENTS * ROW_FRAGMENTS)
#define STEP_BLOCKS 4
#define BLOCK_EIGHTS 4

#if TEAM_WARPS > 1 && TEAMS > 15
#error "each team needs a barrier of its own"
#endif

uint my_team(void) { return TEAMS == 1 ? 0 : (uint)get_local_id(0) / TEAM_ITEMS; }
uint place_in_team(void) { return (uint)get_local_id(0) % TEAM_ITEMS; }

void wait_for_team(void) {
#if TEAMS == 1
    barrier(CLK_LOCAL_MEM_FENCE);
#elif TEAM_WARPS == 1
    wait_for_warp();
#else
    wait_at_barrier(1 + my_team(), TEAM_ITEMS);
#endif
}

// A lane's: [fragment of slots][fragment of rows].
typedef struct {
    Fragment fragments[FRAGMENTS];
} Sums;

// The runs of a team: `first`, and every TEAMS-th after it.
typedef struct {
    uint first, end;
} Runs;

// Which position each slot of a work-group's tile holds.
typedef struct {
    global const uint *slots;
    uint index, N, routed;
} Tile;

uint position_in(Tile tile, uint slot) {
    const uint among_all = tile.index * TILE_SLOTS + slot;
    const uint in_order = slot < TILE_SLOTS && among_all < tile.N ? among_all : EMPTY_SLOT;
    return tile.routed && slot < TILE_SLOTS ? tile.slots[among_all] : in_order;
}
