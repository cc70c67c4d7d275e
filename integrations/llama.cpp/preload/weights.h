/* Gives each weight of a load its true bytes, wherever llama.cpp would give it a container's planes for blocks. */
#ifndef PRELOAD_WEIGHTS_H
#define PRELOAD_WEIGHTS_H

#include "load.h"

/* These three take the place of ggml's functions of like names. */
GgmlBuffer *weights_allocate(Load *load, GgmlContext *context, GgmlBufferType *type);
GgmlBuffer *weights_buffer_from_host(Load *load, GgmlDevice *device, void *first, size_t size, size_t largest);
int weights_point_at(Load *load, GgmlBuffer *buffer, GgmlTensor *tensor, void *address);

/* Returns false if the bytes are the tensor's own, and so are to be uploaded. */
bool weights_take_upload(Load *load, GgmlTensor *tensor, const void *data, size_t offset, size_t size);

/* Rebuilds the weights into whose memory the loader has read planes. It must be done reading. */
void weights_finish(Load *load);

/* Rebuilds this tensor, if it is such a weight. */
void weights_finish_one(Load *load, const GgmlTensor *tensor);

#endif
