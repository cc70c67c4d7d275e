// Multiplies by one tensor of a container as repack's library would, but without Python. repack's C library reads the
// header, and launches.json says what to launch. docs/reference/c-library.md has the command that compiles this, and
// docs/reference/kernels.md describes that file.
//
//   repack kernels MODEL.rpk -o DIR --launches
//   seq 576 | ./load [--time] MODEL.rpk DIR blk.0.attn_q.weight [EXPERT...]
//
// It reads rows of K numbers, and prints M for each. A bank also takes the experts that each token picked, and then
// prints M for each pick. With --time it prints the microseconds of one product instead.

#define _POSIX_C_SOURCE 200809L
#define CL_TARGET_OPENCL_VERSION 120

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include <CL/cl.h>
#include <rpk.h>

#include "json.h"

#define REQUIRE(condition, ...) ((condition) ? (void)0 : (fprintf(stderr, "error: " __VA_ARGS__), fail()))
#define EACH(member, array) for (const Json *member = (array)->first; member; member = member->next)  // NOLINT

enum { MOST_PLATFORMS = 16, MOST_DEVICES = 16, NAME_BYTES = 4096, PAGE = 4096 };
enum { PAST_THE_CACHE = 256 << 20, MOST_COPIES = 256, TIMED_PRODUCTS = 200 };

static cl_device_id device;
static cl_context context;
static cl_command_queue queue;

static _Noreturn void fail(void) {
    fputc('\n', stderr);
    exit(1);  // which releases everything
}

static void check(cl_int status, const char *doing) { REQUIRE(!status, "OpenCL gave %d while %s", status, doing); }

static void *zeroed(size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size);
    REQUIRE(memory, "out of memory");
    return memory;
}

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

// Files

static char *map_file(const char *path, size_t *size) {
    const int file = open(path, O_RDONLY);
    REQUIRE(file >= 0, "cannot open %s", path);
    *size = lseek(file, 0, SEEK_END);
    char *bytes = mmap(NULL, *size, PROT_READ, MAP_PRIVATE, file, 0);
    REQUIRE(bytes != MAP_FAILED, "cannot map %s", path);
    close(file);
    return bytes;
}

static char *read_text(const char *folder, const char *name) {
    char path[NAME_BYTES];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    REQUIRE(access(path, R_OK) == 0, "cannot open %s; `repack kernels --launches` writes it", path);
    size_t size;
    char *mapped = map_file(path, &size);
    char *text = memcpy(zeroed(size + 1, 1), mapped, size);
    munmap(mapped, size);
    return text;
}

static const Json *field(const Json *object, const char *key) {
    const Json *found = json_find(object, key);
    REQUIRE(found, "launches.json lacks a field \"%s\"", key);
    return found;
}

static const Json *element(const Json *array, uint64_t index) {
    const Json *found = json_at(array, index);
    REQUIRE(found, "launches.json has an array that is too short");
    return found;
}

static const char *text(const Json *object, const char *key) {
    const char *found = field(object, key)->text;
    REQUIRE(found, "launches.json has no text in \"%s\"", key);
    return found;
}

static uint64_t number(const Json *object, const char *key) { return field(object, key)->number; }

static size_t length(const Json *array) {
    size_t count = 0;
    EACH(member, array) count++;
    return count;
}

// The device and its memory

static void open_device(const char *wanted) {
    cl_platform_id platforms[MOST_PLATFORMS];
    cl_uint platform_count = 0, device_count = 0;
    clGetPlatformIDs(MOST_PLATFORMS, platforms, &platform_count);
    for (size_t p = 0; p < least(platform_count, MOST_PLATFORMS); p++) {
        cl_device_id devices[MOST_DEVICES];
        cl_uint count = 0;
        clGetDeviceIDs(platforms[p], CL_DEVICE_TYPE_ALL, MOST_DEVICES, devices, &count);
        device_count += count;
        for (size_t d = 0; !device && d < least(count, MOST_DEVICES); d++) {
            char name[NAME_BYTES] = "";
            clGetDeviceInfo(devices[d], CL_DEVICE_NAME, sizeof name, name, NULL);
            if (strstr(name, wanted)) device = devices[d];  // some drivers pad the name with spaces
        }
    }
    REQUIRE(device_count, "there is no OpenCL device; install a driver for the system, since repack's own is private");
    REQUIRE(device, "launches.json is for the device \"%s\", which is not here; export the kernels again", wanted);
    cl_int status;
    context = clCreateContext(NULL, 1, &device, NULL, NULL, &status);
    check(status, "making a context");
    queue = clCreateCommandQueue(context, device, 0, &status);
    check(status, "making a queue");
}

static bool shares_host_memory(void) {
    cl_bool answer = CL_FALSE;
    clGetDeviceInfo(device, CL_DEVICE_HOST_UNIFIED_MEMORY, sizeof answer, &answer, NULL);
    return answer;
}

static cl_mem new_buffer(cl_mem_flags flags, size_t size, void *data) {
    cl_int status;
    cl_mem buffer = clCreateBuffer(context, flags, size, data, &status);
    check(status, "making a buffer");
    return buffer;
}

// A device that shares the host's memory reads a whole plane in place. Any other gets a copy.
static cl_mem load_plane(const Json *plane, const rpk_tensor *tensor, char *file) {
    const rpk_plane *stored = tensor->planes, *end = stored + tensor->plane_count;
    while (stored < end && strcmp(stored->name, text(plane, "name")) != 0) stored++;
    const size_t offset = number(plane, "offset"), bytes = number(plane, "bytes");
    const size_t runs = number(plane, "runs"), stride = number(plane, "stride");
    const bool fits = stored < end && runs && offset + (runs - 1) * stride + bytes <= stored->size;
    REQUIRE(fits, "a plane of %s is not as launches.json describes it", tensor->name);
    char *start = file + stored->offset + offset;
    if (runs == 1 && offset % PAGE == 0 && bytes % 4 == 0 && shares_host_memory())
        return new_buffer(CL_MEM_READ_ONLY | CL_MEM_USE_HOST_PTR, bytes, start);
    const size_t whole_words = (runs * bytes + 3) / 4 * 4;
    char *joined = zeroed(whole_words, 1);
    for (size_t run = 0; run < runs; run++) memcpy(joined + run * bytes, start + run * stride, bytes);
    cl_mem buffer = new_buffer(CL_MEM_READ_ONLY | CL_MEM_COPY_HOST_PTR, whole_words, joined);
    free(joined);
    return buffer;
}

static cl_mem image_over(cl_mem plane) {
    size_t size;
    check(clGetMemObjectInfo(plane, CL_MEM_SIZE, sizeof size, &size, NULL), "asking for a size");
    const cl_image_format texel = {CL_R, CL_UNSIGNED_INT32};
    const cl_image_desc shape = {.image_type = CL_MEM_OBJECT_IMAGE1D_BUFFER, .image_width = size / 4, .buffer = plane};
    cl_int status;
    cl_mem image = clCreateImage(context, CL_MEM_READ_ONLY, &texel, &shape, NULL, &status);
    check(status, "making an image");
    return image;
}

// A call of the product

typedef struct {
    const char *name;
    cl_mem memory;
} Named;

typedef struct {
    size_t tokens, picks;  // the variables of the formulas
    const Json *range;     // of launches.json, for that many tokens
    Named *buffers;        // the operands and the scratch
    size_t buffer_count;
    cl_program *programs;  // one for each launch
} Call;

typedef struct {
    cl_kernel kernel;  // with its arguments set
    size_t groups[2], items, most_groups;
} Launch;

// NOLINTNEXTLINE(misc-no-recursion): a formula is no deeper than the JSON
static size_t evaluate(const Json *formula, const Call *call) {
    if (formula->text) return strcmp(formula->text, "N") == 0 ? call->tokens : call->picks;
    if (!formula->first) return formula->number;
    const char *sign = formula->first->text ? formula->first->text : "";
    const size_t left = evaluate(element(formula, 1), call), right = evaluate(element(formula, 2), call);
    if (*sign == '+') return left + right;
    if (*sign == '-') return left - right;
    if (*sign == '*') return left * right;
    REQUIRE(*sign == '/' && right, "launches.json has a wrong formula");
    return left / right;
}

static const Json *range_for(const Json *product, size_t tokens) {
    size_t last = 0;
    EACH(range, field(product, "ranges")) {
        last = element(field(range, "tokens"), 1)->number;
        if (tokens <= last) return range;
    }
    fprintf(stderr, "error: launches.json ends at N=%zu, and this is N=%zu; give fewer tokens at a time, or raise "
            "`repack kernels --tokens`", last, tokens);
    fail();
}

static void add_buffer(Call *call, const char *name, size_t size, void *data) {
    const cl_mem_flags flags = CL_MEM_READ_WRITE | (data ? CL_MEM_COPY_HOST_PTR : 0);
    call->buffers[call->buffer_count++] = (Named){name, new_buffer(flags, size, data)};
}

static cl_mem buffer_named(const Call *call, const char *name) {
    size_t i = 0;
    while (i < call->buffer_count && strcmp(call->buffers[i].name, name) != 0) i++;
    REQUIRE(i < call->buffer_count, "launches.json does not describe the buffer \"%s\"", name);
    return call->buffers[i].memory;
}

static void add_scratch(Call *call) {
    EACH(scratch, field(call->range, "scratch")) {
        void *zeros = number(scratch, "zeros") ? zeroed(number(scratch, "bytes"), 1) : NULL;
        add_buffer(call, text(scratch, "name"), number(scratch, "bytes"), zeros);
        free(zeros);
    }
}

static void build_programs(Call *call, const char *folder) {
    cl_program *program = call->programs = zeroed(length(field(call->range, "launches")), sizeof(cl_program));
    EACH(launch, field(call->range, "launches")) {
        char *source = read_text(folder, text(launch, "file"));
        cl_int status;
        *program = clCreateProgramWithSource(context, 1, (const char **)&source, NULL, &status);
        check(status, "making a program");
        check(clBuildProgram(*program++, 1, &device, text(launch, "options"), NULL, NULL), "compiling a kernel");
        free(source);
    }
}

static void set_argument(cl_kernel kernel, cl_uint index, const Json *argument, const Call *call, cl_mem *planes,
                         size_t plane_count) {
    if (json_find(argument, "number")) {
        const cl_uint value = evaluate(field(argument, "number"), call);
        check(clSetKernelArg(kernel, index, sizeof value, &value), "passing a number");
        return;
    }
    cl_mem memory;
    if (json_find(argument, "buffer")) {
        memory = buffer_named(call, text(argument, "buffer"));
    } else {
        const bool is_image = json_find(argument, "image");
        const size_t plane = number(argument, is_image ? "image" : "plane");
        REQUIRE(plane < plane_count, "launches.json does not describe plane %zu", plane);
        memory = is_image ? image_over(planes[plane]) : planes[plane];
    }
    check(clSetKernelArg(kernel, index, sizeof(cl_mem), &memory), "passing a buffer");
}

// Loads the tensor, and returns the call's launches on it. The one after the last has no kernel.
static Launch *prepare(const Call *call, const Json *product, const rpk_tensor *tensor, char *file) {
    cl_mem *planes = zeroed(length(field(product, "planes")), sizeof(cl_mem));
    size_t plane_count = 0, count = 0;
    EACH(plane, field(product, "planes")) planes[plane_count++] = load_plane(plane, tensor, file);

    Launch *launches = zeroed(length(field(call->range, "launches")) + 1, sizeof *launches);
    EACH(launch, field(call->range, "launches")) {
        cl_int status;
        cl_kernel kernel = clCreateKernel(call->programs[count], text(launch, "kernel"), &status);
        check(status, "making a kernel");
        cl_uint index = 0;
        EACH(argument, field(launch, "arguments")) set_argument(kernel, index++, argument, call, planes, plane_count);
        const Json *groups = field(launch, "groups");
        launches[count++] = (Launch){
            .kernel = kernel,
            .groups = {evaluate(element(groups, 0), call), evaluate(element(groups, 1), call)},
            .items = number(launch, "items"),
            .most_groups = number(launch, "most_groups"),
        };
    }
    free(planes);
    return launches;
}

// In rectangles of at most `most_groups`, each submitted by itself, where a driver would reset a GPU that takes longer.
static void enqueue_launch(const Launch *launch) {
    const size_t *groups = launch->groups, items = launch->items;
    const size_t most = launch->most_groups ? launch->most_groups : groups[0] * groups[1];
    const size_t width = least(groups[0], most);
    REQUIRE(width, "launches.json has a launch without groups");
    for (size_t y = 0, height = most / width; y < groups[1]; y += height) {
        for (size_t x = 0; x < groups[0]; x += width) {
            const size_t offset[] = {x * items, y}, local[] = {items, 1};
            const size_t global[] = {least(width, groups[0] - x) * items, least(height, groups[1] - y)};
            if (x || y) check(clFlush(queue), "submitting");
            check(clEnqueueNDRangeKernel(queue, launch->kernel, 2, offset, global, local, 0, NULL, NULL), "launching");
        }
    }
}

static void enqueue(const Launch *launches) {
    for (; launches->kernel; launches++) enqueue_launch(launches);
}

// What the program does with it

static void print_product(const Call *call, const Json *product, const rpk_tensor *tensor, char *file, size_t results) {
    Launch *launches = prepare(call, product, tensor, file);
    enqueue(launches);
    float *y = zeroed(results, sizeof *y);
    cl_mem on_device = buffer_named(call, "y");
    check(clEnqueueReadBuffer(queue, on_device, CL_TRUE, 0, results * sizeof *y, y, 0, NULL, NULL), "running");
    for (size_t i = 0; i < results; i++) printf("%.9g\n", y[i]);
    free(y);
    free(launches);
}

static double microseconds_now(void) {
    check(clFinish(queue), "running");
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return 1e6 * (double)now.tv_sec + 1e-3 * (double)now.tv_nsec;
}

// The weights rotate through so many copies that no cache holds them, as a model's layers do. The first round warms up.
static void print_time(const Call *call, const Json *product, const rpk_tensor *tensor, char *file) {
    const size_t wanted = shares_host_memory() ? 1 : PAST_THE_CACHE;
    Launch *copies[MOST_COPIES];
    size_t count = 0;
    do {
        copies[count++] = prepare(call, product, tensor, file);
    } while (count < MOST_COPIES && count * tensor->size < wanted);
    const size_t products = count + TIMED_PRODUCTS;
    double start = 0;
    for (int round = 0; round < 2; round++) {
        start = microseconds_now();
        for (size_t turn = 0; turn < products; turn++) enqueue(copies[turn % count]);
    }
    printf("%.1f\n", (microseconds_now() - start) / (double)products);
    for (size_t copy = 0; copy < count; copy++) free(copies[copy]);
}

// The input

static const Json *product_for(const Json *description, const rpk_tensor *tensor) {
    REQUIRE(number(description, "format") == 1, "launches.json has a newer format than this program reads");
    const Json *index = json_find(field(description, "tensors"), tensor->name);
    REQUIRE(strcmp(tensor->layout, RPK_RAW) != 0, "%s is raw, so no kernel reads it", tensor->name);
    REQUIRE(index, "launches.json has no product for %s, in %s; if it is another container's, export the kernels again",
            tensor->name, tensor->layout);
    const Json *product = element(field(description, "products"), index->number);
    bool is_alike = strcmp(text(product, "layout"), tensor->layout) == 0;
    for (int axis = 0; axis < 3; axis++)
        is_alike &= element(field(product, "shape"), axis)->number == tensor->shape[2 - axis];
    REQUIRE(is_alike, "launches.json is for a container with another %s; export the kernels again", tensor->name);
    return product;
}

static float *read_rows(size_t columns, size_t *rows) {
    float *x = NULL;
    size_t count = 0, room = 0;
    for (char word[64]; scanf("%63s", word) == 1; count++) {
        if (count == room) {
            room = 2 * room + columns;
            float *larger = realloc(x, room * sizeof *x);
            REQUIRE(larger, "out of memory");
            x = larger;
        }
        char *end;
        x[count] = strtof(word, &end);
        REQUIRE(!*end, "%s is no number", word);
    }
    REQUIRE(count && count % columns == 0, "give %zu numbers for each row on standard input", columns);
    *rows = count / columns;
    return x;
}

static cl_uint *read_ids(char **words, size_t count, size_t experts) {
    cl_uint *ids = zeroed(count, sizeof *ids);
    for (size_t i = 0; i < count; i++) {
        char *end;
        const unsigned long id = strtoul(words[i], &end, 10);
        REQUIRE(*words[i] && !*end && id < experts, "the tensor has the experts 0 to %zu", experts - 1);
        ids[i] = id;
    }
    return ids;
}

// Reads the operands, and opens the device for them. Returns the number of results.
static size_t start_call(Call *call, const Json *description, const Json *product, const rpk_tensor *tensor,
                         char **experts, size_t id_count) {
    const size_t K = tensor->shape[0], M = tensor->shape[1], U = number(product, "experts_per_token");
    REQUIRE(U || !id_count, "%s is no bank, so nothing may follow its name", tensor->name);
    cl_uint *ids = read_ids(experts, id_count, tensor->shape[2]);
    REQUIRE(!U || (id_count && id_count % U == 0), "name %zu experts for each token", U);
    size_t rows;
    float *x = read_rows(K, &rows);
    const size_t positions = U ? id_count : rows;
    call->tokens = U ? id_count / U : rows;
    REQUIRE(rows == call->tokens || rows == positions, "give a row for each token, or for each pick");
    call->picks = rows == positions ? 1 : U;
    call->range = range_for(product, call->tokens);

    open_device(text(field(description, "device"), "name"));
    call->buffers = zeroed(3 + length(field(call->range, "scratch")), sizeof *call->buffers);
    add_buffer(call, "x", rows * K * sizeof *x, x);
    add_buffer(call, "y", positions * M * sizeof *x, NULL);
    if (U) add_buffer(call, "ids", id_count * sizeof *ids, ids);
    add_scratch(call);
    free(x);
    free(ids);
    return positions * M;
}

int main(int argc, char **argv) {
    const bool is_timed = argc > 1 && strcmp(argv[1], "--time") == 0;
    char **words = argv + 1 + is_timed;
    const int word_count = argc - 1 - is_timed;
    REQUIRE(word_count >= 3, "usage: %s [--time] MODEL.rpk KERNEL_FOLDER TENSOR [EXPERT...] < NUMBERS", argv[0]);
    const char *path = words[0], *folder = words[1], *name = words[2];

    size_t file_size;
    char *file = map_file(path, &file_size);
    rpk_error error;
    const rpk_container *container = rpk_open_header(rpk_read_memory, file, file_size, &error);
    REQUIRE(container, "%s %s", path, error.message);
    const rpk_tensor *tensor = rpk_find(container, name);
    REQUIRE(tensor, "%s has no tensor %s; `repack inspect` lists them", path, name);
    REQUIRE(rpk_check_tensor(container, tensor, file, &error), "%s %s", path, error.message);

    static char *json_text;  // these three last as long as the program
    static Json description;
    static Call call;
    char *at = json_text = read_text(folder, "launches.json");
    REQUIRE(json_value(&at, &description, 0), "launches.json is malformed at byte %td", at - json_text);
    const Json *product = product_for(&description, tensor);
    const size_t results = start_call(&call, &description, product, tensor, words + 3, word_count - 3);
    build_programs(&call, folder);
    if (is_timed) {
        print_time(&call, product, tensor, file);
    } else {
        print_product(&call, product, tensor, file, results);
    }
    return 0;
}
