/* A window is a stretch of nodes on one backend. They are run one by one and judged, that is undone, and they are run
 * together, so that the backend can fuse them. Both runs must give the same results. */
#ifndef CHECK_WINDOWS_H
#define CHECK_WINDOWS_H

#include "expectation.h"

enum { MOST_WINDOW_NODES = 128 };

/* Something that a window leaves for later nodes or for the program. */
typedef struct {
    Region region;
    Values *sorted; /* if it holds the indices of a sort, what they point into */
    bool in_any_order;
    Values alone; /* from the run of single nodes */
    float *picked;
    Expectation expectation; /* once the two runs have differed */
} WindowResult;

typedef struct {
    CheckedGraph *graph;
    GgmlBackend *backend;
    int first, last;
    int computed_count;
    bool is_sound;                     /* every node was, by itself */
    Region written[MOST_WINDOW_NODES]; /* by each node; without a tensor if it is not computed */
    Values sorted[MOST_WINDOW_NODES];  /* the input of each sort */
    Journal journal;
    WindowResult *results;
    size_t result_count;
} Window;

/* Judges each node, and leaves the device as it was. The caller then computes the nodes together. */
Window *window_open(CheckedGraph *graph, GgmlBackend *backend, int first, int last);

/* Judges that second run. The device keeps its results. */
void window_judge_fusion(Window *window);
void window_free(Window *window);

/* Whether a node from `first` to `last` writes the memory that the tensor lies in. */
bool writes_to(const CheckedGraph *graph, int first, int last, const GgmlTensor *tensor);

/* What later nodes and the program read of the nodes' results, but for what outlives the graph. The caller frees it. */
GgmlTensor **results_read_later(const CheckedGraph *graph, int first, int last, size_t *count);

#endif
