#include "tensor_map.h"

#include <stdlib.h>

#include "messages.h"

enum { FIRST_CAPACITY = 61 };

static TensorMapSlot *slot_for(const TensorMap *map, const GgmlTensor *key) {
    size_t index = (uintptr_t)key / sizeof *key % map->capacity;
    while (map->slots[index].key && map->slots[index].key != key) index = (index + 1) % map->capacity;
    return &map->slots[index];
}

void *map_get(const TensorMap *map, const GgmlTensor *key) { return map->capacity ? slot_for(map, key)->value : NULL; }

static void grow(TensorMap *map) {
    TensorMap larger = {.capacity = map->capacity ? 4 * map->capacity + 1 : FIRST_CAPACITY, .count = map->count};
    larger.slots = allocate(larger.capacity, sizeof *larger.slots);
    for (size_t i = 0; i < map->capacity; i++) {
        if (map->slots[i].key) *slot_for(&larger, map->slots[i].key) = map->slots[i];
    }
    free(map->slots);
    *map = larger;
}

void map_set(TensorMap *map, const GgmlTensor *key, void *value) {
    if (2 * map->count >= map->capacity) grow(map);
    TensorMapSlot *slot = slot_for(map, key);
    map->count += !slot->key;
    *slot = (TensorMapSlot){key, value};
}

void map_clear(TensorMap *map) {
    free(map->slots);
    *map = (TensorMap){0};
}
