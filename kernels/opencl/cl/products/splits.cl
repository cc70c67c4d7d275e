// Adds up the sums of the work-groups among which K is split, in the order of K whichever of them finishes last.
#define TILE_FRAGMENTS (SLOT_FRAGMENTS * ROW_FRAGMENTS)
#define SPLITS_AT_ONCE (TILE_FRAGMENTS < 16 ? 16 / TILE_FRAGMENTS : 1)  // whose loads overlap

// Leaves this group's sums in `partial_sums`. The last group to do so gets true, and the sums of all.
bool add_splits(Sums *sums, global Sums *partial_sums, global uint *arrivals, local uint *arrived, uint split,
                uint splits) {
    const uint me = get_local_id(0);
    Fragment *mine = (Fragment *)sums->fragments;
    global Fragment *partial = (global Fragment *)partial_sums + me;  // [split][fragment][item]
    UNROLL for (uint f = 0; f < TILE_FRAGMENTS; f++) partial[(split * TILE_FRAGMENTS + f) * ITEMS] = mine[f];
    barrier(CLK_GLOBAL_MEM_FENCE);
    if (me == 0) *arrived = count_arrival(arrivals, splits);
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    if (*arrived != splits) return false;

    UNROLL for (uint f = 0; f < TILE_FRAGMENTS; f++) mine[f] = 0.0f;
#pragma unroll 1
    for (uint first = 0; first < splits; first += SPLITS_AT_ONCE) {
        UNROLL for (uint i = 0; i < SPLITS_AT_ONCE; i++) {
            // Past the last split that one stands in, so that no branch comes between the loads.
            const uint other = min(first + i, splits - 1);
            bool exists = first + i < splits;  // @split
            UNROLL for (uint f = 0; f < TILE_FRAGMENTS; f++) {
                const Fragment with_other = mine[f] + read_anew(&partial[(other * TILE_FRAGMENTS + f) * ITEMS]);
                mine[f] = exists ? with_other : mine[f];
            }
        }
    }
    return true;
}
