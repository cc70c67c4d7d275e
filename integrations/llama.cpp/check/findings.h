/* What the checks of this process have found. Only the thread that checks a graph may use it. */
#ifndef CHECK_FINDINGS_H
#define CHECK_FINDINGS_H

#include "judgement.h"

enum { WORD_BYTES = 96, PHRASE_BYTES = 256, PATH_BYTES = 1024, MOST_FAULT_KINDS = 16 };

typedef struct {
    Judgement judgement;
    char node[WORD_BYTES];
    char operation[PHRASE_BYTES];
    char backend[WORD_BYTES];
    char types[PHRASE_BYTES];
    char shapes[PHRASE_BYTES];
    char weights[WORD_BYTES]; /* the name of those that it reads, or empty */
    char file[PATH_BYTES];    /* theirs, as a shell needs it */
    char saved[PATH_BYTES];   /* the file for a replay, or empty */
    int64_t tokens;

    /* These choose the remedy. */
    Operation kind;
    char family[WORD_BYTES]; /* such as "Vulkan" */
    bool is_on_cpu;
    bool is_offloaded;     /* its weights stay on the host, and are copied for each batch */
    bool is_repacked;      /* they cannot be read back */
    bool is_in_the_values; /* the reference has the same trouble, so no other backend would help */
    bool is_inherited;     /* it only reads what is not finite */
    bool is_of_whole_graph;
    bool writes_the_cache;
} Fault;

/* Faults with one cause, operation, backend and types. */
typedef struct {
    Fault first;
    long count;
    int64_t least_tokens, most_tokens;
    char pattern[PATH_BYTES]; /* that matches the names of all their weights */
} FaultKind;

/* The nodes of one operation on one backend. */
typedef struct {
    char backend[WORD_BYTES];
    char operation[WORD_BYTES];
    Operation kind;
    long outcomes[OUTCOME_COUNT];
    double closest; /* the largest error of those that were right, as a share of its bound */
} Tally;

typedef struct {
    long graphs;
    long checked_graphs;
    long diverged_graphs; /* whose real run differs from the checked one, as another order of sums could */
    double largest_drift; /* of their last outputs, as a share of those */
    long groups;          /* of nodes that were also run together */
    Tally *tallies;
    size_t tally_count;
    FaultKind kinds[MOST_FAULT_KINDS];
    size_t kind_count;
    long fault_count;
    long further_faults; /* of kinds for which there was no room */
    bool is_replay;
} Findings;

extern Findings findings;

void count_node(const Ggml *ggml, GgmlBackend *backend, const char *operation, Operation kind,
                const Judgement *judgement);

Fault fault_at(const CheckedGraph *graph, GgmlBackend *backend, const GgmlTensor *node, const Judgement *judgement);

/* Whether it would be the first of a kind. */
bool is_new_fault(const Fault *fault);

/* It drops the faults of a graph whose computing has failed or was cancelled. */
void add_fault(const CheckedGraph *graph, const Fault *fault);

/* Has the fault reported only if the program dies before the graph ends. */
void suspect_fault(const CheckedGraph *graph, const Fault *fault);

/* Adds to the end of the text, as far as there is room. */
__attribute__((format(printf, 3, 4))) void append(char *text, size_t size, const char *format, ...);

#endif
