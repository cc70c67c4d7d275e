/* Follows NaN and infinities from the node that made them. Some are masked again, and so do no harm. */
#ifndef CHECK_ORIGINS_H
#define CHECK_ORIGINS_H

#include "findings.h"

typedef struct Origin {
    Fault fault;
    bool is_reported;
    struct Origin *earlier;
} Origin;

/* The origin of what spoils one of the node's inputs, or NULL. */
Origin *inherited_origin(const CheckedGraph *graph, const GgmlTensor *node);

/* Whether the node's result holds NaN or an infinity that is no mask. If so, it describes the `fault`. */
bool makes_an_origin(CheckedNode *checked, Fault *fault);

Origin *add_origin(CheckedGraph *graph, const Fault *fault, bool is_reported);

/* Notes what spoils the node's result, which may be nothing. That is a fault if the result outlives the graph. */
void set_origin(CheckedGraph *graph, const GgmlTensor *node, Origin *origin);

/* Reports what has reached the graph's outputs, and forgets the rest. */
void finish_origins(CheckedGraph *graph);

/* The largest finite magnitude among the inputs. */
float largest_input(CheckedNode *checked);

#endif
