/* prompt MODEL OUT [SETTING=VALUE]...: runs a prompt and some more tokens, and writes the logits. For `run --check`.
 *
 *   tokens=N     of each sequence's prompt          more=N       tokens that follow it, one at a time
 *   sequences=N  in one batch                       layers=N     on the GPU, as -ngl
 *   flash=0      as -fa off                         cache=TYPE   ggml's number for the type of the keys and values
 *   rpc=ENDPOINT adds that server as a device       cpu=PATTERN  keeps these weights on the CPU, as -ot
 *   repack=0     as --no-repack                     offload=0    as --no-op-offload
 *   watch=1      counts the nodes in a callback     end=HOW      wait for a signal, or call _exit
 *   exit=N       the exit code                      threads=N    of the CPU
 *   tokenizer=0  ignores the model's                shift=N      drops the first tokens after the prompt */
#define _POSIX_C_SOURCE 200809L
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#pragma GCC diagnostic ignored "-Wdeprecated-declarations" /* older versions have only these functions */

static char **settings;

static void require(bool condition, const char *cause) {
    if (condition) return;
    fprintf(stderr, "error: %s\n", cause);
    exit(2);
}

static const char *text_of(const char *name) {
    for (char **setting = settings; *setting; setting++) {
        if (strncmp(*setting, name, strlen(name)) == 0 && (*setting)[strlen(name)] == '=')
            return *setting + strlen(name) + 1;
    }
    return NULL;
}

static int number_of(const char *name, int otherwise) {
    return text_of(name) ? (int)strtol(text_of(name), NULL, 10) : otherwise;
}

static bool count_node(struct ggml_tensor *node, bool asks, void *count) {
    (void)node;
    *(long *)count += !asks;
    return true;
}

static void log_trouble(enum ggml_log_level level, const char *text, void *unused) {
    (void)unused;
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

static struct llama_model *load(const char *path) {
    ggml_backend_load_all();
    if (text_of("rpc")) {
        ggml_backend_reg_t (*add_server)(const char *) =
            ggml_backend_reg_get_proc_address(ggml_backend_reg_by_name("RPC"), "ggml_backend_rpc_add_server");
        ggml_backend_reg_t server = add_server(text_of("rpc"));
        require(server, "cannot reach the server");
        ggml_backend_register(server);
    }
    const struct llama_model_tensor_buft_override overrides[] = {{text_of("cpu"), ggml_backend_cpu_buffer_type()}, {0}};
    struct llama_model_params options = llama_model_default_params();
    options.n_gpu_layers = number_of("layers", 999);
    options.use_extra_bufts = number_of("repack", 1);
    options.tensor_buft_overrides = text_of("cpu") ? overrides : NULL;
    /* It feeds token ids, and older versions do not know the tokenizer of test-llama-archs. */
    const struct llama_model_kv_override keys[] = {
        {.tag = LLAMA_KV_OVERRIDE_TYPE_STR, .key = "tokenizer.ggml.model", .val_str = "no_vocab"}, {0}};
    options.kv_overrides = number_of("tokenizer", 1) ? NULL : keys;
    return llama_model_load_from_file(path, options);
}

static void decode(struct llama_context *context, int first, int count, FILE *out) {
    const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
    const int sequences = number_of("sequences", 1);
    struct llama_batch batch = llama_batch_init(count * sequences, 0, 1);
    for (int i = 0; i < count * sequences; i++) {
        batch.token[i] = (504 + 793 * (first + i)) % vocabulary;
        batch.pos[i] = first + i % count;
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = i / count;
        batch.logits[i] = (int8_t)(i % count == count - 1);
    }
    batch.n_tokens = count * sequences;
    require(llama_decode(context, batch) == 0, "cannot decode");
    const float *logits = llama_get_logits_ith(context, -1);
    require(logits, "there are no logits");
    fwrite(logits, sizeof(float), (size_t)vocabulary, out);
    llama_batch_free(batch);
}

static void end_as_asked(void) {
    if (!text_of("end")) return;
    puts("done");
    fflush(NULL);
    if (strcmp(text_of("end"), "_exit") == 0) _exit(number_of("exit", 0));
    for (;;) pause();
}

int main(int argc, char **argv) {
    require(argc > 2, "give MODEL and OUT");
    settings = argv + 3;
    llama_log_set(log_trouble, NULL);
    FILE *out = fopen(argv[2], "wb");
    struct llama_model *model = load(argv[1]);
    require(out && model, "cannot load the model, or create OUT");

    const int tokens = number_of("tokens", 23);
    const int more = number_of("more", 2);
    long nodes = 0;
    struct llama_context_params options = llama_context_default_params();
    options.n_seq_max = (uint32_t)number_of("sequences", 1);
    options.n_ctx = (uint32_t)((tokens + more) / 256 + 1) * 256 * options.n_seq_max;
    options.n_threads = options.n_threads_batch = number_of("threads", 1);
    options.flash_attn_type = number_of("flash", 1) ? LLAMA_FLASH_ATTN_TYPE_AUTO : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    options.type_k = options.type_v = (enum ggml_type)number_of("cache", GGML_TYPE_F16);
    options.op_offload = number_of("offload", 1);
    options.cb_eval = number_of("watch", 0) ? count_node : NULL;
    options.cb_eval_user_data = &nodes;
    struct llama_context *context = llama_init_from_model(model, options);
    require(context, "cannot make a context");

    decode(context, 0, tokens, out);
    const int dropped = number_of("shift", 0);
    if (dropped) {
        llama_memory_seq_rm(llama_get_memory(context), 0, 0, dropped);
        llama_memory_seq_add(llama_get_memory(context), 0, dropped, -1, -dropped);
    }
    for (int i = 0; i < more; i++) decode(context, tokens - dropped + i, 1, out);
    if (options.cb_eval) printf("%ld nodes\n", nodes);
    end_as_asked();
    llama_free(context);
    llama_model_free(model);
    return fclose(out) ? 2 : number_of("exit", 0);
}
