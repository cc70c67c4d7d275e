#include "verdict.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "messages.h"
#include "remedies.h"
#include "rpk_plan.h"
#include "settings.h"

static const char *const CAUSE_NAMES[] = {
    [IN_FILE] = "file",           [IN_CONVERSION] = "conversion", [IN_PRODUCT] = "product",
    [IN_OPERATION] = "operation", [IN_FUSION] = "fusion",         [IN_OVERFLOW] = "overflow",
};

static long judged_of(const Tally *tally) { return tally->outcomes[RIGHT] + tally->outcomes[WRONG]; }

static long unchecked_of(const Tally *tally) {
    return tally->outcomes[ON_ITS_REFERENCE] + tally->outcomes[NO_REFERENCE] + tally->outcomes[SPOILT_INPUTS];
}

static const char *plural(long count) { return count == 1 ? "" : "s"; }

/* ---- What was checked ---- */

static void write_backends(FILE *out) {
    for (size_t i = 0; i < findings.tally_count; i++) {
        size_t first = 0;
        while (strcmp(findings.tallies[first].backend, findings.tallies[i].backend) != 0) first++;
        if (first == i) fprintf(out, "%s%s", i ? " and " : "", findings.tallies[i].backend);
    }
}

static void write_count(FILE *out, long count, const char *one, const char *several, bool *is_first) {
    if (!count) return;
    fprintf(out, "%s %ld %s", *is_first ? ":" : ",", count, count == 1 ? one : several);
    *is_first = false;
}

/* Returns how many nodes were judged. */
static long write_checked(FILE *out) {
    long by_kind[OP_OTHER + 1] = {0};
    long all = 0;
    for (size_t i = 0; i < findings.tally_count; i++) {
        by_kind[findings.tallies[i].kind] += judged_of(&findings.tallies[i]);
        all += judged_of(&findings.tallies[i]);
    }
    if (!findings.tally_count) return 0;
    const long products = by_kind[OP_PRODUCT] + by_kind[OP_EXPERT_PRODUCT];
    const long others = all - products - by_kind[OP_LOOKUP] - by_kind[OP_ATTENTION] - by_kind[OP_NOTHING];
    if (findings.is_replay)
        fprintf(out, "replayed %ld time%s on ", findings.graphs, plural(findings.graphs));
    else
        fprintf(out, "checked %ld of %ld graph%s on ", findings.checked_graphs, findings.graphs,
                plural(findings.graphs));
    write_backends(out);
    bool is_first = true;
    write_count(out, products, "product", "products", &is_first);
    write_count(out, by_kind[OP_LOOKUP], "lookup", "lookups", &is_first);
    write_count(out, by_kind[OP_ATTENTION], "flash attention", "flash attentions", &is_first);
    write_count(out, others, "other operation", "other operations", &is_first);
    write_count(out, by_kind[OP_NOTHING], "copy between backends", "copies between backends", &is_first);
    write_count(out, findings.groups, "group that could be fused", "groups that could be fused", &is_first);
    fputc('\n', out);
    return all + findings.groups;
}

static void write_unchecked(FILE *out, Outcome reason, const char *because) {
    enum { MOST_NAMES = 6 };
    char names[PHRASE_BYTES] = "";
    long count = 0;
    int kinds = 0;
    for (size_t i = 0; i < findings.tally_count; i++) {
        const Tally *tally = &findings.tallies[i];
        if (!tally->outcomes[reason]) continue;
        count += tally->outcomes[reason];
        if (++kinds <= MOST_NAMES) append(names, sizeof names, "%s%s", *names ? ", " : "", tally->operation);
    }
    if (kinds > MOST_NAMES) append(names, sizeof names, " and %d more", kinds - MOST_NAMES);
    if (count) fprintf(out, "not checked: %ld operation%s (%s) %s\n", count, plural(count), names, because);
}

static void write_gaps(FILE *out) {
    write_unchecked(out, ON_ITS_REFERENCE, "on the CPU backend, which is their only reference");
    write_unchecked(out, NO_REFERENCE, "without a reference");
    write_unchecked(out, SPOILT_INPUTS, "with inputs that were already NaN, infinite or out of range");
    if (findings.diverged_graphs && !findings.kind_count)
        fprintf(
            out,
            "not checked: the real run of %ld graph%s, whose outputs differ from the checked ones by up to %.2g%%\n",
            findings.diverged_graphs, plural(findings.diverged_graphs), 100 * findings.largest_drift);
}

/* ---- Faults ---- */

static void write_fault(FILE *out, const FaultKind *kind) {
    const Fault *fault = &kind->first;
    const Judgement *judgement = &fault->judgement;
    fprintf(out, "FAILED %s: %s (%s%s%s) on %s; %s; %s: %s", CAUSE_NAMES[judgement->cause], fault->node,
            fault->operation, *fault->weights ? " with " : "", fault->weights, fault->backend, fault->types,
            fault->shapes, judgement->detail);
    if (isfinite(judgement->error)) fprintf(out, "; the error is %.3g%%", 100 * judgement->error);
    fputc('\n', out);
    if (findings.is_replay) return;

    if (kind->count > 1) {
        fprintf(out, "  %ld nodes failed like this", kind->count);
        if (kind->least_tokens && judgement->cause != IN_FILE) {
            fprintf(out, ", with %" PRId64, kind->least_tokens);
            if (kind->most_tokens > kind->least_tokens) fprintf(out, " to %" PRId64, kind->most_tokens);
            fprintf(out, " token%s", plural((long)kind->most_tokens));
        }
        fputc('\n', out);
    }
    char remedy[REMEDY_BYTES];
    find_remedy(kind, remedy);
    if (*remedy) fprintf(out, "  to avoid it, %s %s\n", *remedy == '-' ? "add" : "set", remedy);
    if (*fault->saved) {
        char *path = quoted(fault->saved);
        make_printable(path);
        fprintf(out, "  to see it without the model: repack replay %s --runtime FOLDER\n", path);
        free(path);
    }
}

static void write_cause(FILE *out, const Fault *fault) {
    const char *backend = fault->backend;
    switch (fault->judgement.cause) {
    case IN_FILE:
        fprintf(out, "the file. Fetch it again; repack verify %s --checksums-only lists its damage", fault->file);
        return;
    case IN_CONVERSION:
        fprintf(out, "the conversion of the weights: %s holds other bytes than the file", backend);
        return;
    case IN_PRODUCT:
        fprintf(out, "a product: %s multiplies wrongly%s", backend,
                fault->is_repacked ? ", or has rearranged the weights wrongly" : "");
        return;
    case IN_FUSION:
        fprintf(
            out, "fusion: %s gives other results for %s", backend,
            fault->is_of_whole_graph ? "the whole graph than for its parts" : "these nodes together than one by one");
        return;
    case IN_OVERFLOW:
        fprintf(out, "an overflow: this model's values are too large for %s on %s", fault->operation, backend);
        return;
    default:
        if (fault->is_inherited)
            fputs("NaN or an infinity from the program's input, or from a graph that was not checked", out);
        else if (fault->is_in_the_values)
            fprintf(out, "an operation: %s has no finite result for the values that it gets", fault->operation);
        else
            fprintf(out, "an operation: %s is wrong on %s", fault->operation, backend);
    }
}

/* That the whole graph differs says the least, so it comes after the faults of nodes. */
static const FaultKind *kind_at(size_t place) {
    for (int is_of_whole_graph = 0;; is_of_whole_graph++) {
        for (size_t i = 0; i < findings.kind_count; i++) {
            if (findings.kinds[i].first.is_of_whole_graph == is_of_whole_graph && place-- == 0)
                return &findings.kinds[i];
        }
    }
}

static void write_pass(FILE *out) {
    bool has_gaps = findings.checked_graphs < findings.graphs || findings.diverged_graphs;
    bool has_device = false;
    for (size_t i = 0; i < findings.tally_count; i++) {
        has_gaps = has_gaps || unchecked_of(&findings.tallies[i]);
        has_device = has_device || strcmp(findings.tallies[i].backend, "CPU") != 0;
    }
    fputs(has_gaps ? "OK: all that was checked was computed rightly." : "OK: this run was computed rightly.", out);
    fprintf(out,
            " If its output is wrong, look at the model, its chat template, the sampling%s llama.cpp's graph for it%s.",
            has_gaps ? "," : " and", has_gaps ? " and what was not checked" : "");
    /* The check waits for each graph, and comes between two that a backend would have taken for the same. */
    if (has_device)
        fputs(" If it is wrong only without the check, the backend has a race or replays a stale graph.", out);
    fputc('\n', out);
}

void write_verdict(FILE *out) {
    const long judged = write_checked(out);
    write_gaps(out);
    for (size_t i = 0; i < findings.kind_count; i++) write_fault(out, kind_at(i));
    if (findings.further_faults) fprintf(out, "%ld more nodes failed in other ways\n", findings.further_faults);
    if (findings.kind_count) {
        fputs(findings.kind_count > 1 ? "FAILED: the first cause is " : "FAILED: the cause is ", out);
        write_cause(out, &kind_at(0)->first);
        fputs(".\n", out);
    } else if (!judged) {
        fputs("nothing was checked\n", out);
    } else if (findings.is_replay) {
        fputs("OK: the fault does not show here.\n", out);
    } else {
        write_pass(out);
    }
}

/* ---- JSON ---- */

static void write_text(FILE *out, const char *name, const char *text) {
    fprintf(out, "\"%s\": ", name);
    if (*text)
        rpk_write_json_string(out, text);
    else
        fputs("null", out);
    fputs(", ", out);
}

static void write_fault_object(FILE *out, const FaultKind *kind) {
    const Fault *fault = &kind->first;
    char remedy[REMEDY_BYTES];
    find_remedy(kind, remedy);
    fputc('{', out);
    write_text(out, "cause", CAUSE_NAMES[fault->judgement.cause]);
    write_text(out, "node", fault->node);
    write_text(out, "operation", fault->operation);
    write_text(out, "backend", fault->backend);
    write_text(out, "weights", fault->weights);
    write_text(out, "types", fault->types);
    write_text(out, "shapes", fault->shapes);
    write_text(out, "detail", fault->judgement.detail);
    write_text(out, "remedy", remedy);
    write_text(out, "saved", fault->saved);
    if (isfinite(fault->judgement.error))
        fprintf(out, "\"error\": %.6g, ", fault->judgement.error);
    else
        fputs("\"error\": null, ", out);
    fprintf(out, "\"count\": %ld, \"least_tokens\": %" PRId64 ", \"most_tokens\": %" PRId64 "}", kind->count,
            kind->least_tokens, kind->most_tokens);
}

static void write_tally_object(FILE *out, const Tally *tally) {
    const long *outcomes = tally->outcomes;
    fputc('{', out);
    write_text(out, "backend", tally->backend);
    write_text(out, "operation", tally->operation);
    fprintf(out, "\"right\": %ld, \"wrong\": %ld, \"not_checked\": %ld, \"closest\": %.3g}", outcomes[RIGHT],
            outcomes[WRONG], unchecked_of(tally), tally->closest);
}

void write_report(FILE *out, const char *verdict) {
    fputc('{', out);
    write_text(out, "verdict", verdict);
    fprintf(out, "\"graphs\": %ld, \"checked_graphs\": %ld, \"diverged_graphs\": %ld, \"groups\": %ld, \"faults\": [",
            findings.graphs, findings.checked_graphs, findings.diverged_graphs, findings.groups);
    for (size_t i = 0; i < findings.kind_count; i++) {
        if (i) fputs(", ", out);
        write_fault_object(out, kind_at(i));
    }
    fputs("], \"operations\": [", out);
    for (size_t i = 0; i < findings.tally_count; i++) {
        if (i) fputs(", ", out);
        write_tally_object(out, &findings.tallies[i]);
    }
    fputs("]}\n", out);
}
