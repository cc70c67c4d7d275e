/* Parts of a device's memory: which bytes a node reads or writes, copies of them, and putting those back. */
#ifndef CHECK_REGIONS_H
#define CHECK_REGIONS_H

#include "graph.h"

#define NO_ROW SIZE_MAX

/* Rows of a tensor: all of them, or those that SET_ROWS writes. */
typedef struct {
    GgmlTensor *tensor;
    int64_t ne[GGML_AXES];
    size_t *row_offsets; /* NULL if they follow from the strides; NO_ROW for an index that is out of range */
} Region;

Region region_of(const GgmlTensor *tensor);
Region region_written_by(const Ggml *ggml, const GgmlTensor *node);
void region_free(Region *region);

int64_t row_count(const int64_t ne[GGML_AXES]);
size_t row_offset(const Region *region, int64_t row);

/* False for weights that the CPU backend has converted. */
bool is_readable(const Ggml *ggml, const GgmlTensor *tensor);
bool is_on_host(const Ggml *ggml, const GgmlTensor *tensor);

/* A copy of the pages of a tensor that a region touches. A few rows of a cache may lie across gigabytes. */
typedef struct {
    GgmlTensor *tensor;
    size_t page_bytes;
    size_t page_count;
    size_t *places; /* of each page in `bytes`, or NO_ROW */
    uint8_t *bytes;
    size_t size;
} Excerpt;

Excerpt excerpt_take(const Ggml *ggml, const Region *region);

/* `bytes` has the place of the excerpt's own, and may be those. */
void excerpt_write(const Ggml *ggml, const Excerpt *excerpt, const uint8_t *bytes);
const uint8_t *excerpt_at(const Excerpt *excerpt, size_t offset);
void excerpt_free(Excerpt *excerpt);

/* What some memory held before it was written, in the order of the writes. One that is all zero is empty. */
typedef struct {
    Excerpt *entries;
    size_t count;
} Journal;

void journal_add(Journal *journal, Excerpt excerpt);

/* Undoes the writes. The entries stay. */
void journal_undo(const Ggml *ggml, const Journal *journal);
void journal_free(Journal *journal);

#endif
