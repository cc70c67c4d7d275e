/* Learns whether a GPU's pinned memory is why the CPU does not take a container's layouts. */
#ifndef PRELOAD_PINNING_H
#define PRELOAD_PINNING_H

#include "load.h"

/* The name of that GPU, or NULL. llama.cpp's loader must be among the callers. */
const char *pinning_device(const Load *load);

#endif
