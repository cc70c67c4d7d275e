// A lane's sums in a product in bf16, and how it adds to them.
#define ROW_FRAGMENTS (WARP_ROWS / FRAGMENT_ROWS)
#define SLOT_FRAGMENTS (TILE_SLOTS / FRAGMENT_SLOTS)
#define FRAGMENTS (SLOT_FRAGMENTS * ROW_FRAGMENTS)

typedef struct {
    Fragment fragments[FRAGMENTS];  // [fragment of slots][fragment of rows]
} Sums;

// Adds eight i of a block in each of the lane's rows. `x` is the lane's in the first fragment of slots.
void add_eights(Sums *sums, const Fetched *rows, uint i, local const Eight *x) {
    Eight w[LANE_ROWS];
    UNROLL for (uint r = 0; r < LANE_ROWS; r++) w[r] = eight_weights(rows[r], i);
    UNROLL for (uint s = 0; s < SLOT_FRAGMENTS; s++) {
        const Eight of_slot = x[s * WARP];
        Fragment *fragments = sums->fragments + s * ROW_FRAGMENTS;
        UNROLL for (uint r = 0; r < ROW_FRAGMENTS; r++)
            fragments[r] = mma_bf16(w[2 * r].lo, w[2 * r + 1].lo, of_slot.lo, fragments[r]);
        UNROLL for (uint r = 0; r < ROW_FRAGMENTS; r++)
            fragments[r] = mma_bf16(w[2 * r].hi, w[2 * r + 1].hi, of_slot.hi, fragments[r]);
    }
}

// The results of the lane's row r, for its two slots in fragment s.
float2 pair_of_results(const Sums *sums, uint s, uint r) {
    const Fragment fragment = sums->fragments[s * ROW_FRAGMENTS + r / 2];
    return WEIGHT_UNIT * (r % 2 ? fragment.hi : fragment.lo);
}
