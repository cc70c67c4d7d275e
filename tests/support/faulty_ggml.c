/* Faults of a ggml build, for the runner to be linked with. The linker's --wrap sends its calls through here.
 *
 *   FLIP_IN_UPLOAD=B   the lowest bit of byte B of the weights changes on its way in
 *   UNSIGNED_SCALES=1  no fault: an nvfp4 scale with its top bit set, which is invalid, counts as zero
 *   WRONG_AT_N=N       with that many tokens, the last result is too large by 1
 *   WRONG_FROM_TOKEN=T, WRONG_WITH_PRECISION=1, WRONG_IF_PERMUTED=1, WRONG_IF_COPIED=1, WRONG_LOOKUP=1, WRONG_ON=NAME
 *                      the same with more tokens than T, if the graph sets a precision, and so on
 *   COMPUTES_NOTHING=1 every result is zero
 *   BF16_IF_ASKED=1    no fault: results are rounded to bf16 for prompts, if the graph sets a precision
 *   FIRST_SEQUENCE=1   only the first sequence of a matrix's activations gets results
 *   F16_RESULTS=1      results beyond 65,504 are infinite
 *   OVERRUN_AT_N=N     it writes three floats past the result's end
 *   STRAY_ROWS=1       for one token, a bank with short rows writes them in fours, over the next pick's first
 *   ONLY_TENSOR=NAME, ONLY_TYPE=NAME   the faults above spare the others
 *   ACTS_AS_A_GPU=1    no fault: the CPU calls itself a GPU, which takes the host's products from 32 tokens on
 *   HIDES_PLANES=1     no fault: a patched build acts as a stock one
 *   CRASH_AT_N=N, HANG_AT_N=N, DECLINE_AT_N=N
 *   DECLINE_TYPE=NAME  no product of that type is supported
 *   TAKES_PLANES=1     no fault: it takes q8_0 as the planes of `soa`, as a patched llama.cpp may
 *   FLIP_IN_PLANE=B    the lowest bit of byte B of the plane q changes on its way in
 *   REFUSES_PLANES=1
 */
#include "../../integrations/llama.cpp/overlay/ggml/include/ggml-planes.h"

#include <ggml-backend.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void __real_ggml_backend_tensor_set(struct ggml_tensor *, const void *, size_t, size_t);
enum ggml_status __real_ggml_backend_graph_compute(ggml_backend_t, struct ggml_cgraph *);
bool __real_ggml_backend_dev_supports_op(ggml_backend_dev_t, const struct ggml_tensor *);
bool __real_ggml_backend_dev_offload_op(ggml_backend_dev_t, const struct ggml_tensor *);
enum ggml_backend_dev_type __real_ggml_backend_dev_type(ggml_backend_dev_t);
bool __real_ggml_backend_buft_is_host(ggml_backend_buffer_type_t);
void *__real_ggml_backend_reg_get_proc_address(ggml_backend_reg_t, const char *);

static int64_t tokens_of(const struct ggml_tensor *product) {
    return product->ne[product->op == GGML_OP_MUL_MAT_ID ? 2 : 1];
}

static bool applies(const char *fault, const struct ggml_tensor *product) {
    return getenv(fault) && product->op != GGML_OP_GET_ROWS && atoll(getenv(fault)) == tokens_of(product);
}

static bool names(const char *setting, const char *name) { return getenv(setting) && !strcmp(getenv(setting), name); }

static bool is_spared(const struct ggml_tensor *weights) {
    return (getenv("ONLY_TENSOR") && !names("ONLY_TENSOR", weights->name)) ||
           (getenv("ONLY_TYPE") && !names("ONLY_TYPE", ggml_type_name(weights->type)));
}

static bool spoils_last_result(ggml_backend_t backend, const struct ggml_tensor *product) {
    if (product->op == GGML_OP_GET_ROWS) return getenv("WRONG_LOOKUP");
    const bool is_copied = ggml_backend_buffer_get_usage(product->src[0]->buffer) == GGML_BACKEND_BUFFER_USAGE_COMPUTE;
    return applies("WRONG_AT_N", product) || names("WRONG_ON", ggml_backend_name(backend)) ||
           (getenv("WRONG_FROM_TOKEN") && tokens_of(product) > atoll(getenv("WRONG_FROM_TOKEN"))) ||
           (getenv("WRONG_WITH_PRECISION") && product->op_params[0]) ||
           (getenv("WRONG_IF_PERMUTED") && ggml_is_permuted(product->src[1])) ||
           (getenv("WRONG_IF_COPIED") && is_copied);
}

static void spoil(ggml_backend_t backend, struct ggml_tensor *product) {
    float *y = product->data;
    const int64_t count = ggml_nelements(product), rows = product->ne[0], first_sequence = rows * product->ne[1];
    if (spoils_last_result(backend, product)) y[count - 1] += 1;
    if (getenv("COMPUTES_NOTHING")) memset(y, 0, ggml_nbytes(product));
    for (int64_t i = 0; getenv("BF16_IF_ASKED") && product->op_params[0] && tokens_of(product) > 8 && i < count; i++) {
        y[i] = ggml_bf16_to_fp32(ggml_fp32_to_bf16(y[i]));
    }
    if (applies("OVERRUN_AT_N", product)) memset(y + count, 0, 3 * sizeof *y);
    if (getenv("FIRST_SEQUENCE") && product->op == GGML_OP_MUL_MAT && product->src[0]->ne[2] == 1)
        memset(y + first_sequence, 0, (size_t)(count - first_sequence) * sizeof *y);
    for (int64_t i = 0; getenv("F16_RESULTS") && i < count; i++) {
        if (fabsf(y[i]) > 65504) y[i] *= INFINITY;
    }
    const bool is_short_bank = product->op == GGML_OP_MUL_MAT_ID && product->src[0]->ne[0] <= 512;
    if (getenv("STRAY_ROWS") && is_short_bank && tokens_of(product) == 1 && rows % 4 && count > rows) y[rows] = 0;
}

void __wrap_ggml_backend_tensor_set(struct ggml_tensor *tensor, const void *data, size_t offset, size_t size) {
    unsigned char *bytes = memcpy(malloc(size), data, size);
    const char *flipped = getenv("FLIP_IN_UPLOAD");
    if (flipped && ggml_is_quantized(tensor->type) && !is_spared(tensor)) bytes[atoll(flipped)] ^= 1;
    if (getenv("UNSIGNED_SCALES") && strcmp(ggml_type_name(tensor->type), "nvfp4") == 0) {
        enum { SCALES = 4, BLOCK = 36 };
        for (size_t i = 0; i < size; i++) {
            if (i % BLOCK < SCALES && bytes[i] & 0x80) bytes[i] = 0;
        }
    }
    __real_ggml_backend_tensor_set(tensor, bytes, offset, size);
    free(bytes);
}

enum ggml_status __wrap_ggml_backend_graph_compute(ggml_backend_t backend, struct ggml_cgraph *graph) {
    struct ggml_tensor *product = ggml_graph_node(graph, -1);
    if (applies("CRASH_AT_N", product)) GGML_ABORT("a planted crash");
    while (applies("HANG_AT_N", product)) sleep(1);
    const enum ggml_status status = __real_ggml_backend_graph_compute(backend, graph);
    if (!is_spared(product->src[0])) spoil(backend, product);
    return status;
}

static bool acts_as_a_gpu(void) { return getenv("ACTS_AS_A_GPU"); }

enum ggml_backend_dev_type __wrap_ggml_backend_dev_type(ggml_backend_dev_t device) {
    const enum ggml_backend_dev_type type = __real_ggml_backend_dev_type(device);
    return acts_as_a_gpu() && type == GGML_BACKEND_DEVICE_TYPE_CPU ? GGML_BACKEND_DEVICE_TYPE_GPU : type;
}

bool __wrap_ggml_backend_dev_offload_op(ggml_backend_dev_t device, const struct ggml_tensor *product) {
    return acts_as_a_gpu() ? tokens_of(product) >= 32 : __real_ggml_backend_dev_offload_op(device, product);
}

bool __wrap_ggml_backend_buft_is_host(ggml_backend_buffer_type_t type) {
    return !acts_as_a_gpu() && __real_ggml_backend_buft_is_host(type);
}

bool __wrap_ggml_backend_dev_supports_op(ggml_backend_dev_t device, const struct ggml_tensor *product) {
    const char *declined = getenv("DECLINE_TYPE");
    if (declined && product->src[0] && strcmp(declined, ggml_type_name(product->src[0]->type)) == 0) return false;
    return !applies("DECLINE_AT_N", product) && __real_ggml_backend_dev_supports_op(device, product);
}

static const char *family(ggml_backend_buffer_type_t type, const struct ggml_tensor *tensor) {
    (void)type;
    return tensor->type == GGML_TYPE_Q8_0 ? "soa" : NULL;
}

/* Joins the planes into blocks again, which is what this backend multiplies. */
static bool set_planes(struct ggml_tensor *tensor, const struct ggml_plane *planes, size_t count) {
    enum { SCALE = 2, CODES = 32, BLOCK = SCALE + CODES };
    if (getenv("REFUSES_PLANES")) return false;
    unsigned char *bytes = calloc(ggml_nbytes(tensor), 1);
    for (const struct ggml_plane *plane = planes; plane < planes + count; plane++) {
        const bool is_codes = strcmp(plane->name, "q") == 0;
        const size_t width = is_codes ? CODES : SCALE, start = is_codes ? SCALE : 0;
        const char *flipped = is_codes ? getenv("FLIP_IN_PLANE") : NULL;
        for (size_t i = 0; i < plane->size; i++) {
            const bool flips = flipped && (size_t)atoll(flipped) == i;
            bytes[i / width * BLOCK + start + i % width] = ((const unsigned char *)plane->data)[i] ^ flips;
        }
    }
    __real_ggml_backend_tensor_set(tensor, bytes, 0, ggml_nbytes(tensor));
    free(bytes);
    return true;
}

void *__wrap_ggml_backend_reg_get_proc_address(ggml_backend_reg_t registry, const char *name) {
    static struct ggml_planes_api api = {family, set_planes, NULL};
    if (getenv("TAKES_PLANES") && strcmp(name, GGML_PLANES_API_NAME) == 0) return &api;
    if (getenv("HIDES_PLANES") && strcmp(name, GGML_PLANES_API_NAME) == 0) return NULL;
    return __real_ggml_backend_reg_get_proc_address(registry, name);
}
