/* repack-runner: serves the matrix products of a ggml build to `repack --runtime`, over stdin and stdout.
 *
 *   cc -O2 runner.c -L$GGML/lib -Wl,-rpath,$GGML/lib -lggml -lggml-base -o runner
 *
 * Usage: runner [--no-repack] [--threads N] [--backends FOLDER]
 *
 * It needs no header of ggml's. repack's docs/reference/runtime.md describes the options, and
 * docs/internals/protocols.md the protocol.
 */
#include "products.h"

enum { LIST = 1, DESCRIBE, OPEN, STAGE, PLACE, UPLOAD, ROUTE, PREPARE, COMPUTE, READ, UPLOAD_PLANES, SHOW };

static const char *library_path, *backends_folder;
static bool has_started;

/* ggml starts only now, so that the host hears why if it cannot. */
static Outcome list_devices(void) {
    if (!has_started && start_ggml(library_path, backends_folder) == END_SESSION) return END_SESSION;
    has_started = true;
    return reply(DONE, ggml.ggml_backend_dev_count(), 0);
}

static Outcome handle_call(const Request *request) {
    Call call;
    if (!weights.uploaded) return refuse("no weights are loaded");
    if (!read_call(request->length, &call)) return refuse("the request is malformed");
    return request->kind == ROUTE ? name_device_for(&call) : prepare(&call, request->fields[0]);
}

static Outcome handle_request(const Request *request) {
    const uint64_t *field = request->fields;
    if (request->kind > LIST && !has_started) return refuse("the devices were not listed");
    if (request->kind > OPEN && !chosen_device) return refuse("no device is open");
    switch (request->kind) {
    case LIST: return list_devices();
    case DESCRIBE: return describe(field[0]);
    case OPEN: return open_device(field[0]);
    case STAGE: return stage(field[0], field[1], request->length);
    case PLACE: drop_prepared(); return place(field[0], field[1], field[2], field[3], request->length);
    case UPLOAD: return upload();
    case UPLOAD_PLANES: return upload_planes(request->length);
    case SHOW: return show_weights();
    case ROUTE:
    case PREPARE: return handle_call(request);
    case COMPUTE: return compute(field[0]);
    case READ: return read_staged(field[0], field[1]);
    default: return refuse("the request is unknown");
    }
}

/* Returns the positive number that the word spells, or 0. */
static int positive(const char *word) {
    char *end = NULL;
    const long number = strtol(word, &end, 10);
    return !*end && number > 0 && is_count((uint64_t)number) ? (int)number : 0;
}

static bool set_option(const char *name, const char *value) {
    if (strcmp(name, "--threads") == 0) {
        thread_count = positive(value);
        return thread_count > 0;
    }
    if (strcmp(name, "--shared") == 0) { /* this and --library are repack's own, for the runner that it ships */
        staged.shared = positive(value);
        return staged.shared > 0;
    }
    if (strcmp(name, "--library") == 0) {
        library_path = value;
    } else if (strcmp(name, "--backends") == 0) {
        backends_folder = value;
    } else {
        return false;
    }
    return true;
}

static bool parse_options(int count, char **words) {
    for (int i = 1; i < count; i++) {
        if (strcmp(words[i], "--no-repack") == 0) {
            may_repack = false;
        } else if (i + 1 < count && set_option(words[i], words[i + 1])) {
            i++;
        } else {
            return false;
        }
    }
    return true;
}

int main(int argc, char **argv) {
    if (!parse_options(argc, argv)) {
        fputs("usage: runner [--no-repack] [--threads N] [--backends FOLDER], started by repack --runtime\n", stderr);
        return 2;
    }
    return run_session();
}
