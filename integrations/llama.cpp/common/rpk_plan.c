#define _XOPEN_SOURCE 700 /* for the kinds of file */
#define _FILE_OFFSET_BITS 64
#include "rpk_plan.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "rpk_xxh3.h"

const char *rpk_plan_path(void) {
    const char *path = getenv("REPACK_WRITE_PLAN");
    return path && *path ? path : NULL;
}

/* ---- What the plan says ---- */

typedef struct {
    const rpk_placement *first;
    const char *layout; /* NULL for the source's bytes */
    bool cpu;           /* they are needed as well */
} Entry;

static long layer_of(const char *name) {
    static const char PREFIX[] = "blk.";
    return strncmp(name, PREFIX, strlen(PREFIX)) == 0 ? strtol(name + strlen(PREFIX), NULL, 10) : -1;
}

/* By layer and name. The copies of one weight keep their order. */
static int compare_entries(const void *left_entry, const void *right_entry) {
    const rpk_placement *left = ((const Entry *)left_entry)->first;
    const rpk_placement *right = ((const Entry *)right_entry)->first;
    if (layer_of(left->name) != layer_of(right->name)) return layer_of(left->name) < layer_of(right->name) ? -1 : 1;
    const int by_name = strcmp(left->name, right->name);
    if (by_name) return by_name;
    return left < right ? -1 : 1;
}

static void add_placement(Entry *entry, const rpk_placement *placement) {
    if (!placement->layout) {
        if (placement->place != RPK_ON_DEVICE_WITH_LAYOUTS) entry->cpu = true;
    } else if (!entry->layout) {
        entry->layout = placement->layout;
    } else if (strcmp(entry->layout, placement->layout) != 0) {
        entry->cpu = true; /* a container has one layout for a tensor, so a second is made from the source's bytes */
    }
}

/* Fills `entries`, which has room for `count`, with one for each weight. Returns their number. */
static size_t make_entries(const rpk_placement *placements, size_t count, Entry *entries) {
    for (size_t i = 0; i < count; i++) entries[i] = (Entry){.first = &placements[i]};
    qsort(entries, count, sizeof *entries, compare_entries);

    size_t made = 0;
    for (size_t i = 0; i < count; i++) {
        const rpk_placement *placement = entries[i].first;
        if (made == 0 || strcmp(entries[made - 1].first->name, placement->name) != 0)
            entries[made++] = (Entry){.first = placement};
        add_placement(&entries[made - 1], placement);
    }
    return made;
}

/* ---- JSON ---- */

void rpk_write_json_string(FILE *file, const char *text) {
    fputc('"', file);
    for (const unsigned char *next = (const unsigned char *)text; *next; next++) {
        if (*next < ' ' || *next == '"' || *next == '\\')
            fprintf(file, "\\u%04x", *next);
        else
            fputc(*next, file);
    }
    fputc('"', file);
}

static void write_entry(FILE *file, const Entry *entry) {
    const rpk_placement *tensor = entry->first;
    fputs("{\"name\": ", file);
    rpk_write_json_string(file, tensor->name);
    fputs(", \"type\": \"", file);
    for (const char *next = tensor->type; *next; next++) fputc(tolower((unsigned char)*next), file);

    fputs("\", \"shape\": [", file);
    int axis = RPK_MOST_AXES - 1;
    while (axis > 0 && tensor->shape[axis] == 1) axis--;
    for (; axis >= 0; axis--) fprintf(file, "%" PRId64 "%s", tensor->shape[axis], axis ? ", " : "");
    fprintf(file, "], \"layout\": \"%s\", \"cpu\": %s}", entry->layout ? entry->layout : RPK_RAW,
            entry->cpu ? "true" : "false");
}

static bool write_file(const char *path, const char *device, const Entry *entries, size_t count) {
    FILE *file = fopen(path, "wb");
    if (!file) return false;
    fprintf(file, "{\"format\": \"repack-plan\", \"version\": 1, \"container_format\": %" PRIu32 ", \"device\": ",
            rpk_newest_format_version());
    rpk_write_json_string(file, device);
    fputs(", \"tensors\": [", file);
    for (size_t i = 0; i < count; i++) {
        fputs(i ? ",\n" : "\n", file);
        write_entry(file, &entries[i]);
    }
    fputs("\n]}\n", file);
    const bool is_written = !ferror(file);
    return fclose(file) == 0 && is_written;
}

/* ---- What must not be overwritten ---- */

/* Whether the file starts as a plan does, however it has been indented since. */
static bool is_plan(const char *path) {
    FILE *file = fopen(path, "rb");
    if (!file) return false;
    const char *expected = "{\"format\":\"repack-plan\"";
    while (*expected) {
        const int found = fgetc(file);
        if (found == *expected)
            expected++;
        else if (!isspace(found))
            break;
    }
    fclose(file);
    return !*expected;
}

/* Whether writing to the path would destroy something other than a plan. A pipe or a terminal holds nothing. */
static bool holds_something_else(const char *path) {
    struct stat status;
    if (stat(path, &status) != 0) return false;
#ifdef S_IFBLK
    if ((status.st_mode & S_IFMT) == S_IFBLK) return true;
#endif
    return (status.st_mode & S_IFMT) == S_IFREG && status.st_size != 0 && !is_plan(path);
}

static Digest digest_of_model(const Entry *entries, size_t count) {
    Hasher hasher;
    rpk_hash_start(&hasher);
    for (size_t i = 0; i < count; i++) {
        const rpk_placement *tensor = entries[i].first;
        rpk_hash_add(&hasher, tensor->name, strlen(tensor->name) + 1);
        rpk_hash_add(&hasher, tensor->type, strlen(tensor->type) + 1);
        rpk_hash_add(&hasher, tensor->shape, sizeof tensor->shape);
    }
    return rpk_hash_finish(&hasher);
}

/* Takes the path for this model. Returns false if another has it, as when this one is a draft model. */
static bool claim(const char *path, Digest model) {
    static Digest claimed_path;
    static Digest claimed_by;
    const Digest asked_path = rpk_digest_of(path, strlen(path));
    if (!rpk_digests_equal(asked_path, claimed_path)) {
        claimed_path = asked_path;
        claimed_by = model;
    }
    return rpk_digests_equal(claimed_by, model);
}

static rpk_verdict write_entries(const char *path, const char *device, const Entry *entries, size_t count, char *line,
                                 size_t size) {
    if (holds_something_else(path)) {
        snprintf(line, size,
                 "REPACK_WRITE_PLAN names %s, which is not a plan, and so was left as it is. Set it to the path of a "
                 "new file, such as plan.json.",
                 path);
        return RPK_REFUSAL;
    }
    if (!claim(path, digest_of_model(entries, count))) {
        snprintf(line, size, "%s keeps the plan of the first model. For this one's, load it alone.", path);
        return RPK_WARNING;
    }
    if (!write_file(path, device, entries, count)) {
        snprintf(line, size, "cannot write the plan to %s. Set REPACK_WRITE_PLAN to another path.", path);
        return RPK_REFUSAL;
    }
    snprintf(line, size, "wrote the plan for %s to %s", device, path);
    return RPK_WARNING;
}

rpk_verdict rpk_write_plan(const char *path, const char *device, const rpk_placement *placements, size_t count,
                           char *line, size_t size) {
    Entry *entries = calloc(count + 1, sizeof *entries);
    if (!entries) {
        snprintf(line, size, "cannot write the plan: out of memory");
        return RPK_REFUSAL;
    }
    const size_t entry_count = make_entries(placements, count, entries);
    const rpk_verdict verdict = write_entries(path, device, entries, entry_count, line, size);
    free(entries);
    return verdict;
}
