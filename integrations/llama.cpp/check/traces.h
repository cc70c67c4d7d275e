/* A trace is what can still be read after a graph: a write to the cache, or an output. The real run must leave those
 * that the checked one did. */
#ifndef CHECK_TRACES_H
#define CHECK_TRACES_H

#include "values.h"

typedef struct {
    Region region;
    GgmlBackend *backend;
    int index; /* of the node */
    Values checked;
} Trace;

/* In the order of their nodes. One that is all zero is empty. */
typedef struct {
    Trace *all;
    size_t count;
} Traces;

/* It takes over the region. */
void traces_add(Traces *traces, Region region, GgmlBackend *backend, int index);

/* Call these two after the checked run and after the real one. */
void traces_keep(Traces *traces, const Ggml *ggml);
void traces_judge(Traces *traces, const CheckedGraph *graph);
void traces_free(Traces *traces);

#endif
