// The batched integer product on NVIDIA's tensor cores, for a tile of any TILE_SLOTS and with K split among groups.
// A work-group computes ITEMS rows by one tile, over `split_runs` runs of K. Each warp takes 32 of the rows.
// Groups: (tiles * splits, ceil(M / ITEMS)), with no global offset.
//
// With QUANTISES_X the kernel takes f32 activations, which spares a narrow tile a launch. Otherwise x is `tile_x`'s,
// and the next blocks of it are on their way while these are multiplied. tile.cl says which position a slot holds.

#if TILE_SLOTS == 64 && MIN_PER_HALF
#define STAGED_BLOCKS 2  // more would not fit 48 KiB of local memory
#else
#define STAGED_BLOCKS 4
#endif
#define UNROLLED_BLOCKS (64 / TILE_SLOTS)  // more would take too many registers

typedef struct {
    WBlock w[STAGED_BLOCKS];
    XBlock x[2][STAGED_BLOCKS];  // one is filled while the other is multiplied
} Staged;

// Item `me` stages STAGED_BLOCKS blocks of its warp's rows. Neighbouring items read neighbouring bytes.
#ifdef BLOCKS_LIE_IN_ROWS
#define STAGED_ROW(i) (me - me % WARP + (i) * (WARP / STAGED_BLOCKS) + me % WARP / STAGED_BLOCKS)
#define STAGED_BLOCK(i) (me % STAGED_BLOCKS)
#else
#define STAGED_ROW(i) me
#define STAGED_BLOCK(i) (i)
#endif

#if QUANTISES_X
#define X_TYPE float16
#define X_ROUNDS (TILE_SLOTS * STAGED_BLOCKS * 4 / ITEMS)  // four items quantise a block
#define X_SLOT(round) (((round) * ITEMS + me) / 4 / STAGED_BLOCKS)
#else
#define X_TYPE XBlock

void copy_x_later(local XBlock *to, global const XBlock *from) {
    const uint me = get_local_id(0), pieces = STAGED_BLOCKS * sizeof(XBlock) / sizeof(uint4);
    UNROLL for (uint i = 0; i < pieces; i += ITEMS)
        if (i + ITEMS <= pieces || i + me < pieces)
            copy_later((local uint4 *)to + i + me, (global const uint4 *)from + i + me);
}
#endif

kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1)))
void matmul_tiles(PLANE_PARAMS, global const X_TYPE *restrict x, global const uint *restrict slots,
                  global const ushort *restrict experts, global const int *restrict count,
                  global Sums *partial_sums, global uint *arrivals, global float *restrict y, uint M, uint K,
                  uint y_stride, uint y_first, uint N, uint picks, uint routed, uint tiles, uint split_runs) {
    local Staged staged;
    local uint arrived;
    const uint me = get_local_id(0), B = K / 32, runs = ceil_div(B, RUN_BLOCKS);
    const uint split = (uint)get_group_id(0) / tiles, tile = (uint)get_group_id(0) - split * tiles;
    const uint first_slot = tile * TILE_SLOTS, first_row = get_group_id(1) * ITEMS;
    if (routed && tile >= *count) return;
    const uint e = routed ? experts[tile] : 0;
    uint first_run = split * split_runs, end_run = min(runs, first_run + split_runs);  // @runs

#if QUANTISES_X
    // An empty slot takes the first row of x, and its results are dropped.
    global const float16 *rows_of_x[X_ROUNDS];
    UNROLL for (uint i = 0; i < X_ROUNDS; i++) {
        const uint position = POSITION(first_slot + X_SLOT(i));
        rows_of_x[i] = x + (Index)(position == EMPTY_SLOT ? 0 : position / picks) * 2 * B;
    }
#else
    x += ((Index)tile * runs + first_run) * RUN_BLOCKS;
    copy_x_later(staged.x[0], x);
#endif

    Sums sums = {0};
    for (uint run = first_run; run < end_run; run++) {
        const uint left = blocks_in_run(B - RUN_BLOCKS * run);
        UNROLL for (uint first = 0; first < RUN_BLOCKS; first += STAGED_BLOCKS) {
            const uint turn = first / STAGED_BLOCKS % 2;
            // Past the end of the row the run's first block stands in, with activations of zero.
            Block w[STAGED_BLOCKS];
            UNROLL for (uint i = 0; i < STAGED_BLOCKS; i++) {
                const uint m = min(first_row + STAGED_ROW(i), M - 1), j = first + STAGED_BLOCK(i);
                w[i] = read_block(PLANES, M, K, e, m, run, j < left ? j : 0);
            }
#if QUANTISES_X
            const uint my_block = me / 4 % STAGED_BLOCKS, j = first + my_block;
            float8 values[X_ROUNDS];
            UNROLL for (uint i = 0; i < X_ROUNDS; i++)
                values[i] = j < left ? read_quarter(rows_of_x[i] + 2 * (RUN_BLOCKS * run + j)) : 0.0f;
            UNROLL for (uint i = 0; i < X_ROUNDS; i++)
                stage_quarter(&staged.x[turn][my_block], X_SLOT(i), quantize_quarter(values[i]));
#endif
            wait_for_warp();
            UNROLL for (uint i = 0; i < STAGED_BLOCKS; i++)
                stage_weights(&staged.w[STAGED_BLOCK(i)], STAGED_ROW(i), w[i]);
#if QUANTISES_X
            barrier(CLK_LOCAL_MEM_FENCE);
#else
            wait_for_copies();
            barrier(CLK_LOCAL_MEM_FENCE);
            x += STAGED_BLOCKS;
            if (first + STAGED_BLOCKS < RUN_BLOCKS || run + 1 < end_run) copy_x_later(staged.x[1 - turn], x);
#endif
#pragma unroll UNROLLED_BLOCKS
            for (uint i = 0; i < STAGED_BLOCKS; i++) multiply_block(&sums, &staged.w[i], &staged.x[turn][i]);
        }
    }

    const uint splits = (uint)get_num_groups(0) / tiles, place = get_group_id(1) * tiles + tile;
    partial_sums += (Index)place * splits * ITEMS;
    if (splits > 1 && !add_splits(&sums, partial_sums, arrivals + place, &arrived, split, splits)) return;

    const uint lane_row = first_row + me / WARP * WARP + me % WARP / 4;
    UNROLL for (uint s = 0; s < SLOT_FRAGMENTS; s++) {
        UNROLL for (uint odd = 0; odd < 2; odd++) {
            uint position = POSITION(first_slot + FRAGMENT_SLOTS * s + me % 4 * 2 + odd);  // @result
            if (position == EMPTY_SLOT) continue;
            global float *results = y + (Index)position * y_stride + y_first;
            UNROLL for (uint r = 0; r < ROW_FRAGMENTS; r++) {
                const Fragment fragment = sums.fragments[s][r];
                store_pair(results, M, lane_row + FRAGMENT_ROWS * r, odd ? fragment.odd : fragment.even);
            }
        }
    }
}
