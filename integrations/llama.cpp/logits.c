// Runs a model through llama.cpp's library, and writes logits that can be compared bit for bit.
//
//   cc logits.c -o logits -I$FOLDER/llama.cpp/include -I$FOLDER/llama.cpp/ggml/include
//       -L$FOLDER/build/bin -Wl,-rpath,$FOLDER/build/bin -lllama -lggml
//   ./logits [-t THREADS] [-g LAYERS] [-l LOAD_MODE] [-nHczf] [-k KEY=FLOAT] MODEL [OUT]
//
// -g is llama.cpp's -ngl, -n its --repack 0, -H its --no-host, -c its --check-tensors, -z its --lazy-mode on, -f its
// --flash-attn off, and -k its --override-kv.
// It decodes one token, a batch, and one more token, since those take different kernels.
// Without OUT it only loads. It prints, as JSON, the seconds to the first token or else of the load, and Linux's counts
// of its memory.

#define _POSIX_C_SOURCE 200809L

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include <llama.h>

enum { CONTEXT = 256, BATCH = 23 };  // a batch that leaves rows over in every kernel's tiles

static void require(bool condition, const char *cause) {
    if (condition) return;
    fprintf(stderr, "error: %s\n", cause);
    exit(1);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

// A line of /proc/self/status in bytes, or 0 if there is none.
static long long memory(const char *label) {
    FILE *status = fopen("/proc/self/status", "r");
    char line[256];
    long long kib = 0;
    while (status && fgets(line, sizeof line, status)) {
        if (strncmp(line, label, strlen(label)) == 0) kib = atoll(line + strlen(label));
    }
    if (status) fclose(status);
    return kib * 1024;
}

// getrusage's peak would count the parent's pages too, from before the exec.
static void print_figures(double seconds) {
    printf("{\"seconds\": %.4f, \"anonymous_bytes\": %lld, \"file_bytes\": %lld, \"peak_bytes\": %lld}\n", seconds,
           memory("RssAnon:"), memory("RssFile:"), memory("VmHWM:"));
}

static void decode(struct llama_context *context, llama_pos first, int count, FILE *out) {
    const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
    struct llama_batch_ext *batch = llama_batch_ext_init(context);
    for (llama_pos position = first; position < first + count; position++) {
        const int32_t index = llama_batch_ext_add_token(batch, 0, (504 + 793 * position) % vocabulary);
        require(index >= 0 && llama_batch_ext_set_pos(batch, index, &position) &&
                    llama_batch_ext_set_output_logits(batch, index, true),
                "cannot make a batch");
    }
    require(llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch) == 0, "cannot decode");
    for (int index = 0; index < count; index++)
        fwrite(llama_get_logits_ith(context, index), sizeof(float), (size_t)vocabulary, out);
    llama_batch_ext_free(batch);
}

// The list of overrides that has only the one in `setting`.
static const struct llama_model_kv_override *override(const char *setting) {
    static struct llama_model_kv_override list[2] = {{.tag = LLAMA_KV_OVERRIDE_TYPE_FLOAT}};
    require(sscanf(setting, "%127[^=]=%lf", list[0].key, &list[0].val_f64) == 2, "-k takes KEY=FLOAT");
    return list;
}

int main(int argc, char **argv) {
    const char *usage = "usage: logits [-t THREADS] [-g LAYERS] [-l LOAD_MODE] [-nHczf] [-k KEY=FLOAT] MODEL [OUT]";
    struct llama_model_params loading = llama_model_default_params();
    struct llama_context_params running = llama_context_default_params();
    running.n_ctx = CONTEXT;
    running.n_batch = running.n_ubatch = BATCH;
    running.n_threads = running.n_threads_batch = 1;
    for (int option; (option = getopt(argc, argv, "t:g:l:nHczfk:")) != -1;) {
        switch (option) {
        case 't': running.n_threads = running.n_threads_batch = atoi(optarg); break;
        case 'g': loading.n_gpu_layers = atoi(optarg); break;
        case 'l': loading.load_mode = llama_load_mode_from_str(optarg); break;
        case 'n': loading.use_extra_bufts = false; break;
        case 'H': loading.no_host = true; break;
        case 'c': loading.check_tensors = true; break;
        case 'z': loading.lazy_mode = LLAMA_LAZY_MODE_ON; break;
        case 'f': running.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED; break;
        case 'k': loading.kv_overrides = override(optarg); break;
        default: require(false, usage);
        }
    }
    require(argc - optind == 1 || argc - optind == 2, usage);
    const char *out_path = argv[optind + 1];
    FILE *out = out_path ? fopen(out_path, "wb") : NULL;
    require(out || !out_path, "cannot create OUT");

    ggml_backend_load_all();
    const double start = now();
    struct llama_model *model = llama_model_load_from_file(argv[optind], loading);
    require(model, "cannot load the model");
    if (out) {
        struct llama_context *context = llama_init_from_model(model, running);
        require(context, "cannot make a context");
        decode(context, 0, 1, out);
        const double seconds = now() - start;
        decode(context, 1, BATCH, out);
        decode(context, 1 + BATCH, 1, out);
        require(!ferror(out) && fclose(out) == 0, "cannot write OUT");
        print_figures(seconds);
        llama_free(context);
    } else {
        print_figures(now() - start);
    }
    llama_model_free(model);
    return 0;
}
