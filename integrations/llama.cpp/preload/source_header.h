/* Shows a program the header of a container's source in place of the container's own. */
#ifndef PRELOAD_SOURCE_HEADER_H
#define PRELOAD_SOURCE_HEADER_H

#include "container.h"
#include "library.h"

/* Has ggml read a header with the source's keys and tensors. Its offsets mean nothing. NULL, with a message, if this
 * ggml cannot have such a model. */
GgufContext *read_source_header(const Ggml *ggml, const Container *container, GgufOptions options);

/* Whether read_source_header made this one. */
bool is_source_header(const Ggml *ggml, const GgufContext *header);

#endif
