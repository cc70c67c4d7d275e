/* A node that has run, with what it read and wrote, and the references that judge it. */
#ifndef CHECK_JUDGEMENT_H
#define CHECK_JUDGEMENT_H

#include "file_weights.h"

enum { DETAIL_BYTES = 256 };

typedef enum { IN_FILE, IN_CONVERSION, IN_PRODUCT, IN_OPERATION, IN_FUSION, IN_OVERFLOW } Cause;

typedef enum {
    RIGHT,
    WRONG,
    ON_ITS_REFERENCE, /* it ran on the CPU backend, which would replay it */
    NO_REFERENCE,
    SPOILT_INPUTS,
    OUTCOME_COUNT,
} Outcome;

typedef struct {
    Outcome outcome;
    double excess; /* the largest error, as a multiple of its bound */

    /* Of one that is wrong: */
    Cause cause;
    double error; /* as a share of the true values' size */
    char detail[DETAIL_BYTES];
} Judgement;

typedef struct {
    CheckedGraph *graph;
    GgmlTensor *node;
    GgmlBackend *backend;
    Region written;
    Values inputs[GGML_SOURCES]; /* as the device had them; without the weights of a product or a lookup */
    FileWeight weights;          /* those, if the file has them */
    bool has_file_weights;
    Values before; /* what the result's memory held, if the node is to be replayed */
    Values result;
    Survey survey; /* of the result */
} CheckedNode;

/* These three compute the true values themselves. */
Judgement judge_product(CheckedNode *checked);
Judgement judge_lookup(CheckedNode *checked);
Judgement judge_attention(CheckedNode *checked);

Judgement judge_by_replay(CheckedNode *checked);

#endif
