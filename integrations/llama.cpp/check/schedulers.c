#include "schedulers.h"

#include <pthread.h>
#include <stdlib.h>

#include "ending.h"
#include "findings.h"
#include "messages.h"
#include "passes.h"
#include "settings.h"

enum { FIRST_GRAPHS = 64 }; /* of a scheduler, which are all checked */
enum { TILE = 32, CLASSES = 256 };

typedef struct Followed {
    GgmlScheduler *scheduler;
    Callback own;
    const GgmlGraph *allocated;
    TensorMap originals; /* of the copies in that graph */
    long graphs;
    long graphs_by_class[CLASSES];
    struct Followed *next;
} Followed;

/* Checks take turns, for the sake of the findings. Graphs that are not checked run side by side. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Followed *all_followed;

static Followed *follow(GgmlScheduler *scheduler) {
    pthread_mutex_lock(&lock);
    Followed *followed = all_followed;
    while (followed && followed->scheduler != scheduler) followed = followed->next;
    if (!followed) {
        followed = allocate(1, sizeof *followed);
        followed->scheduler = scheduler;
        followed->next = all_followed;
        all_followed = followed;
    }
    pthread_mutex_unlock(&lock);
    return followed;
}

void scheduler_note_callback(GgmlScheduler *scheduler, GgmlNodeCallback callback, void *argument) {
    follow(scheduler)->own = (Callback){callback, argument};
}

void scheduler_forget(const GgmlScheduler *scheduler) {
    pthread_mutex_lock(&lock);
    Followed **link = &all_followed;
    while (*link && (*link)->scheduler != scheduler) link = &(*link)->next;
    Followed *followed = *link;
    if (followed) {
        *link = followed->next;
        map_clear(&followed->originals);
        free(followed);
    }
    pthread_mutex_unlock(&lock);
}

/* ---- The scheduler's copies ---- */

typedef struct {
    GgmlTensor *node;
    GgmlTensor *sources[GGML_SOURCES];
} Sources;

static void require_checkable(const Library *library, GgmlScheduler *scheduler) {
    enum { SHARED_BY_DEVICES = 4 }; /* a kind of device, which gives back no part of a tensor */
    const Ggml *ggml = &library->ggml;
    if (!library_is_known(library, true)) stop("this run cannot be checked");
    for (int i = 0; i < ggml->ggml_backend_sched_get_n_backends(scheduler); i++) {
        GgmlDevice *device = ggml->ggml_backend_get_device(ggml->ggml_backend_sched_get_backend(scheduler, i));
        if (ggml->ggml_backend_dev_type(device) == SHARED_BY_DEVICES)
            stop(
                "a run whose tensors are split between devices cannot be checked; use -sm layer in place of -sm "
                "tensor");
    }
}

/* Allocating puts a copy in the place of each source that lies on another backend. */
bool scheduler_allocate(const Library *library, GgmlScheduler *scheduler, GgmlGraph *graph) {
    const Ggml *ggml = &library->ggml;
    Followed *followed = follow(scheduler);
    if (!followed->allocated) require_checkable(library, scheduler);
    const int count = ggml->ggml_graph_n_nodes(graph);
    Sources *before = allocate((size_t)count, sizeof *before);
    for (int i = 0; i < count; i++) {
        before[i].node = ggml->ggml_graph_node(graph, i);
        memcpy((void *)before[i].sources, (const void *)before[i].node->src, sizeof before[i].sources);
    }
    const bool is_allocated = ggml->ggml_backend_sched_alloc_graph(scheduler, graph);

    followed->allocated = graph;
    map_clear(&followed->originals);
    for (int i = 0; i < count; i++) {
        for (int source = 0; source < GGML_SOURCES; source++) {
            const GgmlTensor *now = before[i].node->src[source];
            if (now && now != before[i].sources[source]) map_set(&followed->originals, now, before[i].sources[source]);
        }
    }
    free(before);
    return is_allocated;
}

/* ---- Which graphs are checked ---- */

/* Backends choose their kernels by the tokens: each few have their own, and then whole and ragged tiles differ. */
static size_t batch_class(const CheckedGraph *graph) {
    int64_t tokens = 0;
    for (int i = 0; i < graph->node_count; i++) {
        const GgmlTensor *node = node_at(graph, i);
        if (tokens_of(graph->ggml, node) > tokens && is_weight(graph, node->src[0]))
            tokens = tokens_of(graph->ggml, node);
    }
    const int64_t class = tokens <= TILE ? tokens : TILE + tokens / TILE * 2 + (tokens % TILE != 0);
    return class < CLASSES ? (size_t)class : CLASSES - 1;
}

static bool chooses(Followed *followed, CheckedGraph *graph) {
    const long earlier_of_class = followed->graphs_by_class[batch_class(graph)]++;
    const long earlier = followed->graphs++;
    graph->is_thorough = earlier_of_class == 0;
    return earlier < FIRST_GRAPHS || earlier_of_class % check_period() == 0;
}

int scheduler_compute(const Library *library, GgmlScheduler *scheduler, GgmlGraph *graph) {
    const Ggml *ggml = &library->ggml;
    Followed *followed = follow(scheduler);
    CheckedGraph checked = {0};
    int status = GGML_SUCCESS;

    pthread_mutex_lock(&lock);
    /* A graph that the scheduler allocates by itself has copies that nothing here knows. */
    if (followed->allocated == graph) {
        GgmlBackend *cpu =
            ggml->ggml_backend_sched_get_backend(scheduler, ggml->ggml_backend_sched_get_n_backends(scheduler) - 1);
        checked = graph_begin(ggml, graph, cpu, &followed->originals);
    }
    const bool is_chosen = checked.graph && chooses(followed, &checked);
    findings.graphs++;
    if (is_chosen) status = check_and_compute(&checked, scheduler, followed->own);
    graph_end(&checked);
    publish_findings();
    pthread_mutex_unlock(&lock);
    return is_chosen ? status : ggml->ggml_backend_sched_graph_compute_async(scheduler, graph);
}
