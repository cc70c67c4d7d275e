// Rounds f32 activations to bf16 for x_copied.cl: [tile][step][eight][slot][block], with zeros up to a whole run.
// tile.cl says which position a slot holds.
// Groups: (tiles * tile_slots / 8, runs). A warp takes the same eight of a step's four blocks, in eight slots.
kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1)))
void tile_x(global const float8 *restrict x, global const uint *restrict slots, global const int *restrict count,
            global Eight *restrict x_tiles, uint K, uint N, uint picks, uint routed, uint tile_slots) {
    const uint me = get_local_id(0), t = me % 4, eight = me / WARP % 4, step = 2 * get_group_id(1) + me / WARP / 4;
    const uint slot = get_group_id(0) * 8 + me % WARP / 4, tile = slot / tile_slots;
    if (routed && tile >= *count) return;
    const uint position = POSITION(slot), b = 4 * step + t;
    Index row = position / picks;  // @row
    const float8 values = position != EMPTY_SLOT && b < K / 32 ? x[row * (K / 8) + 4 * b + eight] : 0.0f;
    const Index among_steps = (Index)tile * 2 * get_num_groups(1) + step;
    x_tiles[((among_steps * 4 + eight) * tile_slots + slot - tile * tile_slots) * 4 + t] = eight_in_bf16(values);
}
