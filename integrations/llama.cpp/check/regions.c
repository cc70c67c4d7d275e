#include "regions.h"

#include <stdlib.h>

#include "messages.h"

enum { LEAST_PAGE_BYTES = 4096 };

Region region_of(const GgmlTensor *tensor) {
    Region region = {.tensor = (GgmlTensor *)tensor};
    memcpy(region.ne, tensor->ne, sizeof region.ne);
    return region;
}

static int64_t index_at(const GgmlTensor *indices, const uint8_t *bytes, int64_t i0, int64_t i1, int64_t i2) {
    const uint8_t *at = bytes + (size_t)i0 * indices->nb[0] + (size_t)(i1 % indices->ne[1]) * indices->nb[1] +
                        (size_t)(i2 % indices->ne[2]) * indices->nb[2];
    return indices->type == GGML_I64 ? *(const int64_t *)at : *(const int32_t *)at;
}

Region region_written_by(const Ggml *ggml, const GgmlTensor *node) {
    Region region = region_of(node);
    if (operation_of(ggml, node) != OP_SET_ROWS) return region;

    const GgmlTensor *indices = node->src[1];
    uint8_t *bytes = allocate(ggml->ggml_nbytes(indices), 1);
    ggml->ggml_backend_tensor_get(indices, bytes, 0, ggml->ggml_nbytes(indices));
    memcpy(region.ne, node->src[0]->ne, sizeof region.ne);
    region.row_offsets = allocate((size_t)row_count(region.ne), sizeof *region.row_offsets);
    size_t *next = region.row_offsets;
    for (int64_t i3 = 0; i3 < region.ne[3]; i3++) {
        for (int64_t i2 = 0; i2 < region.ne[2]; i2++) {
            const size_t matrix = (size_t)i2 * node->nb[2] + (size_t)i3 * node->nb[3];
            for (int64_t i1 = 0; i1 < region.ne[1]; i1++) {
                const int64_t row = index_at(indices, bytes, i1, i2, i3);
                *next++ = row >= 0 && row < node->ne[1] ? matrix + (size_t)row * node->nb[1] : NO_ROW;
            }
        }
    }
    free(bytes);
    return region;
}

void region_free(Region *region) { free(region->row_offsets); }

int64_t row_count(const int64_t ne[GGML_AXES]) { return ne[1] * ne[2] * ne[3]; }

size_t row_offset(const Region *region, int64_t row) {
    if (region->row_offsets) return region->row_offsets[row];
    const size_t *nb = region->tensor->nb;
    const int64_t matrix = row / region->ne[1];
    return (size_t)(row % region->ne[1]) * nb[1] + (size_t)(matrix % region->ne[2]) * nb[2] +
           (size_t)(matrix / region->ne[2]) * nb[3];
}

bool is_on_host(const Ggml *ggml, const GgmlTensor *tensor) {
    GgmlBuffer *buffer = root_of(tensor)->buffer;
    return buffer && ggml->ggml_backend_buft_is_host(ggml->ggml_backend_buffer_get_type(buffer));
}

bool is_readable(const Ggml *ggml, const GgmlTensor *tensor) {
    GgmlBuffer *buffer = root_of(tensor)->buffer;
    if (!buffer || !tensor->data) return false;
    GgmlDevice *device = ggml->ggml_backend_buft_get_device(ggml->ggml_backend_buffer_get_type(buffer));
    return is_on_host(ggml, tensor) || !device || ggml->ggml_backend_dev_type(device) != GGML_CPU_DEVICE;
}

/* ---- Excerpts ---- */

static void mark_pages(const Ggml *ggml, const Region *region, Excerpt *excerpt) {
    const GgmlTensor *tensor = region->tensor;
    const bool is_whole = !region->row_offsets && ggml->ggml_is_contiguous(tensor);
    for (size_t page = 0; page < excerpt->page_count; page++) excerpt->places[page] = is_whole ? 0 : NO_ROW;
    if (is_whole || !excerpt->page_count) return;

    const int64_t blocks = region->ne[0] / ggml->ggml_get_type_traits(tensor->type)->block_values;
    const size_t to_last_block = (size_t)(blocks - 1) * tensor->nb[0];
    for (int64_t row = 0; row < row_count(region->ne); row++) {
        const size_t start = row_offset(region, row);
        if (start == NO_ROW) continue;
        const size_t last = (start + to_last_block) / excerpt->page_bytes;
        for (size_t page = start / excerpt->page_bytes; page <= last; page++) excerpt->places[page] = 0;
    }
}

/* Reads each run of pages into `into`, or else writes it from `from`. */
static void transfer(const Ggml *ggml, const Excerpt *excerpt, uint8_t *into, const uint8_t *from) {
    const size_t tensor_bytes = ggml->ggml_nbytes(excerpt->tensor);
    for (size_t first = 0, end = 0; first < excerpt->page_count; first = end + 1) {
        for (end = first; end < excerpt->page_count && excerpt->places[end] != NO_ROW;) end++;
        if (end == first) continue;
        const size_t offset = first * excerpt->page_bytes;
        const size_t size = (end == excerpt->page_count ? tensor_bytes : end * excerpt->page_bytes) - offset;
        if (into)
            ggml->ggml_backend_tensor_get(excerpt->tensor, into + excerpt->places[first], offset, size);
        else
            ggml->ggml_backend_tensor_set(excerpt->tensor, from + excerpt->places[first], offset, size);
    }
}

Excerpt excerpt_take(const Ggml *ggml, const Region *region) {
    const size_t block_bytes = ggml->ggml_get_type_traits(region->tensor->type)->block_bytes;
    const size_t tensor_bytes = ggml->ggml_nbytes(region->tensor);
    Excerpt excerpt = {.tensor = region->tensor};
    excerpt.page_bytes = (LEAST_PAGE_BYTES + block_bytes - 1) / block_bytes * block_bytes;
    excerpt.page_count = (tensor_bytes + excerpt.page_bytes - 1) / excerpt.page_bytes;
    excerpt.places = allocate(excerpt.page_count, sizeof *excerpt.places);
    mark_pages(ggml, region, &excerpt);
    for (size_t page = 0; page < excerpt.page_count; page++) {
        if (excerpt.places[page] == NO_ROW) continue;
        excerpt.places[page] = excerpt.size;
        excerpt.size += page + 1 < excerpt.page_count ? excerpt.page_bytes : tensor_bytes - page * excerpt.page_bytes;
    }
    excerpt.bytes = allocate_unset(excerpt.size);
    transfer(ggml, &excerpt, excerpt.bytes, NULL);
    return excerpt;
}

void excerpt_write(const Ggml *ggml, const Excerpt *excerpt, const uint8_t *bytes) {
    transfer(ggml, excerpt, NULL, bytes);
}

const uint8_t *excerpt_at(const Excerpt *excerpt, size_t offset) {
    return excerpt->bytes + excerpt->places[offset / excerpt->page_bytes] + offset % excerpt->page_bytes;
}

void excerpt_free(Excerpt *excerpt) {
    free(excerpt->places);
    free(excerpt->bytes);
    *excerpt = (Excerpt){0};
}

/* ---- Journals ---- */

void journal_add(Journal *journal, Excerpt excerpt) {
    journal->entries = with_room(journal->entries, journal->count, sizeof excerpt);
    journal->entries[journal->count++] = excerpt;
}

void journal_undo(const Ggml *ggml, const Journal *journal) {
    for (size_t i = journal->count; i > 0; i--)
        excerpt_write(ggml, &journal->entries[i - 1], journal->entries[i - 1].bytes);
}

void journal_free(Journal *journal) {
    for (size_t i = 0; i < journal->count; i++) excerpt_free(&journal->entries[i]);
    free(journal->entries);
    *journal = (Journal){0};
}
