/* Learns what a buffer type will do with a weight. */
#ifndef PRELOAD_PLACEMENT_H
#define PRELOAD_PLACEMENT_H

#include "library.h"
#include "rpk_routes.h"

/* Sets `place`, `layout` and `converter`. The rest of `placement` must describe the tensor as the file has it. */
void find_placement(const Ggml *ggml, GgmlBufferType *type, const GgmlTensor *tensor, rpk_placement *placement);

#endif
