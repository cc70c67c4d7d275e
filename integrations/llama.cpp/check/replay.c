/* `repack replay`: makes the nodes of a saved failure on a device, and checks them there. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>

#include "ending.h"
#include "messages.h"
#include "origins.h"
#include "saved_nodes.h"
#include "windows.h"

enum { REPLAYED = 0, BAD_FILE = 3, NO_DEVICE = 4 }; /* as repack's exit codes */
enum { MOST_RUNS = 8 };                             /* a race need not go wrong at once */
enum { MOST_TENSORS = MOST_WINDOW_NODES * (2 * GGML_SOURCES + 2), TYPE_LIMIT = 256 };

typedef struct {
    const Ggml *ggml;
    void *libggml; /* which has the list of devices */
    GgufContext *file;
    GgmlContext *bytes;
    const SavedTensor *saved;
    size_t count;
    GgmlContext *contexts[2]; /* of the other tensors, and of the weights */
    GgmlTensor *tensors[MOST_TENSORS];
    TensorMap given_weights;
} Replay;

/* ---- The file ---- */

static size_t length_of(const Replay *replay, const char *key, int type) {
    const Ggml *ggml = replay->ggml;
    const int64_t id = ggml->gguf_find_key(replay->file, key);
    const bool fits = id >= 0 && ggml->gguf_get_kv_type(replay->file, id) == GGUF_ARRAY &&
                      ggml->gguf_get_arr_type(replay->file, id) == type;
    return fits ? ggml->gguf_get_arr_n(replay->file, id) : 0;
}

static const char *text_at(const Replay *replay, const char *key, size_t index) {
    return replay->ggml->gguf_get_arr_str(replay->file, replay->ggml->gguf_find_key(replay->file, key), index);
}

static bool has_keys(Replay *replay) {
    const size_t count = replay->count = length_of(replay, SAVED_NAMES, GGUF_STRING);
    return count && count <= MOST_TENSORS && length_of(replay, SAVED_OPERATIONS, GGUF_STRING) == count &&
           length_of(replay, SAVED_FIELDS, GGUF_I64) == count * SAVED_WORDS &&
           length_of(replay, SAVED_PLACES, GGUF_STRING) == 2 &&
           length_of(replay, SAVED_DIGEST, GGUF_U8) == DIGEST_BYTES;
}

static bool open_file(Replay *replay, const char *path) {
    const Ggml *ggml = replay->ggml;
    /* The keys alone come first, in case it is a whole model. */
    replay->file = ggml->gguf_init_from_file(path, (GgufOptions){.no_alloc = true});
    if (!replay->file || !has_keys(replay)) return false;
    ggml->gguf_free(replay->file);
    replay->file = ggml->gguf_init_from_file(path, (GgufOptions){.tensors = &replay->bytes});
    if (!replay->file || !has_keys(replay)) return false;
    replay->saved = ggml->gguf_get_arr_data(replay->file, ggml->gguf_find_key(replay->file, SAVED_FIELDS));
    const void *recorded = ggml->gguf_get_arr_data(replay->file, ggml->gguf_find_key(replay->file, SAVED_DIGEST));
    return memcmp(recorded, saved_digest(ggml, replay->file, replay->bytes).bytes, DIGEST_BYTES) == 0;
}

static const GgmlTensor *bytes_of(const Replay *replay, size_t index) {
    return saved_bytes(replay->ggml, replay->bytes, index);
}

/* ---- The tensors ---- */

/* -1 if this ggml has none of that name. It does not say how many it has, but these two have each been the last. */
static int find_operation(const Replay *replay, const char *name) {
    const char *last = dlsym(replay->libggml, "ggml_glu") ? "GLU" : "OPT_STEP_ADAMW";
    for (int op = 0;; op++) {
        if (strcmp(replay->ggml->ggml_op_name(op), name) == 0) return op;
        if (strcmp(replay->ggml->ggml_op_name(op), last) == 0) return -1;
    }
}

static bool is_well_formed(const Replay *replay, const SavedTensor *saved, int64_t index) {
    if (saved->viewed >= index || saved->type < 0 || saved->type >= TYPE_LIMIT) return false;
    for (int i = 0; i < GGML_SOURCES; i++) {
        if (saved->sources[i] >= index) return false;
    }
    for (int axis = 0; axis < GGML_AXES; axis++) {
        if (saved->ne[axis] < 0 || saved->nb[axis] < 0) return false;
    }
    return replay->ggml->ggml_validate_row_data((int)saved->type, saved, 0); /* ggml's only test of a type's number */
}

static bool fits_its_memory(const Replay *replay, const GgmlTensor *tensor, size_t index) {
    const size_t size = replay->ggml->ggml_nbytes(tensor);
    if (tensor->view_src) {
        const size_t room = replay->ggml->ggml_nbytes(tensor->view_src);
        return !tensor->view_src->view_src && tensor->view_offs <= room && size <= room - tensor->view_offs;
    }
    if (replay->saved[index].contents == NO_BYTES || !size) return true;
    return bytes_of(replay, index) && replay->ggml->ggml_nbytes(bytes_of(replay, index)) == size;
}

static bool make_tensor(Replay *replay, size_t index) {
    const SavedTensor *saved = &replay->saved[index];
    const int op = find_operation(replay, text_at(replay, SAVED_OPERATIONS, index));
    if (op < 0 || !is_well_formed(replay, saved, (int64_t)index)) return false;
    const int64_t *ne = saved->ne;
    GgmlContext *context = replay->contexts[saved->contents == WITH_WEIGHTS];
    GgmlTensor *tensor = replay->ggml->ggml_new_tensor_4d(context, (int)saved->type, ne[0], ne[1], ne[2], ne[3]);
    tensor->op = op;
    tensor->flags = saved->is_result ? GGML_IS_OUTPUT : 0;
    tensor->view_src = saved->viewed >= 0 ? replay->tensors[saved->viewed] : NULL;
    tensor->view_offs = (size_t)saved->view_offset;
    snprintf(tensor->name, sizeof tensor->name, "%s", text_at(replay, SAVED_NAMES, index));
    for (int axis = 0; axis < GGML_AXES; axis++) tensor->nb[axis] = (size_t)saved->nb[axis];
    for (int i = 0; i < GGML_OP_WORDS; i++) tensor->op_params[i] = (int32_t)saved->op_params[i];
    for (int i = 0; i < GGML_SOURCES; i++)
        tensor->src[i] = saved->sources[i] >= 0 ? replay->tensors[saved->sources[i]] : NULL;
    replay->tensors[index] = tensor;
    return operation_of(replay->ggml, tensor) != OP_CUSTOM && fits_its_memory(replay, tensor, index);
}

/* NULL if the file's tensors make no graph in this ggml. */
static GgmlGraph *make_graph(Replay *replay) {
    const Ggml *ggml = replay->ggml;
    const size_t size =
        replay->count * ggml->ggml_tensor_overhead() + ggml->ggml_graph_overhead_custom(replay->count, false);
    for (int i = 0; i < 2; i++)
        replay->contexts[i] = ggml->ggml_init((GgmlContextOptions){.size = size, .no_alloc = true});
    GgmlGraph *graph = ggml->ggml_new_graph_custom(replay->contexts[0], replay->count, false);
    for (size_t i = 0; i < replay->count; i++) {
        if (!make_tensor(replay, i)) return NULL;
        ggml->ggml_build_forward_expand(graph, replay->tensors[i]);
    }
    return graph;
}

/* ---- The device ---- */

static void *symbol(const Replay *replay, const char *name, void *pointer) {
    void *address = dlsym(replay->libggml, name);
    return memcpy(pointer, (const void *)&address, sizeof address);
}

/* Says which there are, if it returns NULL. */
static GgmlDevice *find_device(const Replay *replay, const char *name) {
    size_t (*count)(void) = NULL;
    GgmlDevice *(*device_at)(size_t) = NULL;
    symbol(replay, "ggml_backend_dev_count", (void *)&count);
    symbol(replay, "ggml_backend_dev_get", (void *)&device_at);
    char names[PATH_BYTES] = "";
    for (size_t i = 0; i < count(); i++) {
        const char *known = replay->ggml->ggml_backend_dev_name(device_at(i));
        if (strcmp(known, name) == 0) return device_at(i);
        append(names, sizeof names, "%s%s", i ? ", " : "", known);
    }
    say("this ggml has no device %s; give --device one of its own: %s", name, *names ? names : "it has none");
    return NULL;
}

/* The CPU has further buffer types, which rearrange weights. */
static GgmlBufferType *buffer_type_for_weights(const Replay *replay, GgmlDevice *device) {
    const Ggml *ggml = replay->ggml;
    GgmlBufferType **(*further_types)(GgmlDevice *) = NULL;
    void *address = ggml->ggml_backend_reg_get_proc_address(ggml->ggml_backend_dev_backend_reg(device),
                                                            "ggml_backend_dev_get_extra_bufts");
    memcpy((void *)&further_types, (const void *)&address, sizeof address);
    for (GgmlBufferType **type = further_types ? further_types(device) : NULL; type && *type; type++) {
        if (strcmp(ggml->ggml_backend_buft_name(*type), text_at(replay, SAVED_PLACES, 1)) == 0) return *type;
    }
    return ggml->ggml_backend_dev_buffer_type(device);
}

/* Returns false if the device lacks the memory. */
static bool allocate_tensors(const Replay *replay, GgmlContext *context, GgmlBufferType *type, int usage) {
    const Ggml *ggml = replay->ggml;
    if (!ggml->ggml_get_first_tensor(context)) return true;
    GgmlBuffer *buffer = ggml->ggml_backend_alloc_ctx_tensors_from_buft(context, type);
    if (!buffer) return false;
    ggml->ggml_backend_buffer_set_usage(buffer, usage);
    if (usage == GGML_FOR_COMPUTING) ggml->ggml_backend_buffer_clear(buffer, 0);
    return true;
}

static bool upload(Replay *replay, GgmlDevice *device) {
    const Ggml *ggml = replay->ggml;
    if (!allocate_tensors(replay, replay->contexts[1], buffer_type_for_weights(replay, device), GGML_FOR_WEIGHTS) ||
        !allocate_tensors(replay, replay->contexts[0], ggml->ggml_backend_dev_buffer_type(device), GGML_FOR_COMPUTING))
        return false;
    for (size_t i = 0; i < replay->count; i++) {
        GgmlTensor *tensor = replay->tensors[i];
        if (replay->saved[i].contents == NO_BYTES || tensor->view_src || !ggml->ggml_nbytes(tensor)) continue;
        void *bytes = bytes_of(replay, i)->data;
        ggml->ggml_backend_tensor_set(tensor, bytes, 0, ggml->ggml_nbytes(tensor));
        if (replay->saved[i].contents == WITH_WEIGHTS) map_set(&replay->given_weights, tensor, bytes);
    }
    return true;
}

static int check_on(Replay *replay, GgmlGraph *nodes, GgmlDevice *device, GgmlDevice *cpu) {
    const Ggml *ggml = replay->ggml;
    const char *name = ggml->ggml_backend_dev_name(device);
    GgmlBackend *backend = ggml->ggml_backend_dev_init(device, NULL);
    if (!backend || !upload(replay, device)) {
        say("%s cannot be started, or lacks the memory for these nodes", name);
        return NO_DEVICE;
    }
    const TensorMap no_copies = {0};
    CheckedGraph graph = graph_begin(ggml, nodes, ggml->ggml_backend_dev_init(cpu, NULL), &no_copies);
    graph.given_weights = &replay->given_weights;
    graph.is_thorough = true;
    int first = graph.node_count;
    for (int i = graph.node_count - 1; i >= 0; i--) {
        const GgmlTensor *node = node_at(&graph, i);
        if (!is_computed(&graph, node)) continue;
        first = i;
        if (ggml->ggml_backend_supports_op(backend, node)) continue;
        say("%s does not take this %s; choose another --device", name, ggml->ggml_op_desc(node));
        return NO_DEVICE;
    }
    if (first == graph.node_count || graph.node_count - first > MOST_WINDOW_NODES) return BAD_FILE;

    while (findings.graphs < MOST_RUNS && !findings.kind_count && !graph.has_failed) {
        findings.checked_graphs = ++findings.graphs;
        Window *window = window_open(&graph, backend, first, graph.node_count - 1);
        compute_nodes(&graph, backend, first, graph.node_count - 1);
        window_judge_fusion(window);
        journal_undo(ggml, &window->journal);
        window_free(window);
        finish_origins(&graph);
    }
    graph_end(&graph);
    publish_findings();
    return REPLAYED;
}

/* For a process that ends afterwards. `backends` is the folder of ggml's modules, and may be NULL. Without `device`, it
 * takes the one on which the nodes failed. It says why if it returns NO_DEVICE. */
HOOK int repack_replay(const char *path, const char *libggml, const char *backends, const char *device) {
    static Replay replay;
    findings.is_replay = true;
    replay.libggml = dlopen(libggml, RTLD_NOW | RTLD_GLOBAL);
    if (!replay.libggml) {
        say("%s", dlerror());
        return NO_DEVICE;
    }
    const Library *library = library_of(dlsym(replay.libggml, "ggml_nbytes"));
    if (!library_is_known(library, true)) return NO_DEVICE;
    replay.ggml = &library->ggml;
    GgmlGraph *graph = open_file(&replay, path) ? make_graph(&replay) : NULL;
    if (!graph) return BAD_FILE;

    void (*load_backends)(const char *) = NULL;
    symbol(&replay, "ggml_backend_load_all_from_path", (void *)&load_backends);
    load_backends(backends);
    GgmlDevice *chosen = find_device(&replay, device ? device : text_at(&replay, SAVED_PLACES, 0));
    GgmlDevice *cpu = chosen ? find_device(&replay, "CPU") : NULL;
    return cpu ? check_on(&replay, graph, chosen, cpu) : NO_DEVICE;
}
