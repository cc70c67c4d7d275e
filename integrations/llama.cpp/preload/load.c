#define _GNU_SOURCE
#include "load.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "messages.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* for the list, and for what other threads read of a load */
static Load *loads;

Load *load_begin(const Library *library, GgufContext *header, const Container *container) {
    Load *load = allocate(1, sizeof *load);
    *load = (Load){.library = library, .ggml = &library->ggml, .header = header, .container = *container};
    if (container->contents && rpk_checks_weights()) load->digest_check = digest_check_begin(&load->container);
    pthread_mutex_lock(&lock);
    load->next = loads;
    loads = load;
    pthread_mutex_unlock(&lock);
    return load;
}

static bool is_needed(const Load *load) {
    if (load->header) return true;
    for (size_t i = 0; i < load->weight_count; i++) {
        const Weight *weight = &load->weights[i];
        if (weight->tensor && (weight->is_mapped || weight->awaits_bytes || load->is_checked)) return true;
    }
    return false;
}

static void remove_needless_loads(void) {
    for (Load **link = &loads; *link;) {
        Load *load = *link;
        if (is_needed(load)) {
            link = &load->next;
            continue;
        }
        *link = load->next;
        if (load->scratch) munmap(load->scratch, load->scratch_size);
        container_close(&load->container);
        gguf_files_unmap(load->files);
        free(load->is_rebuilt_there);
        free(load->contexts);
        free(load->weights);
        free(load);
    }
}

void load_end(Load *load) {
    digest_check_free(load->digest_check);
    load->digest_check = NULL;
    pthread_mutex_lock(&lock);
    load->header = NULL;
    remove_needless_loads();
    pthread_mutex_unlock(&lock);
}

static void add_context(Load *load, Context context) {
    pthread_mutex_lock(&lock);
    load->contexts = with_room(load->contexts, load->context_count, sizeof *load->contexts);
    load->contexts[load->context_count++] = context;
    pthread_mutex_unlock(&lock);
}

void load_add_context(Load *load, GgmlContext *context) { add_context(load, (Context){.context = context}); }

void load_add_file(Load *load, GgmlContext *tensors, GgufFile *file) {
    add_context(load, (Context){.context = tensors, .describes_file = true, .file = file});
    if (!file) return;
    file->next = load->files;
    load->files = file;
}

/* Returns the tensor of the weight's name that a GGUF's header describes, and notes where its bytes are. */
static const GgmlTensor *find_in_ggufs(const Load *load, Weight *weight) {
    const Ggml *ggml = load->ggml;
    for (size_t i = 0; i < load->context_count; i++) {
        const Context *header = &load->contexts[i];
        GgmlTensor *tensor = header->describes_file ? ggml->ggml_get_first_tensor(header->context) : NULL;
        for (size_t index = 0; tensor; tensor = ggml->ggml_get_next_tensor(header->context, tensor), index++) {
            if (strcmp(tensor->name, weight->tensor->name) != 0) continue;
            const size_t size = ggml->ggml_nbytes(tensor);
            weight->file = header->file;
            if (header->file && tensor->type == weight->tensor->type && size == ggml->ggml_nbytes(weight->tensor))
                weight->blocks = gguf_file_blocks(header->file, index, size);
            return tensor;
        }
    }
    return NULL;
}

static Weight new_weight(const Load *load, GgmlContext *context, GgmlTensor *tensor) {
    Weight weight = {.tensor = tensor, .context = context};
    const void *shape = NULL;
    if (load->container.contents) {
        weight.stored = rpk_find(load->container.contents, tensor->name);
        if (weight.stored) shape = weight.stored->shape;
    } else {
        const GgmlTensor *described = find_in_ggufs(load, &weight);
        if (described) shape = described->ne;
    }
    if (shape) {
        weight.placement.name = tensor->name;
        weight.placement.type = load->ggml->ggml_type_name(tensor->type);
        memcpy(weight.placement.shape, shape, sizeof weight.placement.shape);
    }
    return weight;
}

static GgmlTensor *next_unseen(const Ggml *ggml, const Context *context) {
    if (context->describes_file) return NULL;
    if (!context->last_seen) return ggml->ggml_get_first_tensor(context->context);
    return ggml->ggml_get_next_tensor(context->context, context->last_seen);
}

void load_find_weights(Load *load) {
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < load->context_count; i++) {
        Context *context = &load->contexts[i];
        for (GgmlTensor *tensor; (tensor = next_unseen(load->ggml, context)); context->last_seen = tensor) {
            load->weights = with_room(load->weights, load->weight_count, sizeof *load->weights);
            load->weights[load->weight_count++] = new_weight(load, context->context, tensor);
        }
    }
    pthread_mutex_unlock(&lock);
}

Weight *load_weight_of(Load *load, const GgmlTensor *tensor) {
    load_find_weights(load);
    for (size_t i = 0; i < load->weight_count; i++) {
        if (load->weights[i].tensor == tensor) return &load->weights[i];
    }
    return NULL;
}

void load_set_awaiting(Weight *weight, bool awaits_bytes) {
    pthread_mutex_lock(&lock);
    weight->awaits_bytes = awaits_bytes;
    pthread_mutex_unlock(&lock);
}

/* Returns whether the load had it. */
static bool forget_context(Load *load, const GgmlContext *context) {
    size_t index = 0;
    while (index < load->context_count && load->contexts[index].context != context) index++;
    if (index == load->context_count) return false;
    load->contexts[index] = load->contexts[--load->context_count];
    for (size_t i = 0; i < load->weight_count; i++) {
        if (load->weights[i].context == context) load->weights[i].tensor = NULL;
    }
    return true;
}

void loads_forget_context(const GgmlContext *context) {
    pthread_mutex_lock(&lock);
    Load *load = loads;
    while (load && !forget_context(load, context)) load = load->next;
    if (load) remove_needless_loads();
    pthread_mutex_unlock(&lock);
}

const Load *loads_find_weight(const GgmlTensor *tensor, Weight *found) {
    const Load *owner = NULL;
    pthread_mutex_lock(&lock);
    for (const Load *load = loads; load && !owner; load = load->next) {
        for (size_t i = 0; i < load->weight_count && !owner; i++) {
            if (load->weights[i].tensor != tensor) continue;
            *found = load->weights[i];
            owner = load;
        }
    }
    pthread_mutex_unlock(&lock);
    return owner;
}

bool loads_visit(bool (*visit)(const Load *, void *), void *argument) {
    pthread_mutex_lock(&lock);
    const Load *load = loads;
    while (load && !(load->container.contents && visit(load, argument))) load = load->next;
    pthread_mutex_unlock(&lock);
    return load != NULL;
}
