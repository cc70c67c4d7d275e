/* later_loader MODEL WAY BUFFER: stands in for a later llama.cpp, whose loader brings one matrix to its tensor in
 * another WAY. It prints the matrix's product with a vector. BUFFER is "host" or "repack".
 *
 * Link it with -rdynamic, so that its loader is known by its name. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <ggml-alloc.h>
#include <ggml-cpu.h>
#include <gguf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* The start of ggml's private struct of a device, as far as this program's own needs it. */
struct ggml_backend_device {
    void *name, *description, *memory;
    enum ggml_backend_dev_type (*type)(ggml_backend_dev_t);
    void *properties, *start, *buffer_type, *host_buffer_type;
    ggml_backend_buffer_t (*buffer_from_host)(ggml_backend_dev_t, void *, size_t, size_t);
};

static const char *way;
static char *pinned; /* what the device saw of the memory that it was given */

static bool is(const char *name) { return strcmp(way, name) == 0; }

static enum ggml_backend_dev_type gpu_type(ggml_backend_dev_t device) {
    (void)device;
    return GGML_BACKEND_DEVICE_TYPE_GPU;
}

static ggml_backend_buffer_t pin(ggml_backend_dev_t device, void *start, size_t size, size_t largest) {
    (void)device;
    (void)largest;
    pinned = memcpy(malloc(size), start, size);
    return ggml_backend_cpu_buffer_from_ptr(start, size);
}

static struct ggml_context *new_context(void) { return ggml_init((struct ggml_init_params){1 << 20, NULL, true}); }

static ggml_backend_buffer_type_t buffer_type_called(const char *name) {
    if (strcmp(name, "host") == 0) return ggml_backend_cpu_buffer_type();
    ggml_backend_dev_get_extra_bufts_t extra_types =
        ggml_backend_reg_get_proc_address(ggml_backend_cpu_reg(), "ggml_backend_dev_get_extra_bufts");
    return extra_types(ggml_backend_reg_dev_get(ggml_backend_cpu_reg(), 0))[0];
}

static void upload(struct ggml_tensor *matrix, const char *bytes) {
    const size_t size = ggml_nbytes(matrix);
    if (is("in-parts")) {
        ggml_backend_t backend = ggml_backend_cpu_init();
        ggml_backend_tensor_set_async(backend, matrix, bytes, 0, size / 2);
        ggml_backend_tensor_set_async(backend, matrix, bytes + size / 2, size / 2, size - size / 2);
    } else if (is("changed")) {
        char *changed = memcpy(malloc(size), bytes, size);
        changed[size - 1] ^= 1;
        ggml_backend_tensor_set(matrix, changed, 0, size);
        free(changed);
    } else if (is("unseen") || is("unseen-and-header-kept")) {
        memcpy(matrix->data, bytes, size);
    } else if (is("unseen-and-changed")) {
        memcpy(matrix->data, bytes, size);
        ((char *)matrix->data)[size - 1] ^= 1;
    } else {
        ggml_backend_tensor_set(matrix, bytes, 0, size);
    }
}

struct ggml_tensor *llama_model_load_from_file(const char *path, const char *buffer_type) {
    const char *name = "blk.0.attn_q.weight";
    struct ggml_context *described;
    struct gguf_context *header = gguf_init_from_file(path, (struct gguf_init_params){true, &described});
    if (!header) exit(1);
    const size_t offset = gguf_get_data_offset(header) + gguf_get_tensor_offset(header, gguf_find_tensor(header, name));
    const int file = open(path, O_RDONLY);
    char *bytes = (char *)mmap(NULL, (size_t)lseek(file, 0, SEEK_END), PROT_READ, MAP_SHARED, file, 0) + offset;
    if (is("header-freed-early")) gguf_free(header);

    struct ggml_context *context = new_context();
    struct ggml_tensor *matrix = ggml_dup_tensor(context, ggml_get_tensor(described, name));
    ggml_set_name(matrix, is("renamed") ? "blk.0.attn_qkv.weight" : name);
    if (is("pinned")) {
        struct ggml_backend_device device = {.type = gpu_type, .buffer_from_host = pin};
        const size_t size = ggml_nbytes(matrix);
        ggml_backend_tensor_alloc(ggml_backend_dev_buffer_from_host_ptr(&device, bytes, size, size), matrix, bytes);
    } else if (is("pointed-at")) {
        matrix->buffer = ggml_backend_cpu_buffer_from_ptr(bytes, ggml_nbytes(matrix));
        matrix->data = bytes;
    } else if (!is("lazy")) {
        ggml_backend_alloc_ctx_tensors_from_buft(context, buffer_type_called(buffer_type));
        upload(matrix, bytes);
    }
    if (!is("header-freed-early") && !is("unseen-and-header-kept")) gguf_free(header);

    if (is("lazy")) {
        ggml_backend_alloc_ctx_tensors_from_buft(context, buffer_type_called(buffer_type));
        upload(matrix, bytes);
    }
    if (pinned) matrix->data = pinned;
    return matrix;
}

int main(int argc, char **argv) {
    if (argc != 4) return 2;
    way = argv[2];
    struct ggml_tensor *matrix = llama_model_load_from_file(argv[1], argv[3]);

    struct ggml_context *context = new_context();
    struct ggml_tensor *x = ggml_new_tensor_1d(context, GGML_TYPE_F32, matrix->ne[0]);
    struct ggml_tensor *y = ggml_mul_mat(context, matrix, x);
    ggml_backend_t backend = ggml_backend_cpu_init();
    ggml_backend_alloc_ctx_tensors(context, backend);
    for (int64_t i = 0; i < x->ne[0]; i++) ((float *)x->data)[i] = (float)(i % 7) - 3;
    struct ggml_cgraph *graph = ggml_new_graph(context);
    ggml_build_forward_expand(graph, y);
    ggml_backend_graph_compute(backend, graph);
    for (int64_t i = 0; i < y->ne[0]; i++) printf("%a\n", ((float *)y->data)[i]);
    return 0;
}
