#include "rpk_routes.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WORDS_BYTES = 256 };

static bool is_set(const char *variable) {
    const char *setting = getenv(variable);
    return setting && strcmp(setting, "1") == 0;
}

bool rpk_checks_weights(void) { return !is_set("REPACK_SKIP_WEIGHT_CHECKS"); }

/* A gate must not open because it was spelt "true". */
static bool requires_mapped(void) {
    const char *setting = getenv("REPACK_REQUIRE_MAPPED");
    return setting && *setting && strcmp(setting, "0") != 0;
}

rpk_route rpk_choose_route(const rpk_tensor *stored, const rpk_placement *placement) {
    if (placement->layout && strcmp(placement->layout, stored->layout) == 0) return RPK_FROM_PLANES;
    return stored->keeps_raw ? RPK_FROM_SOURCE : RPK_REBUILT;
}

bool rpk_is_one_plane(const rpk_tensor *stored) {
    return stored->plane_count == 1 && stored->planes[0].size == stored->size;
}

static void add(rpk_count *count, const rpk_tensor *stored, rpk_place place) {
    count->tensors++;
    if (place == RPK_ON_HOST)
        count->host_bytes += stored->size;
    else
        count->device_bytes += stored->size;
}

void rpk_count_route(rpk_tally *tally, const rpk_tensor *stored, const rpk_placement *placement, bool is_mapped) {
    const rpk_route route = rpk_choose_route(stored, placement);
    if (route == RPK_FROM_PLANES) tally->from_planes++;
    if (placement->converter) tally->cpu_converts = true;

    if (route == RPK_REBUILT) {
        add(&tally->rebuilt, stored, placement->place);
    } else if (route == RPK_FROM_SOURCE && placement->layout) {
        add(&tally->converted, stored, placement->place);
    } else if (route == RPK_FROM_SOURCE && placement->converter) {
        add(&tally->unnamed, stored, placement->place);
        tally->unnamed_by = placement->converter;
    } else if (placement->place == RPK_ON_HOST && !is_mapped) {
        add(&tally->copied, stored, placement->place);
    }
}

bool rpk_may_be_pinned(const rpk_tally *tally) { return tally->rebuilt.host_bytes && !tally->cpu_converts; }

typedef struct {
    char text[WORDS_BYTES];
} Words;

static Words size_in_words(uint64_t bytes) {
    Words words;
    if (bytes < 999500)
        snprintf(words.text, sizeof words.text, "%.0f kB", (double)bytes / 1e3);
    else if (bytes < 999500000)
        snprintf(words.text, sizeof words.text, "%.0f MB", (double)bytes / 1e6);
    else
        snprintf(words.text, sizeof words.text, "%.1f GB", (double)bytes / 1e9);
    return words;
}

static Words tensors_in_words(const rpk_count *count) {
    Words words;
    snprintf(words.text, sizeof words.text, "%zu %s", count->tensors, count->tensors == 1 ? "tensor" : "tensors");
    return words;
}

static Words cost_in_words(const rpk_count *count) {
    const Words host = size_in_words(count->host_bytes);
    const Words device = size_in_words(count->device_bytes);
    Words words;
    if (!count->device_bytes)
        snprintf(words.text, sizeof words.text, "which takes %.16s of memory", host.text);
    else if (!count->host_bytes)
        snprintf(words.text, sizeof words.text, "%.16s in all, for the device", device.text);
    else
        snprintf(words.text, sizeof words.text, "which takes %.16s of memory, besides %.16s for the device", host.text,
                 device.text);
    return words;
}

static Words advice_on_pinning(const rpk_tally *tally) {
    Words words = {""};
    if (tally->pinning_device) {
        snprintf(words.text, sizeof words.text,
                 "With %.32s at hand, llama.cpp uses none of the CPU's layouts, even at -ngl 0, unless you give it "
                 "--no-host or --device none. ",
                 tally->pinning_device);
    }
    return words;
}

/* Names only the kind of weights that matters most. Returns false if there is none to name. */
static bool describe(const rpk_tally *tally, const char *remedy, char *line, size_t size) {
    if (tally->rebuilt.tensors) {
        snprintf(line, size, "rebuilding %s stored in another layout, %s. %s%s", tensors_in_words(&tally->rebuilt).text,
                 cost_in_words(&tally->rebuilt).text, advice_on_pinning(tally).text, remedy);
    } else if (tally->converted.tensors) {
        snprintf(line, size, "the backend converts %s stored raw, %s. %s", tensors_in_words(&tally->converted).text,
                 cost_in_words(&tally->converted).text, remedy);
    } else if (tally->unnamed.tensors) {
        snprintf(line, size, "%s converts %s at each load, %s. No container can hold that form.", tally->unnamed_by,
                 tensors_in_words(&tally->unnamed).text, cost_in_words(&tally->unnamed).text);
    } else if (tally->copied.tensors && requires_mapped()) {
        snprintf(line, size, "llama.cpp copies %s out of the file, %s. Choose a load mode with mmap.",
                 tensors_in_words(&tally->copied).text, cost_in_words(&tally->copied).text);
    } else {
        return false;
    }
    return true;
}

rpk_verdict rpk_judge_routes(const rpk_tally *tally, const char *remedy, char *line, size_t size) {
    if (!describe(tally, remedy, line, size)) return RPK_NOTHING_TO_SAY;
    return requires_mapped() ? RPK_REFUSAL : RPK_WARNING;
}
