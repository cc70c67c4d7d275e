/* Keeps a llama.cpp that loads in a way which this library does not know from using what it has loaded. */
#ifndef PRELOAD_GUARDS_H
#define PRELOAD_GUARDS_H

#include "load.h"

_Noreturn void refuse_unknown_loader(const Load *load, const GgmlTensor *tensor);

/* At the end of a load, marks as awaiting their bytes the tensors that may have got planes unseen, or will get them.
 * They are not refused at once, since a load that has failed or was cancelled leaves such tensors too. */
void mark_unaccounted_weights(Load *load);

/* These two stop the program if it is about to use a weight that awaits its bytes. */
void guard_tensor(const GgmlTensor *tensor);
void guard_graph(const Ggml *ggml, GgmlGraph *graph);

/* Takes the place of ggml_validate_row_data. Given a tensor's planes, it validates the tensor's blocks. */
bool validate_blocks(const Ggml *ggml, int type, const void *data, size_t size);

#endif
