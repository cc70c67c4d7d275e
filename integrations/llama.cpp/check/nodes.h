/* Runs one node by itself, and judges it from the inputs that the device has. */
#ifndef CHECK_NODES_H
#define CHECK_NODES_H

#include "regions.h"

/* `before` is what its `written` region holds now. Returns whether it is right as far as is known, and finite. */
bool check_node(CheckedGraph *graph, int index, GgmlBackend *backend, const Region *written, const Excerpt *before);

#endif
