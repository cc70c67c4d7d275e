/* A stock ggml does not say which layout it makes. So it is given a few random rows to convert, and the layout is the
 * one whose rebuilding gives those rows back. */
#include "placement.h"

#include <stdlib.h>

#include "messages.h"
#include "rpk_layout.h"

enum { SAMPLE_ROWS = 32, SAMPLE_EXPERTS = 2 };

/* Their tensors lie in the host's memory, and `extra` is all else that their kernels need. */
static bool interleaves(const char *buffer_type) {
    return strcmp(buffer_type, "CPU_REPACK") == 0 || strcmp(buffer_type, "CPU_AARCH64") == 0;
}

static void fill_with_noise(uint8_t *bytes, size_t size) {
    uint64_t state = 1;
    for (size_t i = 0; i < size; i++) {
        state = state * 6364136223846793005U + 1442695040888963407U; /* Knuth's generator */
        bytes[i] = (uint8_t)(state >> 56);
    }
}

static void cut_to_sample(GgmlTensor *tensor) {
    if (tensor->ne[ROWS] > SAMPLE_ROWS) tensor->ne[ROWS] = SAMPLE_ROWS;
    if (tensor->ne[EXPERTS] > SAMPLE_EXPERTS) tensor->ne[EXPERTS] = SAMPLE_EXPERTS;
    tensor->nb[2] = tensor->nb[1] * (size_t)tensor->ne[ROWS];
    tensor->nb[3] = tensor->nb[2] * (size_t)tensor->ne[EXPERTS];
    snprintf(tensor->name, sizeof tensor->name, "(a sample)"); /* for ggml's log */
}

static bool can_have(const GgmlTensor *tensor, const DeclaredLayout *layout) {
    return layout->type == (uint32_t)tensor->type && layout->plane_count == 1 && layout->pads_rows_to == 1 &&
           !layout->planes[0].column_unit && tensor->ne[ROWS] % layout->row_multiple == 0;
}

/* The layout in which the `size` bytes of the sample's data are those `blocks`, or NULL. */
static const DeclaredLayout *layout_of(const GgmlTensor *sample, const uint8_t *blocks, size_t size) {
    rpk_tensor described = {.size = size, .plane_count = 1, .planes = {{.size = size}}};
    for (int axis = 0; axis < GGML_AXES; axis++) described.shape[axis] = (uint64_t)sample->ne[axis];
    const void *plane = sample->data;

    uint8_t *rebuilt = allocate(size, 1);
    const DeclaredLayout *layout = rpk_layouts;
    for (; layout->id; layout++) {
        described.layout = layout->id;
        if (can_have(sample, layout) && rpk_rebuild(&described, &plane, rebuilt) && memcmp(rebuilt, blocks, size) == 0)
            break;
    }
    free(rebuilt);
    return layout->id ? layout : NULL;
}

static const char *layout_by_example(const Ggml *ggml, GgmlBufferType *type, const GgmlTensor *tensor) {
    if (ggml->ggml_backend_buft_get_alloc_size(type, tensor) != ggml->ggml_nbytes(tensor)) return NULL;
    GgmlTensor sample = *tensor;
    cut_to_sample(&sample);
    const size_t size = ggml->ggml_nbytes(&sample);
    GgmlBuffer *buffer = size ? ggml->ggml_backend_buft_alloc_buffer(type, size) : NULL;
    if (!buffer) return NULL;

    /* The backend chooses by the whole tensor, and keeps its choice in `extra`. */
    sample = *tensor;
    sample.buffer = buffer;
    sample.data = ggml->ggml_backend_buffer_get_base(buffer);
    ggml->ggml_backend_buffer_init_tensor(buffer, &sample);
    cut_to_sample(&sample);

    const DeclaredLayout *layout = NULL;
    if (sample.extra) {
        uint8_t *blocks = allocate(size, 1);
        fill_with_noise(blocks, size);
        ggml->ggml_backend_tensor_set(&sample, blocks, 0, size);
        layout = layout_of(&sample, blocks, size);
        free(blocks);
    }
    ggml->ggml_backend_buffer_free(buffer);
    return layout && can_have(tensor, layout) ? layout->id : NULL;
}

void find_placement(const Ggml *ggml, GgmlBufferType *type, const GgmlTensor *tensor, rpk_placement *placement) {
    placement->place = RPK_ON_HOST;
    if (ggml->ggml_backend_buft_is_host(type)) return;
    GgmlDevice *device = ggml->ggml_backend_buft_get_device(type);
    if (!device || ggml->ggml_backend_dev_type(device) != GGML_CPU_DEVICE) {
        placement->place = RPK_ON_DEVICE;
        return;
    }
    placement->converter = ggml->ggml_backend_buft_name(type);
    /* Some architectures reshape a tensor as they load it, and planes cannot follow that. */
    const bool is_as_stored = memcmp(tensor->ne, placement->shape, sizeof tensor->ne) == 0 && tensor->ne[3] == 1;
    if (interleaves(placement->converter) && is_as_stored && !tensor->view_src)
        placement->layout = layout_by_example(ggml, type, tensor);
}
