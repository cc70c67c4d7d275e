// The batched integer product on NVIDIA's tensor cores.
// A work-group computes ITEMS rows by one tile of slots, and each warp takes 32 of the rows.
// Groups: (tiles, ceil(M / ITEMS)), with no global offset: these GPUs need no short launches, and it costs registers.
//
// STAGED_BLOCKS at a time, each item decodes one row into local memory. One mma then multiplies a block of 16 rows by
// 8 slots, and each lane applies the scales to its share of that fragment.
#define HALF_TILE 16  // slots; a tile's second half is skipped when it is empty

#if TILE_SLOTS != 2 * HALF_TILE || ITEMS != TILE_SLOTS * STAGED_BLOCKS
#error "a tile has two halves, and each item stages one block of one slot"
#endif

// A warp's sums for half a tile: [fragment of slots][fragment of rows].
typedef struct {
    Fragment fragments[HALF_TILE / FRAGMENT_SLOTS][WARP / FRAGMENT_ROWS];
} HalfTileSums;

// The spare entries after a tile's slots spread the stores over the banks.
typedef struct {
    uint4 w_codes[STAGED_BLOCKS][2][ITEMS];           // [block][half of it][row]
    uint4 x_codes[STAGED_BLOCKS][2][TILE_SLOTS + 1];  // [block][half of it][slot]
    float2 w_scales[STAGED_BLOCKS][ITEMS];            // (scale, min), or both halves' scales; row g lies beside g + 8
    float2 x_scales[STAGED_BLOCKS][TILE_SLOTS + 2];   // (scale, sum)
#if MIN_PER_HALF
    float2 w_mins[STAGED_BLOCKS][ITEMS];                // of both halves, placed as w_scales
    float2 x_half_sums[STAGED_BLOCKS][TILE_SLOTS + 2];  // placed as x_scales
#endif
} Staged;

// Adds the staged blocks to the sums of the half tile that starts at `first_slot`.
void add_staged(HalfTileSums *sums, local const Staged *staged, uint first_slot) {
    const uint lane = get_local_id(0) % WARP, warp_row = get_local_id(0) - lane;
    const uint g = lane / 4, t = lane % 4;
#pragma unroll 1  // unrolled, it takes twice the registers
    for (uint j = 0; j < STAGED_BLOCKS; j++) {
        // Both halves of the block for the first fragment of slots, then for the second.
        const uint4 x = load_matrices(&staged->x_codes[j][lane / 8 % 2][first_slot + lane / 16 * 8 + lane % 8]);
        local const float4 *w_scale_pairs = (local const float4 *)staged->w_scales[j];
        local const float4 *x_scale_pairs = (local const float4 *)staged->x_scales[j];
        UNROLL for (uint r = 0; r < WARP / FRAGMENT_ROWS; r++) {
            const uint first_row = warp_row + FRAGMENT_ROWS * r;
            const uint4 w = load_matrices(&staged->w_codes[j][lane / 16][first_row + lane % 16]);
            const uint row_pair = first_row / 2 + g;
            const float4 w_scales = w_scale_pairs[row_pair];
            UNROLL for (uint s = 0; s < HALF_TILE / FRAGMENT_SLOTS; s++) {
                const uint slot_pair = (first_slot + FRAGMENT_SLOTS * s) / 2 + t;
                const float4 x_scales = x_scale_pairs[slot_pair];
                const uint2 x_codes = s == 0 ? x.lo : x.hi;
                sums->fragments[s][r] = add_dots(sums->fragments[s][r], w, x_codes, w_scales, x_scales.xzxz);
#if MIN_PER_HALF
                const float4 mins = ((local const float4 *)staged->w_mins[j])[row_pair];
                const float4 half_sums = ((local const float4 *)staged->x_half_sums[j])[slot_pair];
                sums->fragments[s][r] -= mins.xxzz * half_sums.xzxz + mins.yyww * half_sums.ywyw;
#elif HAS_MIN
                sums->fragments[s][r] -= x_scales.ywyw * w_scales.yyww;
#endif
            }
        }
    }
}

void stage_weights(local Staged *staged, uint j, Block block) {
    const uint row = get_local_id(0);
    const uint paired_row = row / FRAGMENT_ROWS * FRAGMENT_ROWS + row % 8 * 2 + row / 8 % 2;
    staged->w_codes[j][0][row] = block.codes.lo;
    staged->w_codes[j][1][row] = block.codes.hi;
    const float2 scales = block.scale * SCALE_UNIT;
    staged->w_scales[j][paired_row] = SCALE_PER_HALF ? scales : (float2)(scales.x, block.min.x);
#if MIN_PER_HALF
    staged->w_mins[j][paired_row] = block.min;
#endif
}

kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1)))
void matmul_mma(PLANE_PARAMS, TILE_PARAMS) {
    local Staged staged;
    const uint me = get_local_id(0), tile = get_group_id(0), first_slot = tile * TILE_SLOTS;
    const uint first_row = get_group_id(1) * ITEMS, B = K / 32;
    if (routed && tile >= *count) return;
    const uint e = routed ? experts[tile] : 0;
    const uint m = min(first_row + me, M - 1);
    const bool has_second_half = POSITION(first_slot + HALF_TILE) != EMPTY_SLOT;
    // The slot, and the one among the staged blocks, whose activations this item stages.
    const uint my_slot = me / STAGED_BLOCKS, my_block = me % STAGED_BLOCKS;
    const uint x_row = routed ? first_slot + my_slot : min(first_slot + my_slot, N - 1);

    HalfTileSums sums[2] = {0};
    for (uint run = 0; run < ceil_div(B, RUN_BLOCKS); run++) {
        const uint left = blocks_in_run(B - RUN_BLOCKS * run);
        UNROLL for (uint first = 0; first < RUN_BLOCKS; first += STAGED_BLOCKS) {
            if (first >= left) break;
            // Past the end of the row the run's first block stands in, with activations of scale zero.
            Block blocks[STAGED_BLOCKS];
            UNROLL for (uint j = first; j < first + STAGED_BLOCKS; j++)
                blocks[j - first] = read_block(PLANES, M, K, e, m, run, j < left ? j : 0);
            const bool x_exists = first + my_block < left;
            const Index x_at = (Index)x_row * B + RUN_BLOCKS * run + (x_exists ? first + my_block : 0);
            const uint4 x_low = x_codes[2 * x_at], x_high = x_codes[2 * x_at + 1];
            const float2 x_pair = x_exists ? x_scales[x_at] : (float2)(0.0f);
#if MIN_PER_HALF
            const float2 half_sums = x_exists ? x_scales_of((uint8)(x_low, x_high), x_scales[x_at]).zw : (float2)(0.0f);
#endif

            barrier(CLK_LOCAL_MEM_FENCE);
            UNROLL for (uint j = 0; j < STAGED_BLOCKS; j++) stage_weights(&staged, j, blocks[j]);
            staged.x_codes[my_block][0][my_slot] = x_low;
            staged.x_codes[my_block][1][my_slot] = x_high;
            staged.x_scales[my_block][my_slot] = x_pair;
#if MIN_PER_HALF
            staged.x_half_sums[my_block][my_slot] = half_sums;
#endif
            barrier(CLK_LOCAL_MEM_FENCE);

            add_staged(&sums[0], &staged, 0);
            if (has_second_half) add_staged(&sums[1], &staged, HALF_TILE);
        }
    }

    const uint g = me % WARP / 4, t = me % 4;
    const uint lane_row = first_row + me / WARP * WARP + g;
    UNROLL for (uint half_tile = 0; half_tile < 2; half_tile++) {
        UNROLL for (uint s = 0; s < HALF_TILE / FRAGMENT_SLOTS; s++) {
            const uint even_slot = first_slot + HALF_TILE * half_tile + FRAGMENT_SLOTS * s + 2 * t;
            UNROLL for (uint odd = 0; odd < 2; odd++) {
                const uint position = POSITION(even_slot + odd);
                if (position == EMPTY_SLOT) continue;
                global float *results = y + (Index)position * y_stride + y_first;
                UNROLL for (uint r = 0; r < WARP / FRAGMENT_ROWS; r++) {
                    const Fragment fragment = sums[half_tile].fragments[s][r];
                    store_pair(results, M, lane_row + FRAGMENT_ROWS * r, odd ? fragment.odd : fragment.even);
                }
            }
        }
    }
}
