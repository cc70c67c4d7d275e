#define _POSIX_C_SOURCE 200809L
#include "saved_nodes.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "messages.h"
#include "settings.h"

typedef struct {
    const GgmlTensor *tensor;
    bool is_input;
    size_t read_bytes; /* of an input that is no view: how far into it the nodes reach */
} Entry;

typedef struct {
    const CheckedGraph *graph;
    Entry *entries;
    size_t count;
    const char *weights_buffer;
} Listing;

bool wants_saving(const Fault *fault) {
    return failures_folder() && !findings.is_replay && fault->judgement.cause != IN_FILE && fault->kind != OP_CUSTOM &&
           is_new_fault(fault);
}

/* ---- The tensors ---- */

static int64_t index_in(const Listing *listing, const GgmlTensor *tensor) {
    for (size_t i = 0; i < listing->count; i++) {
        if (listing->entries[i].tensor == tensor) return (int64_t)i;
    }
    return -1;
}

static Entry *entry_for(Listing *listing, const GgmlTensor *tensor, bool is_input) {
    const int64_t index = index_in(listing, tensor);
    if (index >= 0) return &listing->entries[index];
    listing->entries = with_room(listing->entries, listing->count, sizeof *listing->entries);
    listing->entries[listing->count] = (Entry){.tensor = tensor, .is_input = is_input};
    return &listing->entries[listing->count++];
}

static bool is_among(const CheckedGraph *graph, int first, int last, const GgmlTensor *tensor) {
    for (int i = first; i <= last; i++) {
        if (node_at(graph, i) == tensor) return true;
    }
    return false;
}

static void list_input(Listing *listing, int first, int last, const GgmlTensor *tensor, bool is_viewed_only) {
    const CheckedGraph *graph = listing->graph;
    const GgmlTensor *root = root_of(tensor);
    if (is_among(graph, first, last, root)) return;
    const GgmlTensor *reached = is_weight(graph, root) ? root : tensor;
    const size_t end = (reached->view_src ? reached->view_offs : 0) + graph->ggml->ggml_nbytes(reached);
    Entry *entry = entry_for(listing, root, true);
    if (end > entry->read_bytes) entry->read_bytes = end;
    if (!is_viewed_only && !is_among(graph, first, last, tensor)) entry_for(listing, tensor, true);
}

/* All inputs come first, since a view between two nodes could keep them from being fused. */
static Listing list_tensors(const CheckedGraph *graph, int first, int last) {
    Listing listing = {.graph = graph, .weights_buffer = ""};
    for (int i = first; i <= last; i++) {
        const GgmlTensor *node = node_at(graph, i);
        for (int source = 0; source < GGML_SOURCES; source++) {
            if (node->src[source]) list_input(&listing, first, last, node->src[source], false);
        }
        list_input(&listing, first, last, node, true);
    }
    for (int i = first; i <= last; i++) entry_for(&listing, node_at(graph, i), false);
    return listing;
}

static SavedTensor fields_of(const Listing *listing, const Entry *entry) {
    const Ggml *ggml = listing->graph->ggml;
    const GgmlTensor *tensor = entry->tensor;
    SavedTensor saved = {.type = tensor->type, .view_offset = (int64_t)tensor->view_offs};
    saved.viewed = index_in(listing, tensor->view_src);
    for (int axis = 0; axis < GGML_AXES; axis++) {
        saved.ne[axis] = tensor->ne[axis];
        saved.nb[axis] = (int64_t)tensor->nb[axis];
    }
    for (int i = 0; i < GGML_OP_WORDS; i++) saved.op_params[i] = entry->is_input ? 0 : tensor->op_params[i];
    for (int i = 0; i < GGML_SOURCES; i++) saved.sources[i] = entry->is_input ? -1 : index_in(listing, tensor->src[i]);
    if (!entry->is_input) return saved;
    if (tensor->view_src) {
        saved.sources[0] = saved.viewed;
        return saved;
    }
    saved.contents = is_weight(listing->graph, tensor) ? WITH_WEIGHTS : WITH_VALUES;
    if (entry->read_bytes < ggml->ggml_nbytes(tensor)) { /* only views read it, such as those of a cache */
        const GgmlTypeTraits *traits = ggml->ggml_get_type_traits(tensor->type);
        saved.ne[0] = (int64_t)(entry->read_bytes / traits->block_bytes) * traits->block_values;
        saved.ne[1] = saved.ne[2] = saved.ne[3] = 1;
        saved.nb[1] = saved.nb[2] = saved.nb[3] = (int64_t)entry->read_bytes;
    }
    return saved;
}

/* Returns false if they cannot be had. */
static bool read_bytes(Listing *listing, const Entry *entry, void *into) {
    const Ggml *ggml = listing->graph->ggml;
    FileWeight weight;
    if (is_lasting(ggml, entry->tensor) && is_weight(listing->graph, entry->tensor))
        listing->weights_buffer =
            ggml->ggml_backend_buft_name(ggml->ggml_backend_buffer_get_type(entry->tensor->buffer));
    if (file_weight_find(listing->graph, entry->tensor, &weight)) {
        file_weight_read(&weight, 0, entry->read_bytes, into);
        file_weight_free(&weight);
        return true;
    }
    if (!is_readable(ggml, entry->tensor)) return false;
    ggml->ggml_backend_tensor_get(entry->tensor, into, 0, entry->read_bytes);
    return true;
}

/* ---- The file ---- */

const GgmlTensor *saved_bytes(const Ggml *ggml, GgmlContext *all_bytes, size_t index) {
    char name[GGML_NAME_BYTES];
    snprintf(name, sizeof name, "%zu", index);
    return ggml->ggml_get_tensor(all_bytes, name);
}

Digest saved_digest(const Ggml *ggml, const GgufContext *file, GgmlContext *all_bytes) {
    const SavedTensor *fields = ggml->gguf_get_arr_data(file, ggml->gguf_find_key(file, SAVED_FIELDS));
    const int64_t operations = ggml->gguf_find_key(file, SAVED_OPERATIONS);
    Hasher hasher;
    rpk_hash_start(&hasher);
    for (size_t i = 0; i < ggml->gguf_get_arr_n(file, operations); i++) {
        const char *operation = ggml->gguf_get_arr_str(file, operations, i);
        const GgmlTensor *bytes = saved_bytes(ggml, all_bytes, i);
        rpk_hash_add(&hasher, &fields[i], sizeof *fields);
        rpk_hash_add(&hasher, operation, strlen(operation) + 1);
        if (bytes) rpk_hash_add(&hasher, bytes->data, ggml->ggml_nbytes(bytes));
    }
    return rpk_hash_finish(&hasher);
}

static void add_keys(const Listing *listing, GgmlTensor *const *results, size_t result_count, const char *device,
                     GgufContext *file) {
    const Ggml *ggml = listing->graph->ggml;
    SavedTensor *fields = allocate(listing->count, sizeof *fields);
    const char **names = (const char **)allocate(listing->count, sizeof *names);
    const char **operations = (const char **)allocate(listing->count, sizeof *operations);
    for (size_t i = 0; i < listing->count; i++) {
        const Entry *entry = &listing->entries[i];
        const char *of_input = entry->tensor->view_src ? "VIEW" : "NONE";
        fields[i] = fields_of(listing, entry);
        names[i] = entry->tensor->name;
        operations[i] = entry->is_input ? of_input : ggml->ggml_op_name(entry->tensor->op);
    }
    for (size_t i = 0; i < result_count; i++) {
        const int64_t index = index_in(listing, results[i]);
        const int64_t whole = index >= 0 ? index : index_in(listing, root_of(results[i]));
        if (whole >= 0) fields[whole].is_result = true;
    }
    ggml->gguf_set_arr_data(file, SAVED_FIELDS, GGUF_I64, fields, listing->count * SAVED_WORDS);
    ggml->gguf_set_arr_str(file, SAVED_NAMES, names, listing->count);
    ggml->gguf_set_arr_str(file, SAVED_OPERATIONS, operations, listing->count);
    ggml->gguf_set_arr_str(file, SAVED_PLACES, (const char *[]){device, listing->weights_buffer}, 2);
    free(fields);
    free((void *)names);
    free((void *)operations);
}

/* Returns false if some cannot be had. The `context` has them until it is freed. */
static bool add_bytes(Listing *listing, GgufContext *file, GgmlContext **context) {
    enum { ALIGNMENT = 64 };
    const Ggml *ggml = listing->graph->ggml;
    size_t size = 0;
    for (size_t i = 0; i < listing->count; i++)
        size += listing->entries[i].read_bytes + ggml->ggml_tensor_overhead() + ALIGNMENT;
    *context = ggml->ggml_init((GgmlContextOptions){.size = size});
    for (size_t i = 0; i < listing->count; i++) {
        const Entry *entry = &listing->entries[i];
        if (!entry->read_bytes) continue;
        GgmlTensor *bytes = ggml->ggml_new_tensor_4d(*context, GGML_I8, (int64_t)entry->read_bytes, 1, 1, 1);
        snprintf(bytes->name, sizeof bytes->name, "%zu", i);
        if (!read_bytes(listing, entry, bytes->data)) return false;
        ggml->gguf_add_tensor(file, bytes);
    }
    return true;
}

/* Makes an empty file under the first name that is free. */
static bool claim_path(const char *folder, char path[PATH_BYTES]) {
    mkdir(folder, 0777); /* if that fails, so does the opening */
    for (int number = 1;; number++) {
        errno = ENAMETOOLONG;
        if (snprintf(path, PATH_BYTES, "%s/failure-%d.gguf", folder, number) >= PATH_BYTES) return false;
        const int descriptor = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
        if (descriptor >= 0) return close(descriptor) == 0;
        if (errno != EEXIST) return false;
    }
}

void save_nodes(const CheckedGraph *graph, int first, int last, GgmlTensor *const *results, size_t result_count,
                Fault *fault) {
    const Ggml *ggml = graph->ggml;
    Listing listing = list_tensors(graph, first, last);
    GgufContext *file = ggml->gguf_init_empty();
    GgmlContext *context = NULL;
    char path[PATH_BYTES];
    if (!add_bytes(&listing, file, &context)) {
        say("%s is not saved, since its weights cannot be read back", fault->node);
    } else if (!claim_path(failures_folder(), path)) {
        say("%s cannot be saved in %s (%s)", fault->node, failures_folder(), strerror(errno));
    } else {
        add_keys(&listing, results, result_count, fault->backend, file);
        const Digest digest = saved_digest(ggml, file, context);
        ggml->gguf_set_arr_data(file, SAVED_DIGEST, GGUF_U8, digest.bytes, DIGEST_BYTES);
        if (ggml->gguf_write_to_file(file, path, false)) {
            memcpy(fault->saved, path, sizeof path);
        } else {
            say("%s cannot be written; is the disk full?", path);
            unlink(path);
        }
    }
    ggml->gguf_free(file);
    ggml->ggml_free(context);
    free(listing.entries);
}
