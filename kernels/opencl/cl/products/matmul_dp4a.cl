// The batched integer product (GEMM). A work-group computes ITEMS rows by one tile of slots: each item keeps one row's
// sums, and the tile's activations pass through local memory, STAGED_BLOCKS at a time.
// Groups: (tiles, ceil(M / ITEMS)), so that neighbouring groups read the same weights.
//
// With SPLITS_K a group takes only `split_blocks` of K, a multiple of STAGED_BLOCKS, and the matrix must be plain. Its
// sums go to y[split, position, m], for add_splits.cl. Groups: (tiles, ceil(M / ITEMS) * splits).
#define STAGED_HALVES (2 * STAGED_BLOCKS)

#ifdef SPLITS_K
#define SPLIT_PARAM , uint split_blocks
#else
#define SPLIT_PARAM
#endif

// Slots are multiplied in groups, empty or not, by loops whose count the compiler knows. Where loops stay rolled,
// neither helps.
#ifdef ON_CPU
#define SLOT_GROUP 1
#define LOOPED_SLOTS(used) (used)
#else
#define SLOT_GROUP 8
#define LOOPED_SLOTS(used) TILE_SLOTS
#endif

kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1)))
void matmul_dp4a(PLANE_PARAMS, TILE_PARAMS SPLIT_PARAM) {
    local uint4 staged_codes[TILE_SLOTS][STAGED_HALVES];
    local XScales staged_scales[TILE_SLOTS][STAGED_BLOCKS];
    const uint me = get_local_id(0), tile = group_x(), first_slot = tile * TILE_SLOTS;
    const uint B = K / 32;
#ifdef SPLITS_K
    const uint row_groups = ceil_div(M, ITEMS), split = group_y() / row_groups, m = group_y() % row_groups * ITEMS + me;
    uint first = split * split_blocks, end = min(B, first + split_blocks);  // @split
    y += (Index)split * N * y_stride;
#else
    const uint m = group_y() * ITEMS + me, end = B;
    uint first = 0;
#endif
    // An unused tile takes one empty turn, not a return: CPU drivers are slow or wrong on barriers that may be skipped.
    const bool in_use = !routed || tile < *count;
    const uint e = routed && in_use ? experts[tile] : 0;
    uint used = 0;
    while (in_use && used < TILE_SLOTS && POSITION(first_slot + used) != EMPTY_SLOT) used += SLOT_GROUP;
    uint rows_of_x = routed ? used : min(used, N - first_slot);  // @slots

    float sums[TILE_SLOTS];
    UNROLL for (uint s = 0; s < TILE_SLOTS; s++) sums[s] = 0.0f;
    do {
        uint blocks = min((uint)STAGED_BLOCKS, end - first);  // @blocks
        barrier(CLK_LOCAL_MEM_FENCE);
        for (uint i = me; i < used * STAGED_HALVES; i += ITEMS) {
            const uint s = i / STAGED_HALVES, h = i % STAGED_HALVES;
            const bool exists = s < rows_of_x && h / 2 < blocks;
            const Index at = (Index)(first_slot + s) * B + first;
            staged_codes[s][h] = exists ? x_codes[at * 2 + h] : (uint4)(0u);
            if (h % 2 == 0)
                staged_scales[s][h / 2] =
                    exists ? x_scales_of((uint8)(x_codes[at * 2 + h], x_codes[at * 2 + h + 1]), x_scales[at + h / 2])
                           : (XScales)(0.0f);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        for (uint j = 0; j < blocks; j++) {
            const Block block = read_block(PLANES, M, K, e, min(m, M - 1), first / RUN_BLOCKS, first % RUN_BLOCKS + j);
            UNROLL for (uint group = 0; group < LOOPED_SLOTS(used); group += SLOT_GROUP) {
                if (group >= used) continue;
                UNROLL for (uint s = group; s < group + SLOT_GROUP; s++) {
                    const uint8 codes = (uint8)(staged_codes[s][2 * j], staged_codes[s][2 * j + 1]);  // @slot
                    sums[s] = add_block(sums[s], block, codes, staged_scales[s][j]);
                }
            }
        }
        first += STAGED_BLOCKS;
    } while (first < end && in_use);

    UNROLL for (uint s = 0; s < LOOPED_SLOTS(used); s++) {
        uint position = s < used ? POSITION(first_slot + s) : EMPTY_SLOT;  // @result
        if (position != EMPTY_SLOT && m < M) y[(Index)position * y_stride + y_first + m] = sums[s];
    }
}
