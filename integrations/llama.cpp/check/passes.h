/* Takes a graph through the scheduler once under check, undoes that, and lets it run as it would have. */
#ifndef CHECK_PASSES_H
#define CHECK_PASSES_H

#include "graph.h"

/* The program's own callback for the nodes, which may be NULL. It sees only the real run. */
typedef struct {
    GgmlNodeCallback function;
    void *argument;
} Callback;

/* Returns the status of the real run. */
int check_and_compute(CheckedGraph *graph, GgmlScheduler *scheduler, Callback own);

#endif
