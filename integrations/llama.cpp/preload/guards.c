#include "guards.h"

#include <stdlib.h>

#include "messages.h"

void refuse_unknown_loader(const Load *load, const GgmlTensor *tensor) {
    stop("%s cannot be run: this llama.cpp loads tensor '%s' in a way that repack does not know. Upgrade repack, or run "
         "the GGUF: repack restore %s",
         load->container.name, tensor->name, load->container.quoted_name);
}

/* ---- Weights that nothing accounts for ---- */

static bool lacks_some_blocks(const rpk_container *contents) {
    for (size_t i = 0; i < rpk_tensor_count(contents); i++) {
        if (!rpk_tensor_at(contents, i)->keeps_raw) return true;
    }
    return false;
}

static bool holds_weights_of_the_file(const Load *load, const GgmlContext *context) {
    for (size_t i = 0; i < load->weight_count; i++) {
        const Weight *weight = &load->weights[i];
        if (weight->tensor && weight->context == context && weight->stored) return true;
    }
    return false;
}

static bool is_unaccounted(const Load *load, const Weight *weight) {
    const GgmlTensor *tensor = weight->tensor;
    /* One without data could still be read from the file later. */
    if (weight->stored) return !weight->stored->keeps_raw && !weight->is_placed;
    /* One that the file does not list could have been made of others. llama.cpp's own constants are floats, and have
     * contexts of their own. */
    return !tensor->view_src &&
           (load->ggml->ggml_is_quantized(tensor->type) || holds_weights_of_the_file(load, weight->context));
}

void mark_unaccounted_weights(Load *load) {
    if (!lacks_some_blocks(load->container.contents)) return;
    for (size_t i = 0; i < load->weight_count; i++) {
        Weight *weight = &load->weights[i];
        if (weight->tensor && is_unaccounted(load, weight)) load_set_awaiting(weight, true);
    }
}

/* ---- Their use ---- */

static bool is_or_views(const GgmlTensor *tensor, const GgmlTensor *weight) {
    return tensor && (tensor == weight || tensor->view_src == weight);
}

static bool refuse_if_awaiting(const Load *load, void *tensor) {
    for (size_t i = 0; i < load->weight_count; i++) {
        const Weight *weight = &load->weights[i];
        if (weight->awaits_bytes && weight->tensor && is_or_views(tensor, weight->tensor))
            refuse_unknown_loader(load, weight->tensor);
    }
    return false;
}

void guard_tensor(const GgmlTensor *tensor) { loads_visit(refuse_if_awaiting, (void *)tensor); }

static bool has_awaiting_weights(const Load *load, void *unused) {
    (void)unused;
    for (size_t i = 0; i < load->weight_count; i++) {
        if (load->weights[i].awaits_bytes && load->weights[i].tensor) return true;
    }
    return false;
}

void guard_graph(const Ggml *ggml, GgmlGraph *graph) {
    if (!loads_visit(has_awaiting_weights, NULL)) return;
    for (int index = 0; index < ggml->ggml_graph_n_nodes(graph); index++) {
        const GgmlTensor *node = ggml->ggml_graph_node(graph, index);
        for (int i = 0; i < GGML_SOURCES; i++) {
            const GgmlTensor *input = node->src[i];
            if (input && !input->src[0]) guard_tensor(input); /* a view of a weight is a node, whose input that is */
        }
    }
}

/* ---- --check-tensors ---- */

typedef struct {
    int type;
    const void *data;
    size_t size;
    bool is_valid;
} Validation;

/* llama.cpp validates on threads of its own, and names no tensor. So planes are known by their bytes. */
static bool validate_if_planes(const Load *load, void *argument) {
    Validation *validation = argument;
    const Container *container = &load->container;
    for (size_t i = 0; load->header && i < rpk_tensor_count(container->contents); i++) {
        const rpk_tensor *stored = rpk_tensor_at(container->contents, i);
        if (stored->keeps_raw || stored->type != (uint32_t)validation->type || stored->size != validation->size ||
            !container_shows(container, stored, 0, validation->data, validation->size))
            continue;
        void *blocks = allocate(validation->size, 1);
        container_rebuild(container, stored, blocks);
        validation->is_valid = load->ggml->ggml_validate_row_data(validation->type, blocks, validation->size);
        free(blocks);
        return true;
    }
    return false;
}

bool validate_blocks(const Ggml *ggml, int type, const void *data, size_t size) {
    Validation validation = {.type = type, .data = data, .size = size};
    if (loads_visit(validate_if_planes, &validation)) return validation.is_valid;
    return ggml->ggml_validate_row_data(type, data, size);
}
