#include "copies.h"

#include <math.h>

#include "findings.h"
#include "rpk_xxh3.h"

#define COPYING "copy between backends"

/* As a pointer that is not NULL, for a map. */
static void *digest_of(const Ggml *ggml, const GgmlTensor *tensor) {
    const Region region = region_of(tensor);
    Values values = values_borrow(ggml, &region);
    const Digest digest = rpk_digest_of(values.bytes, values_size(&values));
    values_free(&values);
    uintptr_t word = 0;
    memcpy(&word, &digest, sizeof word);
    return (void *)(word | 1); /* NOLINT(performance-no-int-to-ptr) */
}

void copies_begin(Copies *copies, const CheckedGraph *graph) {
    for (size_t i = 0; i < graph->originals->capacity; i++) {
        GgmlTensor *original = graph->originals->slots[i].value;
        /* Weights are held against the file, and a copy of a bank has only the experts that are used. */
        if (!original || is_lasting(graph->ggml, original) || !is_readable(graph->ggml, original)) continue;
        map_set(&copies->is_copied, original, original);
        if (operation_of(graph->ggml, root_of(original)) == OP_NOTHING) copies_note_original(copies, graph, original);
    }
}

void copies_note_original(Copies *copies, const CheckedGraph *graph, const GgmlTensor *tensor) {
    if (map_get(&copies->is_copied, tensor)) map_set(&copies->digests, tensor, digest_of(graph->ggml, tensor));
}

void copies_check_inputs(Copies *copies, const CheckedGraph *graph, GgmlBackend *backend, const GgmlTensor *node) {
    for (int i = 0; i < GGML_SOURCES; i++) {
        GgmlTensor *copy = node->src[i];
        const GgmlTensor *original = copy ? map_get(graph->originals, copy) : NULL;
        const void *digest = original ? map_get(&copies->digests, original) : NULL;
        if (!digest || map_get(&copies->is_checked, copy)) continue;
        map_set(&copies->is_checked, copy, copy);

        Judgement judgement = {.outcome = digest == digest_of(graph->ggml, copy) ? RIGHT : WRONG,
                               .cause = IN_OPERATION};
        count_node(graph->ggml, backend, COPYING, OP_NOTHING, &judgement);
        if (judgement.outcome == RIGHT) continue;
        judgement.error = NAN;
        append(judgement.detail, DETAIL_BYTES, "it has other bytes than '%s'", original->name);
        Fault fault = fault_at(graph, backend, copy, &judgement);
        snprintf(fault.operation, sizeof fault.operation, COPYING);
        add_fault(graph, &fault);
    }
}

void copies_free(Copies *copies) {
    map_clear(&copies->digests);
    map_clear(&copies->is_copied);
    map_clear(&copies->is_checked);
}
