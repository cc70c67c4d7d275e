// A team's turn. It rounds the activations into local memory, asks for all that its next turn needs, and multiplies
// while that is on its way.

// Neighbouring items take the eights of a slot, and a team takes all slots in at most so many rounds.
#define TURN_EIGHTS (4 * TURN_BLOCKS)
#define X_ROUNDS ((TURN_EIGHTS * TILE_SLOTS + LEAST_TEAM_WARPS * WARP - 1) / (LEAST_TEAM_WARPS * WARP))
#define FOR_EACH_ROUND UNROLL for (uint round = 0; round < X_ROUNDS; round++)

// What a lane loads for a turn.
typedef struct {
    float8 x[X_ROUNDS];
    Stored weights[STEPS][LANE_ROWS];
} Loads;

// Where it loads that.
typedef struct {
    global const float8 *x;
    uint x_rows[X_ROUNDS];  // or EMPTY_SLOT
    uint M, K, e, m;
} Source;

uint slot_of_round(Team team, uint round) {
    return ((round * team.warps + team.place) * WARP + (uint)get_local_id(0) % WARP) / TURN_EIGHTS;
}

// An empty slot's results are dropped, and past the end of the row the weights are zero. Those keep the activations
// that they have.
void load_turn(Loads *loads, PLANE_PARAMS, const Source *source, uint turn) {
    const uint eight = turn * TURN_EIGHTS + (uint)get_local_id(0) % TURN_EIGHTS, in_row = source->K / 8;
    const bool exists = BLOCKS_PER_SOURCE_BLOCK >= TURN_BLOCKS || eight < in_row;
    FOR_EACH_ROUND {
        const uint row = source->x_rows[round];
        if (exists && row != EMPTY_SLOT) loads->x[round] = source->x[(Index)row * in_row + eight];
    }
    fetch_weights(loads->weights, PLANES, source->M, source->K, source->e, source->m, turn);
}

void stage_x(local Stage *stage, const Loads *loads, const Source *source, Team team) {
    const uint eight = (uint)get_local_id(0) % TURN_EIGHTS;
    FOR_EACH_ROUND {
        const bool is_filled = source->x_rows[round] != EMPTY_SLOT;
        stage_eight(stage, slot_of_round(team, round), eight / 4, eight % 4, loads->x[round], is_filled);
    }
}

float2 pinned_halves(float2 terms) {
    const float first = pinned(terms.x);
    return (float2)(first, SCALE_PER_HALF ? pinned(terms.y) : first);
}

// Settles a block in registers of its own, so that the next loads can have the old ones. Left to itself, the compiler
// moves the new values instead, in the midst of multiplying, and waits for them there.
Fetched settled(Fetched fetched, uint one) {
#if TAKES_BITS
    fetched.bits.q = copy_of_four(fetched.bits.q, one);
    if (QH_BYTES) fetched.bits.qh = (uint2)(copy_of(fetched.bits.qh.x, one), copy_of(fetched.bits.qh.y, one));
#elif Q_BYTES == 32
    fetched.block.codes = (uint8)(copy_of_four(fetched.block.codes.lo, one), copy_of_four(fetched.block.codes.hi, one));
#endif
    fetched.block.scale = pinned_halves(fetched.block.scale);
#if HAS_MIN && !defined(MIN_CODE)
    fetched.block.min = pinned_halves(fetched.block.min);
#endif
    return fetched;
}

// `loads` has this turn's, and then the next one's if there is one.
void take_turn(Sums *sums, Loads *loads, local Stage *stage, local const uint4 *zeros, Team team, PLANE_PARAMS,
               const Source *source, uint turn, uint next_turn) {
    const uint K = source->K, one = K % 32 + 1;  // always 1, which the compiler cannot know
    Fetched fetched[STEPS][LANE_ROWS];
    if (STAGES == 1) wait_for_team(team);
    stage_x(stage, loads, source, team);
    FOR_EACH_BLOCK fetched[step][r] = settled(decode_fetched(loads->weights[step][r], K, turn, step), one);
    if (next_turn * TURN_BLOCKS < K / 32) load_turn(loads, PLANES, source, next_turn);
    wait_for_team(team);  // @turn
    add_turn(sums, fetched, stage, zeros);
}
