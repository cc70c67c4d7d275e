/* steps OUT STEP...: drives any version of llama.cpp's library through several models in one process. A STEP is
 *
 *   load=MODEL    loads one more model          free          frees the last one
 *   stream=MODEL  the same, from a FILE         run=N         appends the logits of model N to OUT
 *   vocab=MODEL   the same, without weights     lora=ADAPTER  gives the last one's next run an adapter
 *   cancel=MODEL  gives up halfway, as a user may            maps          prints the process's mappings
 *   rpc=ENDPOINT  loads the next models on that server
 *
 * `stream`, `lora` and `rpc` need llama.cpp 1.0, and -DWITH_1_0. */
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#pragma GCC diagnostic ignored "-Wdeprecated-declarations" /* older versions have only these functions */

enum { MOST_MODELS = 8, CONTEXT = 256, BATCH = 23 };

static struct llama_model *models[MOST_MODELS];
static int model_count;
static struct llama_adapter_lora *adapter;

static void require(bool condition, const char *cause) {
    if (condition) return;
    fprintf(stderr, "error: %s\n", cause);
    exit(1);
}

static void keep(struct llama_model *model) {
    require(model && model_count < MOST_MODELS, "cannot load the model");
    models[model_count++] = model;
}

/* A batch and then one token, since those take different kernels. */
static void run(struct llama_model *model, FILE *out) {
    struct llama_context_params options = llama_context_default_params();
    options.n_ctx = CONTEXT;
    options.n_threads = options.n_threads_batch = 1;
    struct llama_context *context = llama_init_from_model(model, options);
    require(context, "cannot make a context");
#ifdef WITH_1_0
    if (adapter) llama_set_adapters_lora(context, &adapter, 1, (float[]){1});
#endif
    adapter = NULL;
    const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    llama_token tokens[BATCH];
    for (int i = 0; i < BATCH; i++) tokens[i] = (504 + 793 * i) % vocabulary;
    for (int count = BATCH; count > 0; count /= BATCH) {
        require(llama_decode(context, llama_batch_get_one(tokens, count)) == 0, "cannot decode");
        fwrite(llama_get_logits_ith(context, -1), sizeof(float), (size_t)vocabulary, out);
    }
    llama_free(context);
}

static bool is_before_halfway(float progress, void *unused) {
    (void)unused;
    return progress < 0.5F;
}

static void print_mappings(void) {
    FILE *mappings = fopen("/proc/self/maps", "r");
    require(mappings, "cannot read the mappings");
    for (int character; (character = fgetc(mappings)) != EOF;) putchar(character);
    fclose(mappings);
}

#ifdef WITH_1_0
static void take_newer_step(const char *step, const char *value) {
    if (strcmp(step, "stream") == 0) {
        keep(llama_model_load_from_file_ptr(fopen(value, "rb"), llama_model_default_params()));
    } else if (strcmp(step, "lora") == 0) {
        adapter = llama_adapter_lora_init(models[model_count - 1], value);
        require(adapter, "cannot load the adapter");
    } else {
        ggml_backend_reg_t (*add_server)(const char *) =
            ggml_backend_reg_get_proc_address(ggml_backend_reg_by_name("RPC"), "ggml_backend_rpc_add_server");
        ggml_backend_register(add_server(value));
    }
}
#else
static void take_newer_step(const char *step, const char *value) { require(!step && !value, "there is no such step"); }
#endif

static void take_step(const char *step, const char *value, FILE *out) {
    struct llama_model_params options = llama_model_default_params();
    if (strcmp(step, "load") == 0 || strcmp(step, "vocab") == 0) {
        options.vocab_only = strcmp(step, "vocab") == 0;
        keep(llama_model_load_from_file(value, options));
    } else if (strcmp(step, "cancel") == 0) {
        options.progress_callback = is_before_halfway;
        require(!llama_model_load_from_file(value, options), "the load was not cancelled");
    } else if (strcmp(step, "free") == 0) {
        llama_model_free(models[--model_count]);
    } else if (strcmp(step, "run") == 0) {
        run(models[strtol(value, NULL, 10)], out);
    } else if (strcmp(step, "maps") == 0) {
        print_mappings();
    } else {
        take_newer_step(step, value);
    }
}

int main(int argc, char **argv) {
    FILE *out = argc > 1 ? fopen(argv[1], "wb") : NULL;
    require(out, "cannot create OUT");
    ggml_backend_load_all();
    for (int i = 2; i < argc; i++) {
        char *equals = strchr(argv[i], '=');
        if (equals) *equals = 0;
        take_step(argv[i], equals ? equals + 1 : "", out);
    }
    return fclose(out) != 0;
}
