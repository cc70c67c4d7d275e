/* The functions of ggml's that this library stands in for, once it is preloaded. docs/internals/preloading.md says how
 * they work together. Outside the loading of a model, each passes its call on. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <unistd.h>

#include "guards.h"
#include "messages.h"
#include "outcome.h"
#include "pages.h"
#include "rpk_plan.h"
#include "schedulers.h"
#include "settings.h"
#include "source_header.h"
#include "weights.h"

#define CALLERS_LIBRARY library_of(__builtin_return_address(0))
#define CALLERS_GGML (&CALLERS_LIBRARY->ggml)

static _Thread_local Load *open_load;
static _Thread_local bool is_reading_header;
static _Thread_local bool closed_container_unloaded; /* as llama.cpp does when it wants only the vocabulary */

/* ---- Headers ---- */

static GgufContext *read_own_header(const Library *library, File file, GgufOptions options) {
    if (file.path) return library->ggml.gguf_init_from_file(file.path, options);
    return library->gguf_init_from_file_ptr ? library->gguf_init_from_file_ptr(file.stream, options) : NULL;
}

static Opening open_if_container(File file, Container *container) {
    *container = (Container){0};
    if (!file.path) {
        const bool is_whole_file = file.stream && ftello(file.stream) == 0;
        return is_whole_file ? container_open(container, fileno(file.stream), NULL) : NOT_A_CONTAINER;
    }
    struct stat status; /* first, since opening a pipe would disturb its writer */
    const bool is_regular = stat(file.path, &status) == 0 && S_ISREG(status.st_mode);
    const int descriptor = is_regular ? open(file.path, O_RDONLY | O_CLOEXEC) : -1;
    if (descriptor < 0) return NOT_A_CONTAINER;
    const Opening opening = container_open(container, descriptor, file.path);
    close(descriptor);
    return opening;
}

/* Says why not, if it returns false. */
static bool may_read(const Container *container, Loader loader, GgufOptions options) {
    if (open_load)
        say("%s is a container, which holds a whole model, and cannot be given with other files", container->name);
    else if (options.tensors && (loader == NO_LOADER || !options.no_alloc))
        say("%s is a container, which can only be run as a model. An adapter, a projector and the input of a tool must "
            "be a GGUF: repack restore %s",
            container->name, container->quoted_name);
    else
        return true;
    return false;
}

static bool watches_every_load(void) { return rpk_plan_path() || is_checking(); }

static void begin_load(const Library *library, GgufContext *header, const Container *container) {
    open_load = load_begin(library, header, container);
    open_load->is_watched = container->contents || watches_every_load();
    open_load->is_checked = is_checking();
    if (container->contents) open_load->earlier_mappings = shared_mappings(container, NULL).count;
    closed_container_unloaded = false;
}

static GgufContext *read_container(const Library *library, Container *container, Loader loader, GgufOptions options) {
    const bool is_allowed = may_read(container, loader, options) && library_is_known(library, is_checking());
    GgufContext *header = is_allowed ? read_source_header(&library->ggml, container, options) : NULL;
    if (header && options.tensors)
        begin_load(library, header, container);
    else
        container_close(container);
    return header;
}

static GgufContext *read_gguf(const Library *library, File file, Loader loader, GgufOptions options) {
    if (open_load && open_load->container.contents) {
        say("%s is a container, which holds a whole model, and cannot be given with other files",
            open_load->container.name);
        return NULL;
    }
    const bool begins_load = loader == STOCK_LOADER && !open_load && options.tensors;
    if (begins_load && watches_every_load() && !library_is_known(library, is_checking())) return NULL;
    GgufContext *header = read_own_header(library, file, options);
    if (header && begins_load) begin_load(library, header, &(Container){0});
    return header;
}

static GgufContext *read_either(const Library *library, File file, GgufOptions options) {
    const Loader loader = loader_on_the_stack();
    if (loader == PATCHED_LOADER) return read_own_header(library, file, options);
    Container container;
    const Opening opening = open_if_container(file, &container);
    if (opening == REFUSED) return NULL;
    GgufContext *header = opening == OPENED ? read_container(library, &container, loader, options)
                                            : read_gguf(library, file, loader, options);
    if (!header || !options.tensors || !open_load || !open_load->is_watched) return header;
    GgufFile *mapped = opening == OPENED || !is_checking() ? NULL : gguf_file_map(&library->ggml, file, header);
    load_add_file(open_load, *options.tensors, mapped);
    return header;
}

static GgufContext *read_header(const Library *library, File file, GgufOptions options) {
    if (is_reading_header) return read_own_header(library, file, options); /* one of the two hooks calls the other */
    is_reading_header = true;
    GgufContext *header = read_either(library, file, options);
    is_reading_header = false;
    return header;
}

HOOK GgufContext *gguf_init_from_file(const char *path, GgufOptions options) {
    return read_header(CALLERS_LIBRARY, (File){.path = path}, options);
}

HOOK GgufContext *gguf_init_from_file_ptr(FILE *stream, GgufOptions options) {
    return read_header(CALLERS_LIBRARY, (File){.stream = stream}, options);
}

HOOK size_t gguf_get_tensor_offset(const GgufContext *header, int64_t index) {
    const Ggml *ggml = CALLERS_GGML;
    if (!is_source_header(ggml, header)) return ggml->gguf_get_tensor_offset(header, index);
    if (!open_load || open_load->header != header)
        stop("this program would read the tensors of a container, which can only be run as a model. Give it the GGUF, "
             "which repack restore makes");
    const rpk_tensor *stored = rpk_tensor_at(open_load->container.contents, (size_t)index);
    if (!stored) return ggml->gguf_get_tensor_offset(header, index); /* which aborts */
    /* The loader adds the data's offset again. The source's header is the shorter, so this is not negative. */
    return (size_t)shown_offset(stored) - ggml->gguf_get_data_offset(header);
}

HOOK void gguf_free(GgufContext *header) {
    const Ggml *ggml = CALLERS_GGML;
    Load *load = open_load;
    if (load && load->header == header) {
        open_load = NULL;
        if (load->is_watched) {
            weights_finish(load);
            report_outcome(load);
        }
        closed_container_unloaded = load->container.contents && !load->has_started;
        load_end(load);
    }
    ggml->gguf_free(header);
}

/* ---- Contexts ---- */

static bool is_loaders_call(void) {
    return open_load && open_load->is_watched && !open_load->is_in_ggml && !is_reading_header;
}

HOOK GgmlContext *ggml_init(GgmlContextOptions options) {
    GgmlContext *context = CALLERS_GGML->ggml_init(options);
    if (context && is_loaders_call()) load_add_context(open_load, context);
    return context;
}

HOOK void ggml_free(GgmlContext *context) {
    loads_forget_context(context);
    CALLERS_GGML->ggml_free(context);
}

/* ---- Weights ---- */

/* The load whose loader made this call, or NULL. The caller must `leave` it. */
static Load *enter(void) {
    if (closed_container_unloaded && loader_on_the_stack() != NO_LOADER)
        stop("this llama.cpp frees a model's header before it loads the tensors, which repack cannot follow. Upgrade "
             "repack, or run the GGUF, which repack restore makes");
    closed_container_unloaded = false;
    if (!is_loaders_call()) return NULL;
    open_load->is_in_ggml = true;
    return open_load;
}

static void leave(Load *load) {
    if (load) load->is_in_ggml = false;
}

HOOK GgmlBuffer *ggml_backend_alloc_ctx_tensors_from_buft(GgmlContext *context, GgmlBufferType *type) {
    Load *load = enter();
    GgmlBuffer *buffer = load ? weights_allocate(load, context, type)
                              : CALLERS_GGML->ggml_backend_alloc_ctx_tensors_from_buft(context, type);
    leave(load);
    return buffer;
}

HOOK GgmlBuffer *ggml_backend_dev_buffer_from_host_ptr(GgmlDevice *device, void *first, size_t size, size_t largest) {
    Load *load = enter();
    GgmlBuffer *buffer = load ? weights_buffer_from_host(load, device, first, size, largest)
                              : CALLERS_GGML->ggml_backend_dev_buffer_from_host_ptr(device, first, size, largest);
    leave(load);
    return buffer;
}

HOOK int ggml_backend_tensor_alloc(GgmlBuffer *buffer, GgmlTensor *tensor, void *address) {
    Load *load = enter();
    const int status = load ? weights_point_at(load, buffer, tensor, address)
                            : CALLERS_GGML->ggml_backend_tensor_alloc(buffer, tensor, address);
    leave(load);
    return status;
}

HOOK void ggml_backend_tensor_set(GgmlTensor *tensor, const void *data, size_t offset, size_t size) {
    Load *load = enter();
    if (!load || !weights_take_upload(load, tensor, data, offset, size))
        CALLERS_GGML->ggml_backend_tensor_set(tensor, data, offset, size);
    leave(load);
}

HOOK void ggml_backend_tensor_set_async(GgmlBackend *backend, GgmlTensor *tensor, const void *data, size_t offset,
                                        size_t size) {
    Load *load = enter();
    if (!load || !weights_take_upload(load, tensor, data, offset, size))
        CALLERS_GGML->ggml_backend_tensor_set_async(backend, tensor, data, offset, size);
    leave(load);
}

HOOK bool ggml_validate_row_data(int type, const void *data, size_t size) {
    return validate_blocks(CALLERS_GGML, type, data, size);
}

/* ---- Their use ---- */

HOOK void ggml_backend_tensor_get(const GgmlTensor *tensor, void *data, size_t offset, size_t size) {
    Load *load = enter();
    if (load) weights_finish_one(load, tensor);
    guard_tensor(tensor);
    CALLERS_GGML->ggml_backend_tensor_get(tensor, data, offset, size);
    leave(load);
}

static void before_computing(const Ggml *ggml, GgmlGraph *graph) {
    Load *load = enter();
    if (load) weights_finish(load);
    leave(load);
    guard_graph(ggml, graph);
}

HOOK int ggml_backend_graph_compute(GgmlBackend *backend, GgmlGraph *graph) {
    const Ggml *ggml = CALLERS_GGML;
    before_computing(ggml, graph);
    return ggml->ggml_backend_graph_compute(backend, graph);
}

static int compute_scheduled(const Library *library, GgmlScheduler *scheduler, GgmlGraph *graph) {
    before_computing(&library->ggml, graph);
    if (is_checking()) return scheduler_compute(library, scheduler, graph);
    return library->ggml.ggml_backend_sched_graph_compute_async(scheduler, graph);
}

HOOK int ggml_backend_sched_graph_compute_async(GgmlScheduler *scheduler, GgmlGraph *graph) {
    return compute_scheduled(CALLERS_LIBRARY, scheduler, graph);
}

/* ggml's own makes the same two calls, but perhaps not through this library. */
HOOK int ggml_backend_sched_graph_compute(GgmlScheduler *scheduler, GgmlGraph *graph) {
    const Library *library = CALLERS_LIBRARY;
    const int status = compute_scheduled(library, scheduler, graph);
    library->ggml.ggml_backend_sched_synchronize(scheduler);
    return status;
}

/* ---- What a check must know of a scheduler ---- */

HOOK bool ggml_backend_sched_alloc_graph(GgmlScheduler *scheduler, GgmlGraph *graph) {
    const Library *library = CALLERS_LIBRARY;
    if (is_checking()) return scheduler_allocate(library, scheduler, graph);
    return library->ggml.ggml_backend_sched_alloc_graph(scheduler, graph);
}

HOOK void ggml_backend_sched_set_eval_callback(GgmlScheduler *scheduler, GgmlNodeCallback callback, void *argument) {
    if (is_checking()) scheduler_note_callback(scheduler, callback, argument);
    CALLERS_GGML->ggml_backend_sched_set_eval_callback(scheduler, callback, argument);
}

HOOK void ggml_backend_sched_free(GgmlScheduler *scheduler) {
    if (is_checking()) scheduler_forget(scheduler);
    CALLERS_GGML->ggml_backend_sched_free(scheduler);
}
