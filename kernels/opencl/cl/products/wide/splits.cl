// Adds up the sums of the work-groups among which K is split, in an order that is always the same.

// `partial` is [split][fragment][item], from this item on.
void read_splits(Sums *sums, global const Fragment *partial, uint splits) {
    UNROLL for (uint f = 0; f < FRAGMENTS; f++) sums->fragments[f] = 0.0f;
#pragma unroll 1
    for (uint split = 0; split < splits; split++) {  // @split
        UNROLL for (uint f = 0; f < FRAGMENTS; f++)
            sums->fragments[f] += read_anew(&partial[(split * FRAGMENTS + f) * ITEMS]);
    }
}

// Leaves the group's sums in `partial`. The last group to do so gets true.
bool hand_in_split(const Sums *sums, global Fragment *partial, global uint *arrivals, local uint *arrived, uint split,
                   uint splits) {
    UNROLL for (uint f = 0; f < FRAGMENTS; f++) partial[(split * FRAGMENTS + f) * ITEMS] = sums->fragments[f];
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    if (get_local_id(0) == 0) *arrived = count_arrival(arrivals, splits);
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    return *arrived == splits;
}
