/* conversation MODEL OUT [rpc=ENDPOINT] STEP...: writes the logits after each turn, which it runs in batches of 16.
 * A step is the number of tokens in a turn, or "shift", which drops the first four as a full context would. */
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#pragma GCC diagnostic ignored "-Wdeprecated-declarations" /* older versions have only these functions */

enum { BATCH = 16, DROPPED = 4, CONTEXT = 256 };

static void require(bool condition, const char *cause) {
    if (condition) return;
    fprintf(stderr, "error: %s\n", cause);
    exit(2);
}

static void take_turn(struct llama_context *context, int count, FILE *out) {
    static int so_far;
    const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
    llama_token tokens[CONTEXT];
    require(count > 0 && count <= CONTEXT, "there is no such step");
    for (int i = 0; i < count; i++) tokens[i] = (504 + 793 * so_far++) % vocabulary;
    require(llama_decode(context, llama_batch_get_one(tokens, count)) == 0, "cannot decode");
    fwrite(llama_get_logits_ith(context, -1), sizeof(float), (size_t)vocabulary, out);
}

static void shift(llama_memory_t memory) {
    llama_memory_seq_rm(memory, 0, 0, DROPPED);
    llama_memory_seq_add(memory, 0, DROPPED, -1, -DROPPED);
}

int main(int argc, char **argv) {
    require(argc > 3, "give MODEL, OUT and some steps");
    char **step = argv + 3;
    ggml_backend_load_all();
    if (strncmp(*step, "rpc=", 4) == 0) {
        ggml_backend_reg_t (*add_server)(const char *) =
            ggml_backend_reg_get_proc_address(ggml_backend_reg_by_name("RPC"), "ggml_backend_rpc_add_server");
        ggml_backend_register(add_server(*step++ + 4));
    }
    struct llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    struct llama_context_params options = llama_context_default_params();
    options.n_ctx = CONTEXT;
    options.n_ubatch = BATCH;
    options.n_threads = options.n_threads_batch = 1;
    struct llama_context *context = model ? llama_init_from_model(model, options) : NULL;
    FILE *out = fopen(argv[2], "wb");
    require(context && out, "cannot load the model, or create OUT");

    for (; *step; step++) {
        if (strcmp(*step, "shift") == 0)
            shift(llama_get_memory(context));
        else
            take_turn(context, (int)strtol(*step, NULL, 10), out);
    }
    llama_free(context);
    llama_model_free(model);
    return fclose(out) ? 2 : 0;
}
