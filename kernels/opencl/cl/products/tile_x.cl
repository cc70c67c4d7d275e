// Quantises f32 activations into the XBlocks of staging.cl, [tiles, K / 32], with zeros up to a whole run.
// `half_sums` says which sums the weights need. tile.cl says which position a slot holds; an empty one takes row 0.
// Groups: (tiles * tile_slots / QUADS, runs). Each quad takes a slot, and each warp its share of the run.
#define RUN_BLOCKS 8
#define WARP_BLOCKS (RUN_BLOCKS / (ITEMS / WARP))
#define SLOT_WORDS 11  // in an XBlock: eight of codes, a scale and two sums

kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1)))
void tile_x(global const float16 *restrict x, global const uint *restrict slots, global const int *restrict count,
            global float *restrict x_tiles, uint K, uint N, uint picks, uint routed, uint tile_slots, uint half_sums) {
    const uint me = get_local_id(0), t = me % 4, B = K / 32;
    const uint first_slot = get_group_id(0) * QUADS, tile = first_slot / tile_slots;
    if (routed && tile >= *count) return;
    const uint slot = first_slot + me % WARP / 4, in_tile = slot - tile * tile_slots, position = POSITION(slot);
    Index row = position == EMPTY_SLOT ? 0 : position / picks;  // @row
    const uint first = get_group_id(1) * RUN_BLOCKS + me / WARP * WARP_BLOCKS;

    float8 values[WARP_BLOCKS];
    UNROLL for (uint j = 0; j < WARP_BLOCKS; j++)
        values[j] = first + j < B ? read_quarter(x + 2 * (row * B + first + j)) : 0.0f;
    UNROLL for (uint j = 0; j < WARP_BLOCKS; j++) {
        const Quarter quarter = quantize_quarter(values[j]);
        const Index b = (Index)tile * get_num_groups(1) * RUN_BLOCKS + first + j;
        global float *block = x_tiles + b * tile_slots * SLOT_WORDS;
        ((global uint2 *)block)[4 * in_tile + t] = quarter.codes;
        const float4 scales = quarter.scales;
        const float number = t == 0 ? scales.x * DOT_UNIT : t == 2 ? -scales.w : half_sums ? -scales.z : -scales.y;
        if (t < 3) block[(8 + t) * tile_slots + in_tile] = number;
    }
}
