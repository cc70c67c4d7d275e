#include "file_weights.h"

#include <stdlib.h>

#include "messages.h"
#include "rpk_layout.h"

bool file_weight_find(const CheckedGraph *graph, const GgmlTensor *tensor, FileWeight *weight) {
    const GgmlTensor *original = original_of(graph, tensor);
    const GgmlTensor *root = root_of(original);
    *weight = (FileWeight){.name = root->name, .start = original->view_src ? original->view_offs : 0};
    if (!is_lasting(graph->ggml, root)) return false;
    if (graph->given_weights) {
        weight->file_name = "MODEL";
        weight->blocks = map_get(graph->given_weights, root);
        return weight->blocks != NULL;
    }

    Weight found;
    const Load *load = loads_find_weight(root, &found);
    if (!load || (!found.blocks && !found.stored)) return false;
    if (found.blocks) {
        weight->file_name = found.file->name;
        weight->gguf = found.file;
        weight->blocks = found.blocks;
        return true;
    }
    weight->file_name = load->container.quoted_name;
    weight->container = &load->container;
    weight->stored = found.stored;
    if (found.stored->keeps_raw) weight->blocks = load->container.bytes + found.stored->raw_offset;
    return root->type == (int)found.stored->type && graph->ggml->ggml_nbytes(root) == found.stored->size;
}

/* The rows that can be rebuilt by themselves: those that the CPU's layouts interleave, and otherwise an expert's. */
static uint64_t rows_of_a_part(const rpk_tensor *stored) {
    const DeclaredLayout *layout = rpk_layout_called((Text){stored->layout, strlen(stored->layout)});
    const bool is_in_groups = rpk_is_one_plane(stored) && layout->pads_rows_to == 1 && !layout->planes[0].column_unit;
    return is_in_groups ? layout->row_multiple : stored->shape[ROWS];
}

static void rebuild_part(FileWeight *weight, size_t index, size_t part_count) {
    rpk_tensor part = *weight->stored;
    part.shape[ROWS] = rows_of_a_part(weight->stored);
    part.shape[EXPERTS] = 1;
    part.size /= part_count;
    for (size_t i = 0; i < part.plane_count; i++) {
        part.planes[i].size /= part_count;
        part.planes[i].offset += index * part.planes[i].size;
    }
    if (!weight->part) weight->part = allocate_unset((size_t)part.size);
    container_rebuild(weight->container, &part, weight->part);
    weight->part_index = index;
}

void file_weight_read(FileWeight *weight, size_t offset, size_t size, void *into) {
    offset += weight->start;
    if (weight->blocks) {
        memcpy(into, weight->blocks + offset, size);
        return;
    }
    const rpk_tensor *stored = weight->stored;
    const size_t part_count = (size_t)(stored->shape[ROWS] / rows_of_a_part(stored) * stored->shape[EXPERTS]);
    const size_t part_bytes = (size_t)stored->size / part_count;
    for (size_t done = 0; done < size;) {
        const size_t index = (offset + done) / part_bytes;
        const size_t within = (offset + done) % part_bytes;
        const size_t length = size - done < part_bytes - within ? size - done : part_bytes - within;
        if (!weight->part || weight->part_index != index) rebuild_part(weight, index, part_count);
        memcpy((uint8_t *)into + done, weight->part + within, length);
        done += length;
    }
}

void file_weight_free(FileWeight *weight) {
    free(weight->part);
    weight->part = NULL;
}

bool differs_from_file(const Ggml *ggml, const GgmlTensor *tensor, FileWeight *weight, size_t offset, size_t size) {
    if (!is_readable(ggml, tensor)) return false;
    /* Some backends give a weight back only as a whole. */
    uint8_t *on_device = allocate_unset(ggml->ggml_nbytes(tensor));
    uint8_t *in_file = allocate_unset(size);
    ggml->ggml_backend_tensor_get(tensor, on_device, 0, ggml->ggml_nbytes(tensor));
    file_weight_read(weight, offset, size, in_file);
    const bool differs = memcmp(on_device + offset, in_file, size) != 0;
    free(on_device);
    free(in_file);
    return differs;
}
