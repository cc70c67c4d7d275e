#include "findings.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdarg.h>

#include "ending.h"
#include "messages.h"

Findings findings;

void append(char *text, size_t size, const char *format, ...) {
    const size_t length = strlen(text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text + length, size - length, format, arguments); /* NOLINT(clang-analyzer-valist.Uninitialized) */
    va_end(arguments);
    make_printable(text + length);
}

static Tally *tally_for(const char *backend, const char *operation, Operation kind) {
    for (size_t i = 0; i < findings.tally_count; i++) {
        Tally *tally = &findings.tallies[i];
        if (strcmp(tally->operation, operation) == 0 && strncmp(tally->backend, backend, WORD_BYTES - 1) == 0)
            return tally;
    }
    findings.tallies = with_room(findings.tallies, findings.tally_count, sizeof *findings.tallies);
    Tally *tally = &findings.tallies[findings.tally_count++];
    *tally = (Tally){.kind = kind};
    append(tally->backend, WORD_BYTES, "%s", backend);
    append(tally->operation, WORD_BYTES, "%s", operation);
    return tally;
}

static const char *name_of(const Ggml *ggml, GgmlBackend *backend) {
    return ggml->ggml_backend_dev_name(ggml->ggml_backend_get_device(backend));
}

void count_node(const Ggml *ggml, GgmlBackend *backend, const char *operation, Operation kind,
                const Judgement *judgement) {
    Tally *tally = tally_for(name_of(ggml, backend), operation, kind);
    tally->outcomes[judgement->outcome]++;
    if (judgement->outcome == RIGHT && judgement->excess > tally->closest) tally->closest = judgement->excess;
}

/* ---- Describing a fault ---- */

static void describe_tensor(const Ggml *ggml, const GgmlTensor *tensor, const char *separator, Fault *fault) {
    append(fault->types, PHRASE_BYTES, "%s%s", separator, ggml->ggml_type_name(tensor->type));
    int axes = GGML_AXES;
    while (axes > 2 && tensor->ne[axes - 1] == 1) axes--;
    append(fault->shapes, PHRASE_BYTES, "%s", separator);
    for (int axis = 0; axis < axes; axis++)
        append(fault->shapes, PHRASE_BYTES, "%s%" PRId64, axis ? "x" : "", tensor->ne[axis]);
}

static void describe_weights(const CheckedGraph *graph, const GgmlTensor *tensor, Fault *fault) {
    FileWeight weight;
    if (*fault->weights || !file_weight_find(graph, tensor, &weight)) return;
    append(fault->weights, WORD_BYTES, "%s", weight.name);
    append(fault->file, PATH_BYTES, "%s", weight.file_name);
    fault->is_offloaded = original_of(graph, tensor) != tensor;
    fault->is_repacked = !is_readable(graph->ggml, tensor);
}

Fault fault_at(const CheckedGraph *graph, GgmlBackend *backend, const GgmlTensor *node, const Judgement *judgement) {
    const Ggml *ggml = graph->ggml;
    Fault fault = {.judgement = *judgement, .tokens = tokens_of(ggml, node), .kind = operation_of(ggml, node)};
    fault.is_on_cpu = is_cpu(ggml, backend);
    fault.writes_the_cache = is_lasting(ggml, node);
    append(fault.node, WORD_BYTES, "%s", *node->name ? node->name : "(unnamed)");
    append(fault.operation, PHRASE_BYTES, "%s", ggml->ggml_op_desc(node));
    append(fault.backend, WORD_BYTES, "%s", name_of(ggml, backend));
    GgmlRegistry *registry = ggml->ggml_backend_dev_backend_reg(ggml->ggml_backend_get_device(backend));
    append(fault.family, WORD_BYTES, "%s", registry ? ggml->ggml_backend_reg_name(registry) : "");
    for (int i = 0; i < GGML_SOURCES; i++) {
        if (!reads_source(ggml, node, i)) continue;
        describe_tensor(ggml, node->src[i], *fault.types ? ", " : "", &fault);
        describe_weights(graph, node->src[i], &fault);
    }
    describe_tensor(ggml, node, *fault.types ? " to " : "", &fault);
    for (char *letter = fault.types; *letter; letter++) *letter = (char)tolower((unsigned char)*letter);
    return fault;
}

/* ---- Kinds ---- */

static bool are_alike(const Fault *one, const Fault *other) {
    const Cause cause = one->judgement.cause;
    if (cause != other->judgement.cause) return false;
    if (cause == IN_FILE) return strcmp(one->file, other->file) == 0;
    return strcmp(one->operation, other->operation) == 0 && strcmp(one->backend, other->backend) == 0 &&
           strcmp(one->types, other->types) == 0;
}

static FaultKind *kind_of(const Fault *fault) {
    for (size_t i = 0; i < findings.kind_count; i++) {
        if (are_alike(&findings.kinds[i].first, fault)) return &findings.kinds[i];
    }
    return NULL;
}

bool is_new_fault(const Fault *fault) { return !kind_of(fault) && findings.kind_count < MOST_FAULT_KINDS; }

static bool has_choice(const char *pattern, const char *choice) {
    const size_t length = strlen(choice);
    for (const char *at = strstr(pattern, choice); at; at = strstr(at + 1, choice)) {
        if ((at == pattern || at[-1] == '|') && (at[length] == '|' || !at[length])) return true;
    }
    return false;
}

/* Adds the weights of that name in every layer. Other characters than these could mean something to a shell. */
static void add_to_pattern(char pattern[PATH_BYTES], const char *name) {
    int layer_prefix = 0;
    sscanf(name, "blk.%*[0-9].%n", &layer_prefix);
    char choice[WORD_BYTES + 1] = "";
    append(choice, sizeof choice, "%s%s", layer_prefix ? "" : "^", name + layer_prefix);
    for (char *character = choice + !layer_prefix; *character; character++) {
        if (!isalnum((unsigned char)*character) && *character != '_') *character = '.';
    }
    if (!has_choice(pattern, choice)) append(pattern, PATH_BYTES, "%s%s", *pattern ? "|" : "", choice);
}

void add_fault(const CheckedGraph *graph, const Fault *fault) {
    if (graph->has_failed) return;
    const bool is_new = is_new_fault(fault);
    if (is_new) findings.kinds[findings.kind_count++] = (FaultKind){.first = *fault, .least_tokens = fault->tokens};
    FaultKind *kind = kind_of(fault);
    findings.fault_count++;
    if (!kind) {
        findings.further_faults++;
        return;
    }
    kind->count++;
    if (fault->tokens < kind->least_tokens) kind->least_tokens = fault->tokens;
    if (fault->tokens > kind->most_tokens) kind->most_tokens = fault->tokens;
    if (*fault->weights) add_to_pattern(kind->pattern, fault->weights);
    if (is_new) publish_findings(); /* what follows a fault often crashes the program */
}

void suspect_fault(const CheckedGraph *graph, const Fault *fault) {
    const size_t kind_count = findings.kind_count;
    const long fault_count = findings.fault_count;
    if (!is_new_fault(fault)) return;
    add_fault(graph, fault);
    findings.kind_count = kind_count;
    findings.fault_count = fault_count;
}
