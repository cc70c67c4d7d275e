// Adds up the sums of the teams and of the work-groups among which K is split, in an order that is always the same.
#define SPLITS_AT_ONCE (FRAGMENTS < 8 ? 8 / FRAGMENTS : 1)  // whose loads overlap

// The first team gets the sums of all.
void add_teams(Sums *sums, local Fragment *others) {
    others += place_in_team();  // [team - 1][fragment][item]
    barrier(CLK_LOCAL_MEM_FENCE);
    if (my_team() > 0)
        UNROLL for (uint f = 0; f < FRAGMENTS; f++)
            others[((my_team() - 1) * FRAGMENTS + f) * TEAM_ITEMS] = sums->fragments[f];
    barrier(CLK_LOCAL_MEM_FENCE);
    if (my_team() == 0)
        UNROLL for (uint i = 0; i < (TEAMS - 1) * FRAGMENTS; i++)
            sums->fragments[i % FRAGMENTS] += others[i * TEAM_ITEMS];
}

// `partial` is [split][fragment][item], from this item on.
void read_splits(Sums *sums, global const Fragment *partial, uint splits) {
    UNROLL for (uint f = 0; f < FRAGMENTS; f++) sums->fragments[f] = 0.0f;
#pragma unroll 1
    for (uint first = 0; first < splits; first += SPLITS_AT_ONCE) {
        UNROLL for (uint i = 0; i < SPLITS_AT_ONCE; i++) {
            // The last split is read again for those that do not exist, so that no branch comes between the loads.
            const uint other = min(first + i, splits - 1);
            bool exists = first + i < splits;  // @split
            UNROLL for (uint f = 0; f < FRAGMENTS; f++) {
                const Fragment sum = sums->fragments[f] + read_anew(&partial[(other * FRAGMENTS + f) * TEAM_ITEMS]);
                sums->fragments[f] = exists ? sum : sums->fragments[f];
            }
        }
    }
}

// Leaves the first team's sums in `partial`. The last group to do so gets true.
bool hand_in_split(const Sums *sums, global Fragment *partial, global uint *arrivals, local uint *arrived, uint split,
                   uint splits) {
    if (my_team() == 0)
        UNROLL for (uint f = 0; f < FRAGMENTS; f++) partial[(split * FRAGMENTS + f) * TEAM_ITEMS] = sums->fragments[f];
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    if (get_local_id(0) == 0) *arrived = count_arrival(arrivals, splits);
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    return *arrived == splits;
}
