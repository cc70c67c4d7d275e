// Adds up the sums of the teams and of the work-groups among which K is split, in an order that is always the same.
// It takes them in pairs: one row's, for two neighbouring slots.
#define LANE_PAIRS (RESULT_PAIRS * RESULT_ROWS)
#define WARP_PAIRS (LANE_PAIRS * WARP)
#define TEAMS_AT_ONCE (LANE_PAIRS == 1 ? 8 : LANE_PAIRS == 2 ? 3 : 1)  // whose loads overlap
#define FOR_EACH_PAIR UNROLL for (uint i = 0; i < LANE_PAIRS; i++)

typedef struct {
    float2 pairs[LANE_PAIRS];  // [pair of slots][row]
    uint is_in[LANE_PAIRS];    // until another group has taken it over
} Results;

// [place in a team][team][pair][lane], with room for loads that go past the last team.
#define PAIRS_OF_TEAMS ((ITEMS / WARP + TEAMS_AT_ONCE - 1) * WARP_PAIRS)

// The first team gets the sums of all. `pairs` may hold anything until then.
void add_teams(Results *results, local float2 *pairs, Team team, uint teams) {
    pairs += team.place * teams * WARP_PAIRS + (uint)get_local_id(0) % WARP;
    barrier(CLK_LOCAL_MEM_FENCE);
    FOR_EACH_PAIR pairs[team.index * WARP_PAIRS + i * WARP] = results->pairs[i];
    barrier(CLK_LOCAL_MEM_FENCE);
    if (team.index > 0) return;
#pragma unroll 1
    for (uint left = teams - 1; (int)left > 0; left -= TEAMS_AT_ONCE, pairs += TEAMS_AT_ONCE * WARP_PAIRS) {
        UNROLL for (uint other = 1; other <= TEAMS_AT_ONCE; other++) {
            FOR_EACH_PAIR {
                const float2 sum = results->pairs[i] + pairs[other * WARP_PAIRS + i * WARP];
                results->pairs[i] = other <= left ? sum : results->pairs[i];  // @teams
            }
        }
    }
}

// The splits meet two by two, as in a tournament, and none waits. The first to arrive leaves its pair in a box and
// drops out. The second finds it there, empties the box and goes on, with a sum that does not depend on who was first.
//
// An empty box is zero. Once +0 is added a sum is not -0, so with its sign flipped it is never that.
// From the lane's `first_box` on, `boxes` is [split][pair]. The result tells whether any of the lane's pairs is left.
bool add_splits(Results *results, global ulong *boxes, uint first_box, uint split_boxes, uint split, uint splits) {
    // @zeros
    FOR_EACH_PAIR results->pairs[i] += 0.0f;
#pragma unroll 1
    for (uint round = 1; round < splits; round *= 2) {
        const uint box = first_box + ((split & -round) | round) * split_boxes;
        uint2 found[LANE_PAIRS];
        // With branches, each swap would wait for the last. So a pair that is out puts zero in split 0's unused box.
        FOR_EACH_PAIR {
            const ulong left = results->is_in[i] ? as_ulong(as_uint2(results->pairs[i]) ^ 0x80000000u) : 0;
            found[i] = as_uint2(swap_in(boxes + (results->is_in[i] ? box : first_box) + i * WARP, left));
        }
        bool is_any_in = false;
        FOR_EACH_PAIR {
            results->is_in[i] = found[i].x != 0;  // @split
            results->pairs[i] -= as_float2(found[i]);
            if (results->is_in[i]) (boxes + box)[i * WARP] = 0;
            is_any_in |= results->is_in[i];
        }
        if (!is_any_in) return false;
    }
    return true;
}

// `at` is where the lane's first row lies among a position's results, and `rows` how many exist from there on.
void store_results(const Results *results, global float *y, uint y_stride, uint at, int rows, Tile tile) {
    UNROLL for (uint pair = 0; pair < RESULT_PAIRS; pair++) {
        UNROLL for (uint odd = 0; odd < (TILE_SLOTS > 1 ? 2 : 1); odd++) {
            uint position = position_in(tile, first_slot_of_pair(pair) + odd);  // @result
            global float *to = y + ((Index)position * y_stride + at);
            UNROLL for (int r = 0; r < RESULT_ROWS; r++) {
                const uint i = pair * RESULT_ROWS + r;
                const bool is_wanted = results->is_in[i] && position != EMPTY_SLOT && (int)ROW_STEP * r < rows;
                if (is_wanted) to[ROW_STEP * r] = odd ? results->pairs[i].y : results->pairs[i].x;
            }
        }
    }
}
