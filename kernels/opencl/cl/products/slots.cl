// Which position each slot of a work-group's tile holds. If `routed`, then `slots` is `route`'s.
typedef struct {
    global const uint *slots;
    uint index, N, routed;
} Tile;

uint position_in(Tile tile, uint slot) {
    const uint among_all = tile.index * TILE_SLOTS + slot;
    const uint in_order = slot < TILE_SLOTS && among_all < tile.N ? among_all : EMPTY_SLOT;
    return tile.routed && slot < TILE_SLOTS ? tile.slots[among_all] : in_order;
}
