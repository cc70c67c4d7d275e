/* A hash table from tensors to pointers. One that is all zero is empty. */
#ifndef CHECK_TENSOR_MAP_H
#define CHECK_TENSOR_MAP_H

#include "library.h"

typedef struct {
    const GgmlTensor *key;
    void *value;
} TensorMapSlot;

typedef struct {
    TensorMapSlot *slots;
    size_t capacity;
    size_t count;
} TensorMap;

/* NULL if the tensor has no value. */
void *map_get(const TensorMap *map, const GgmlTensor *key);
void map_set(TensorMap *map, const GgmlTensor *key, void *value);
void map_clear(TensorMap *map);

#endif
