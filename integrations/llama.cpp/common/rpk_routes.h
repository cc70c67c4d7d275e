/* Decides how each weight of a container reaches llama.cpp, and tells the user what that costs.
 * The preloaded library and the patch both follow it. */
#ifndef RPK_ROUTES_H
#define RPK_ROUTES_H

#include "rpk.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
    RPK_ON_HOST,
    RPK_ON_DEVICE,
    RPK_ON_DEVICE_WITH_LAYOUTS, /* whose backend takes planes */
} rpk_place;

/* One copy of a weight, where llama.cpp has put it. An embedding table that is also the output head can have two. */
typedef struct {
    const char *name;
    const char *type;             /* as ggml spells it */
    int64_t shape[RPK_MOST_AXES]; /* in the file */
    rpk_place place;
    const char *layout;    /* that the backend wants; NULL if it needs the source's blocks */
    const char *converter; /* the buffer type that converts it on the host, if one does */
} rpk_placement;

typedef enum {
    RPK_FROM_SOURCE, /* the file has its blocks */
    RPK_FROM_PLANES, /* the file has the very layout that the backend wants */
    RPK_REBUILT,     /* the file has only another layout */
} rpk_route;

rpk_route rpk_choose_route(const rpk_tensor *stored, const rpk_placement *placement);

/* Whether the tensor's layout is one plane of the source's size, which a CPU can read where it lies. */
bool rpk_is_one_plane(const rpk_tensor *stored);

typedef struct {
    size_t tensors;
    uint64_t host_bytes;
    uint64_t device_bytes;
} rpk_count;

/* What became of a model's weights. */
typedef struct {
    size_t from_planes;
    rpk_count rebuilt;
    rpk_count converted; /* by the backend, from the source's blocks to a layout */
    rpk_count unnamed;   /* the same, to a form that is no layout */
    rpk_count copied;    /* as they are, into the host's memory */
    const char *unnamed_by;
    bool cpu_converts; /* whether any weight is in a buffer type of the CPU's that has forms of its own */
    /* A device whose pinned memory keeps the CPU from taking the stored layouts. See rpk_may_be_pinned. */
    const char *pinning_device;
} rpk_tally;

void rpk_count_route(rpk_tally *tally, const rpk_tensor *stored, const rpk_placement *placement, bool is_mapped);

/* llama.cpp prefers a GPU's pinned memory to the CPU's layouts, even with no layer on that GPU. Tells whether the tally
 * looks like that. The caller then sets `pinning_device`, if there is one and the CPU would take a stored layout. */
bool rpk_may_be_pinned(const rpk_tally *tally);

/* The remedy that holds for any build and any options. */
#define RPK_MEND_WITH_A_PLAN(container)                                                                                \
    "For a container that needs none of that, run this again with REPACK_WRITE_PLAN=plan.json, then: repack convert "  \
    container " --plan plan.json -o NEW.rpk"

/* Goes between the container's name and the line of a refusal. */
#define RPK_NOT_MAPPED "is refused, since all its weights were required to be mapped: "

typedef enum { RPK_NOTHING_TO_SAY, RPK_WARNING, RPK_REFUSAL } rpk_verdict;

/* Judges a load by the weights that it did not use as they are stored. Unless there is nothing to say, it writes the
 * `line` that counts them. That ends with `remedy` if another container would help. */
rpk_verdict rpk_judge_routes(const rpk_tally *tally, const char *remedy, char *line, size_t size);

/* Whether the weights are to be held against their digests. If not, the user is to be told RPK_NOT_CHECKED. */
bool rpk_checks_weights(void);

#define RPK_NOT_CHECKED "the weights are not checked for damage, since REPACK_SKIP_WEIGHT_CHECKS is set"

#ifdef __cplusplus
}
#endif

#endif
