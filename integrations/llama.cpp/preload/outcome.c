#define _GNU_SOURCE
#include "outcome.h"

#include <libgen.h>
#include <pthread.h>
#include <stdlib.h>

#include "messages.h"
#include "pinning.h"
#include "rpk_plan.h"

static bool is_loaded(const Weight *weight) { return weight->tensor && weight->is_placed && weight->placement.name; }

static bool is_complete(const Load *load) {
    bool has_weights = false;
    for (size_t i = 0; i < load->weight_count; i++) {
        const Weight *weight = &load->weights[i];
        if (weight->tensor && weight->awaits_bytes) return false;
        has_weights = has_weights || is_loaded(weight);
    }
    return has_weights;
}

static void write_plan(const Load *load, const char *path) {
    static pthread_mutex_t one_at_a_time = PTHREAD_MUTEX_INITIALIZER;
    rpk_placement *placements = allocate(load->weight_count, sizeof *placements);
    size_t count = 0;
    for (size_t i = 0; i < load->weight_count; i++) {
        if (is_loaded(&load->weights[i])) placements[count++] = load->weights[i].placement;
    }
    char line[LINE_BYTES];
    pthread_mutex_lock(&one_at_a_time);
    const rpk_verdict verdict = rpk_write_plan(path, "CPU", placements, count, line, sizeof line);
    pthread_mutex_unlock(&one_at_a_time);
    free(placements);
    if (verdict == RPK_REFUSAL) stop("%s", line);
    say("%s", line);
}

/* The folder of this ggml's libraries, as a shell needs it and in new memory. */
static char *quoted_folder(const Library *library) {
    char *path = realpath(library->path, NULL);
    char *folder = quoted(path ? dirname(path) : "FOLDER");
    free(path);
    return folder;
}

static bool is_layout_wanted(const Load *load, const char *layout) {
    for (size_t i = 0; i < load->weight_count; i++) {
        const char *wanted = load->weights[i].placement.layout;
        if (is_loaded(&load->weights[i]) && wanted && strcmp(wanted, layout) == 0) return true;
    }
    return false;
}

/* Whether the run's options, such as -ngl or -ot, may have put the weight where it is. */
static bool is_placed_by_options(const Load *load, const Weight *weight) {
    if (weight->placement.place != RPK_ON_HOST) return true;
    return !weight->placement.converter && !weight->stored->keeps_raw && is_layout_wanted(load, weight->stored->layout);
}

/* `convert --runtime` knows nothing of this run's options, so where they matter only a plan will do. */
static void choose_remedy(const Load *load, char *remedy, size_t size) {
    bool wants_layouts = false;
    bool needs_plan = false;
    for (size_t i = 0; i < load->weight_count; i++) {
        const Weight *weight = &load->weights[i];
        if (!is_loaded(weight)) continue;
        wants_layouts = wants_layouts || weight->placement.layout;
        needs_plan = needs_plan || is_placed_by_options(load, weight);
    }
    const char *container = load->container.quoted_name;
    if (!wants_layouts) {
        snprintf(remedy, size, "This run uses no layout, so a container saves it nothing. For the GGUF: repack restore %s",
                 container);
    } else if (needs_plan) {
        snprintf(remedy, size, RPK_MEND_WITH_A_PLAN("%s"), container);
    } else {
        char *folder = quoted_folder(load->library);
        snprintf(remedy, size, "For a container that needs none of that: repack convert %s --runtime %s -o NEW.rpk",
                 container, folder);
        free(folder);
    }
}

static void report_routes(const Load *load) {
    rpk_tally tally = {0};
    for (size_t i = 0; i < load->weight_count; i++) {
        const Weight *weight = &load->weights[i];
        if (!is_loaded(weight)) continue;
        const bool is_where_it_lies =
            load->loader_mapping && weight->tensor->data == load->loader_mapping + shown_offset(weight->stored);
        rpk_count_route(&tally, weight->stored, &weight->placement, weight->is_mapped || is_where_it_lies);
    }
    if (rpk_may_be_pinned(&tally)) tally.pinning_device = pinning_device(load);
    char remedy[LINE_BYTES / 2];
    char line[LINE_BYTES];
    choose_remedy(load, remedy, sizeof remedy);
    const rpk_verdict verdict = rpk_judge_routes(&tally, remedy, line, sizeof line);
    if (verdict == RPK_REFUSAL) stop("%s " RPK_NOT_MAPPED "%s", load->container.name, line);
    if (verdict == RPK_WARNING) say("%s", line);
}

void report_outcome(const Load *load) {
    if (!is_complete(load)) return;
    if (rpk_plan_path()) write_plan(load, rpk_plan_path());
    if (load->container.contents) report_routes(load);
}
