/* Checks that the scheduler's copies from one backend to another arrive as they were. */
#ifndef CHECK_COPIES_H
#define CHECK_COPIES_H

#include "values.h"

/* One that is all zero is ready for `copies_begin`. */
typedef struct {
    TensorMap digests; /* of the originals, whose memory may be used again as soon as they are copied */
    TensorMap is_copied;
    TensorMap is_checked;
} Copies;

/* Call it before the graph runs. */
void copies_begin(Copies *copies, const CheckedGraph *graph);

/* Call it once the tensor has its values. */
void copies_note_original(Copies *copies, const CheckedGraph *graph, const GgmlTensor *tensor);

/* Checks the copies that the node is the first to read. */
void copies_check_inputs(Copies *copies, const CheckedGraph *graph, GgmlBackend *backend, const GgmlTensor *node);
void copies_free(Copies *copies);

#endif
