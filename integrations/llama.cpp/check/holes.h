/* Finds the zeros that an unfinished download leaves in a GGUF. It knows only the plainest cases; repack's own
 * storage/holes.py has the rest. */
#ifndef CHECK_HOLES_H
#define CHECK_HOLES_H

#include "file_weights.h"

/* Whether the file ends in zeros that cover these weights. A model may have a matrix of zeros, but not several there.
 */
bool lies_in_final_zeros(const FileWeight *weights);

/* Whether the matrix has a long run of zeros that starts or ends within a row. A model's own zeros are whole rows. */
bool has_a_hole(const Ggml *ggml, const GgmlTensor *matrix, const FileWeight *weights);

#endif
