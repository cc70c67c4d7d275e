/* A graph under check, and what can be asked of its nodes. */
#ifndef CHECK_GRAPH_H
#define CHECK_GRAPH_H

#include "tensor_map.h"

enum { GGML_F16 = 1, GGML_I8 = 24, GGML_I16 = 25, GGML_I64 = 27, GGML_BF16 = 30 };
enum { GGML_IS_OUTPUT = 2, GGML_IS_COMPUTED = 16 }; /* flags of a tensor */

typedef struct {
    const Ggml *ggml;
    GgmlGraph *graph;
    GgmlContext *context; /* of the next, which is made when it is first needed */
    GgmlGraph *part;
    int node_count;
    bool marks_computed; /* later versions flag the nodes that are to be computed, and skip the others */
    GgmlBackend *cpu;
    const TensorMap *originals;     /* of the scheduler's copies */
    const TensorMap *given_weights; /* their bytes, in a replay; otherwise NULL */
    bool is_thorough;               /* products get a larger sample */
    bool has_failed;                /* a backend could not compute, or the program has cancelled it */
    uint64_t random;
    TensorMap origins; /* for memory that holds NaN or an infinity, the Origin of that */
    struct Origin *last_origin;
} CheckedGraph;

/* ggml numbers its operations anew in every version, so they are told by their names. */
typedef enum {
    OP_NOTHING, /* a view, or a tensor that is no result */
    OP_PRODUCT,
    OP_EXPERT_PRODUCT,
    OP_LOOKUP,
    OP_ATTENTION,
    OP_SET_ROWS,
    OP_CPY,
    OP_SORT,
    OP_TOP,
    OP_ROPE,
    OP_SINGULAR, /* it makes an infinity of a zero, which is no overflow */
    OP_CUSTOM,   /* a function of the program's */
    OP_OTHER,
} Operation;

Operation operation_of(const Ggml *ggml, const GgmlTensor *node);

CheckedGraph graph_begin(const Ggml *ggml, GgmlGraph *graph, GgmlBackend *cpu, const TensorMap *originals);
void graph_end(CheckedGraph *graph);
GgmlTensor *node_at(const CheckedGraph *graph, int index);
bool is_computed(const CheckedGraph *graph, const GgmlTensor *node);

/* Whether the program reads that node. */
bool is_output(const CheckedGraph *graph, int index);

/* Computes the nodes from `first` to `last` in one call, in which the backend may fuse them. */
void compute_nodes(CheckedGraph *graph, GgmlBackend *backend, int first, int last);

/* The tensor whose memory this one lies in. */
GgmlTensor *root_of(const GgmlTensor *tensor);

/* What the scheduler has made this tensor a copy of, or else the tensor. */
GgmlTensor *original_of(const CheckedGraph *graph, const GgmlTensor *tensor);

/* Whether it outlives the graph, as weights and the cache do. */
bool is_lasting(const Ggml *ggml, const GgmlTensor *tensor);

/* Whether it is a weight, or the scheduler's copy of one. */
bool is_weight(const CheckedGraph *graph, const GgmlTensor *tensor);

/* Whether the node reads the values of that source. Some name their destination as one. */
bool reads_source(const Ggml *ggml, const GgmlTensor *node, int source);

bool is_cpu(const Ggml *ggml, GgmlBackend *backend);

/* The tokens of a product, and 0 for any other node. */
int64_t tokens_of(const Ggml *ggml, const GgmlTensor *node);

uint64_t next_random(uint64_t *state);

#endif
