/* repack-agent: serves this machine's OpenCL devices to `repack --via`, over stdin and stdout.
 *
 *   Linux    cc -std=c99 -O2 agent.c -o repack-agent -ldl -pthread
 *   Android  $NDK/toolchains/llvm/prebuilt/$HOST/bin/clang --target=aarch64-linux-android24 -O2 \
 *                -Wl,-z,max-page-size=16384 agent.c -o repack-agent
 *   Windows  x86_64-w64-mingw32-gcc -O2 agent.c -o repack-agent.exe
 *
 * Usage: repack-agent [OPENCL_LIBRARY]
 *
 * It opens no socket, runs no command and touches no file. repack's docs/internals/protocols.md defines the protocol.
 */
#define PROGRAM "repack-agent"
#define PROTOCOL "1"
#include "session.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

/* ---- Libraries ---- */

#ifdef _WIN32
typedef FARPROC Function;
static void *open_library(const char *path) { return LoadLibraryA(path); }
static const char *library_error(void) { return "it cannot be loaded"; }
static Function library_function(void *library, const char *name) { return GetProcAddress(library, name); }
#else
#include <dlfcn.h>
typedef void (*Function)(void);
static void *open_library(const char *path) { return dlopen(path, RTLD_NOW | RTLD_LOCAL); }
static const char *library_error(void) { return dlerror(); }

static Function library_function(void *library, const char *name) {
    union { void *address; Function function; } symbol = {dlsym(library, name)};
    return symbol.function;
}
#endif

/* ---- The part of OpenCL 1.2 in use, with every object as void * ---- */

#ifdef _WIN32
#define CL_CALL __stdcall
#else
#define CL_CALL
#endif

static const char *const usual_libraries[] = {
#if defined(_WIN32)
    "OpenCL.dll",
#elif defined(__ANDROID__) && defined(__LP64__)
    "libOpenCL.so", "/vendor/lib64/libOpenCL.so", "libOpenCL-pixel.so", "/vendor/lib64/egl/libGLES_mali.so",
    "libPVROCL.so",
#elif defined(__ANDROID__)
    "libOpenCL.so", "/vendor/lib/libOpenCL.so", "/vendor/lib/egl/libGLES_mali.so", "libPVROCL.so",
#else
    "libOpenCL.so.1", "libOpenCL.so", "libmali.so",
#endif
};

enum {
    CL_SUCCESS = 0, CL_BLOCKING = 1,
    CL_MEM_READ_WRITE = 1, CL_MEM_READ_ONLY = 4, CL_FIRST_DEVICE_INFO = 0x1000, CL_CONTEXT_PLATFORM = 0x1084,
    CL_R = 0x10B0, CL_UNSIGNED_INT32 = 0x10DC, CL_MEM_OBJECT_IMAGE1D_BUFFER = 0x10F6,
    CL_PROGRAM_BUILD_LOG = 0x1183, CL_KERNEL_NUM_ARGS = 0x1191,
    CL_KERNEL_WORK_GROUP_SIZE = 0x11B0, CL_KERNEL_LOCAL_MEM_SIZE = 0x11B2
};
#define CL_DEVICE_TYPE_ALL 0xFFFFFFFFu

typedef struct { uint32_t order, type; } ImageFormat;
typedef struct {
    uint32_t type;
    size_t width, height, depth, array_size, row_pitch, slice_pitch;
    uint32_t mip_levels, samples;
    void *buffer;
} ImageDescription;

#define CL_FUNCTIONS(F) \
    F(int32_t, GetPlatformIDs, (uint32_t, void **, uint32_t *)) \
    F(int32_t, GetPlatformInfo, (void *, uint32_t, size_t, void *, size_t *)) \
    F(int32_t, GetDeviceIDs, (void *, uint64_t, uint32_t, void **, uint32_t *)) \
    F(int32_t, GetDeviceInfo, (void *, uint32_t, size_t, void *, size_t *)) \
    F(void *, CreateContext, (const intptr_t *, uint32_t, void **, void *, void *, int32_t *)) \
    F(void *, CreateCommandQueue, (void *, void *, uint64_t, int32_t *)) \
    F(void *, CreateProgramWithSource, (void *, uint32_t, const char **, const size_t *, int32_t *)) \
    F(int32_t, BuildProgram, (void *, uint32_t, void **, const char *, void *, void *)) \
    F(int32_t, GetProgramBuildInfo, (void *, void *, uint32_t, size_t, void *, size_t *)) \
    F(void *, CreateKernel, (void *, const char *, int32_t *)) \
    F(int32_t, GetKernelInfo, (void *, uint32_t, size_t, void *, size_t *)) \
    F(int32_t, GetKernelWorkGroupInfo, (void *, void *, uint32_t, size_t, void *, size_t *)) \
    F(int32_t, SetKernelArg, (void *, uint32_t, size_t, const void *)) \
    F(void *, CreateBuffer, (void *, uint64_t, size_t, void *, int32_t *)) \
    F(void *, CreateImage, (void *, uint64_t, const ImageFormat *, const ImageDescription *, void *, int32_t *)) \
    F(int32_t, EnqueueWriteBuffer, (void *, void *, uint32_t, size_t, size_t, const void *, uint32_t, void *, void *)) \
    F(int32_t, EnqueueReadBuffer, (void *, void *, uint32_t, size_t, size_t, void *, uint32_t, void *, void *)) \
    F(int32_t, EnqueueNDRangeKernel, \
      (void *, void *, uint32_t, const size_t *, const size_t *, const size_t *, uint32_t, void *, void *)) \
    F(int32_t, Flush, (void *)) \
    F(int32_t, Finish, (void *)) \
    F(int32_t, ReleaseProgram, (void *)) \
    F(int32_t, ReleaseKernel, (void *)) \
    F(int32_t, ReleaseMemObject, (void *))

#define DECLARE(result, name, parameters) result(CL_CALL *name) parameters;
static struct { CL_FUNCTIONS(DECLARE) } cl;

typedef void (*AnyFunction)(void); /* compilers let this one type be cast to any other function's */
typedef Function (*Lookup)(const char *name);

static AnyFunction opencl_function(void *library, Lookup lookup, const char *name) {
    return (AnyFunction)(lookup ? lookup(name) : library_function(library, name));
}

/* Returns NULL once the library at `path` is bound and has a platform, or else the reason. */
static const char *load_opencl(const char *path) {
    void *library = open_library(path);
    if (!library) return library_error();

    /* Pixel phones' library must be switched on, and hands out its functions itself. */
    const AnyFunction enable = (AnyFunction)library_function(library, "enableOpenCL");
    const Lookup lookup = (Lookup)(AnyFunction)library_function(library, "loadOpenCLPointer");
    if (enable) enable();

#define BIND(result, name, parameters) \
    cl.name = (result(CL_CALL *) parameters)opencl_function(library, lookup, "cl" #name); \
    if (!cl.name) return "it lacks cl" #name;
    CL_FUNCTIONS(BIND)

    uint32_t platform_count = 0;
    const int32_t status = cl.GetPlatformIDs(0, NULL, &platform_count);
    if (status != CL_SUCCESS || platform_count == 0) return "it has no OpenCL platform";
    return NULL;
}

static const char *chosen_library; /* from the command line, or NULL */

static bool try_library(const char *path) {
    const char *problem = load_opencl(path);
    if (problem) fprintf(stderr, "%s: %s\n", path, problem);
    return problem == NULL;
}

static bool load_driver(void) {
    if (chosen_library) return try_library(chosen_library);
    for (size_t i = 0; i < COUNT(usual_libraries); i++) {
        if (try_library(usual_libraries[i])) return true;
    }
    return false;
}

/* ---- Requests ---- */

#define MAX_DEVICES 64
#define SLOTS 65536
#define ARGUMENT_BYTES 8

enum { LIST = 1, QUERY, OPEN, BUILD, ALLOCATE, IMAGE, WRITE, LAUNCH, READ, FREE, MARK, FINISH, OFFSET };

typedef enum { EMPTY = 0, BUFFER, TEXELS, KERNEL } ObjectType;
typedef struct {
    ObjectType type;
    void *handle;
    size_t bytes;            /* of a buffer */
    uint32_t argument_count; /* of a kernel */
} Object;

static struct { void *platform, *id; } devices[MAX_DEVICES];
static uint32_t device_count;
static void *device, *context, *queue;
static Object objects[SLOTS]; /* the host picks the slots, so that it need not wait for a handle */
static uint64_t marked_at;
static size_t next_offset[2]; /* the next launch's global offset */

static bool holds(uint64_t slot, ObjectType type) { return slot < SLOTS && objects[slot].type == type; }

static bool within(const Object *buffer, uint64_t offset, uint64_t length) {
    return offset <= buffer->bytes && length <= buffer->bytes - offset;
}

static bool fits_size_t(uint64_t value) { return (size_t)value == value; }

static Outcome wrong_slot(uint64_t slot, const char *expected) {
    return stop(FAILED, 0, "slot %llu is not %s", (unsigned long long)slot, expected);
}

static Outcome driver_failed(int32_t status, const char *call) { return stop(FAILED, status, "%s failed", call); }

static void add_devices_of(void *platform) {
    void *ids[MAX_DEVICES];
    uint32_t count = 0;
    const int32_t status = cl.GetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, MAX_DEVICES, ids, &count);
    if (status != CL_SUCCESS) return; /* a platform without devices reports an error */
    for (uint32_t i = 0; i < count && device_count < MAX_DEVICES; i++) {
        devices[device_count].platform = platform;
        devices[device_count].id = ids[i];
        device_count++;
    }
}

static Outcome list_devices(void) {
    if (!cl.GetPlatformIDs) {
        if (!load_driver()) return refuse("no OpenCL driver was found");
    }
    void *platforms[MAX_DEVICES];
    uint32_t platform_count = 0;
    const int32_t status = cl.GetPlatformIDs(MAX_DEVICES, platforms, &platform_count);
    if (status != CL_SUCCESS) return driver_failed(status, "clGetPlatformIDs");
    device_count = 0;
    for (uint32_t i = 0; i < platform_count && i < MAX_DEVICES; i++) add_devices_of(platforms[i]);
    return reply(DONE, device_count, 0);
}

/* A property that the driver does not know comes back empty. */
static Outcome query(uint64_t index, uint32_t name) {
    if (index >= device_count) return refuse("there is no such device");
    size_t length = 0;
    int32_t status;
    if (name < CL_FIRST_DEVICE_INFO) {
        status = cl.GetPlatformInfo(devices[index].platform, name, MAX_PAYLOAD, payload, &length);
    } else {
        status = cl.GetDeviceInfo(devices[index].id, name, MAX_PAYLOAD, payload, &length);
    }
    if (status != CL_SUCCESS || length > MAX_PAYLOAD) length = 0;
    return reply(DONE, 0, length);
}

static Outcome open_device(uint64_t index) {
    if (index >= device_count) return refuse("there is no such device");
    if (queue) return refuse("a device is open already");
    const intptr_t properties[] = {CL_CONTEXT_PLATFORM, (intptr_t)devices[index].platform, 0};
    int32_t status = CL_SUCCESS;
    device = devices[index].id;
    context = cl.CreateContext(properties, 1, &device, NULL, NULL, &status);
    if (status != CL_SUCCESS) return driver_failed(status, "clCreateContext");
    queue = cl.CreateCommandQueue(context, device, 0, &status);
    if (status != CL_SUCCESS) return driver_failed(status, "clCreateCommandQueue");
    return reply(DONE, 0, 0);
}

/* Puts the compiler's messages into `payload`, and returns their length. */
static size_t fetch_build_log(void *program) {
    size_t length = 0;
    const int32_t status = cl.GetProgramBuildInfo(program, device, CL_PROGRAM_BUILD_LOG, MAX_PAYLOAD, payload, &length);
    return status == CL_SUCCESS && length <= MAX_PAYLOAD ? length : 0;
}

/* The kernel's largest work-group and its bytes of local memory, as two u64. */
static Outcome reply_with_limits(void *kernel) {
    size_t items = 0;
    uint64_t local_bytes = 0;
    int32_t status = cl.GetKernelWorkGroupInfo(kernel, device, CL_KERNEL_WORK_GROUP_SIZE, sizeof items, &items, NULL);
    if (status == CL_SUCCESS) {
        status =
            cl.GetKernelWorkGroupInfo(kernel, device, CL_KERNEL_LOCAL_MEM_SIZE, sizeof local_bytes, &local_bytes, NULL);
    }
    if (status != CL_SUCCESS) return driver_failed(status, "clGetKernelWorkGroupInfo");
    put64(payload, items);
    put64(payload + 8, local_bytes);
    return reply(DONE, 0, 16);
}

/* The payload is the kernel's name, the options and the source, with zeros between. A refused source ends nothing. */
static Outcome build(uint64_t slot, size_t length) {
    if (!holds(slot, EMPTY)) return wrong_slot(slot, "free");
    const char *entry = (const char *)payload;
    const char *end = entry + length;
    const char *options = entry + strlen(entry) + 1;
    if (options >= end) return refuse("there are no options");
    const char *source = options + strlen(options) + 1;
    if (source >= end) return refuse("there is no source");

    int32_t status = CL_SUCCESS;
    void *program = cl.CreateProgramWithSource(context, 1, &source, NULL, &status);
    if (status != CL_SUCCESS) return driver_failed(status, "clCreateProgramWithSource");
    void *handle = NULL;
    status = cl.BuildProgram(program, 1, &device, options, NULL, NULL);
    if (status == CL_SUCCESS) handle = cl.CreateKernel(program, entry, &status);
    if (status != CL_SUCCESS) {
        const size_t log_length = fetch_build_log(program);
        cl.ReleaseProgram(program);
        return reply(DONE, without_sign(status), log_length);
    }
    cl.ReleaseProgram(program);

    uint32_t argument_count = 0;
    status = cl.GetKernelInfo(handle, CL_KERNEL_NUM_ARGS, sizeof argument_count, &argument_count, NULL);
    objects[slot] = (Object){.type = KERNEL, .handle = handle, .argument_count = argument_count};
    if (status != CL_SUCCESS) return driver_failed(status, "clGetKernelInfo");
    return reply_with_limits(handle);
}

static Outcome allocate(uint64_t slot, uint64_t bytes) {
    if (!holds(slot, EMPTY)) return wrong_slot(slot, "free");
    if (!fits_size_t(bytes)) return refuse("the buffer is too large for a 32-bit agent");
    int32_t status = CL_SUCCESS;
    void *handle = cl.CreateBuffer(context, CL_MEM_READ_WRITE, (size_t)bytes, NULL, &status);
    if (status != CL_SUCCESS) return stop(FAILED, status, "allocating %llu bytes failed", (unsigned long long)bytes);
    objects[slot] = (Object){.type = BUFFER, .handle = handle, .bytes = (size_t)bytes};
    return GO_ON;
}

static Outcome make_image(uint64_t slot, uint64_t buffer_slot) {
    if (!holds(slot, EMPTY)) return wrong_slot(slot, "free");
    if (!holds(buffer_slot, BUFFER)) return wrong_slot(buffer_slot, "a buffer");
    const Object *buffer = &objects[buffer_slot];
    const ImageFormat format = {.order = CL_R, .type = CL_UNSIGNED_INT32};
    const ImageDescription shape = {
        .type = CL_MEM_OBJECT_IMAGE1D_BUFFER, .width = buffer->bytes / sizeof(uint32_t), .buffer = buffer->handle};
    int32_t status = CL_SUCCESS;
    void *handle = cl.CreateImage(context, CL_MEM_READ_ONLY, &format, &shape, NULL, &status);
    if (status != CL_SUCCESS) return driver_failed(status, "clCreateImage");
    objects[slot] = (Object){.type = TEXELS, .handle = handle};
    return GO_ON;
}

static Outcome write_buffer(uint64_t slot, uint64_t offset, size_t length) {
    if (!holds(slot, BUFFER)) return wrong_slot(slot, "a buffer");
    const Object *buffer = &objects[slot];
    if (!within(buffer, offset, length)) return refuse("a write passes the end of its buffer");
    const int32_t status =
        cl.EnqueueWriteBuffer(queue, buffer->handle, CL_BLOCKING, (size_t)offset, length, payload, 0, NULL, NULL);
    if (status != CL_SUCCESS) return driver_failed(status, "clEnqueueWriteBuffer");
    return GO_ON;
}

static Outcome read_buffer(uint64_t slot, uint64_t offset, uint64_t length) {
    if (!holds(slot, BUFFER)) return wrong_slot(slot, "a buffer");
    const Object *buffer = &objects[slot];
    if (!within(buffer, offset, length)) return refuse("a read passes the end of its buffer");
    if (length > MAX_PAYLOAD) return refuse("a read is too long for one frame");
    const int32_t status = cl.EnqueueReadBuffer(
        queue, buffer->handle, CL_BLOCKING, (size_t)offset, (size_t)length, payload, 0, NULL, NULL);
    if (status != CL_SUCCESS) return driver_failed(status, "clEnqueueReadBuffer");
    return reply(DONE, 0, (size_t)length);
}

/* In the payload each argument is two u32: a number and 0, or a slot and 1. */
static Outcome set_kernel_argument(const Object *kernel, uint32_t index) {
    const unsigned char *argument = payload + ARGUMENT_BYTES * index;
    const uint32_t value = get32(argument);
    const bool is_slot = get32(argument + 4) != 0;
    int32_t status;
    if (is_slot) {
        if (!holds(value, BUFFER) && !holds(value, TEXELS)) return wrong_slot(value, "a buffer or an image");
        status = cl.SetKernelArg(kernel->handle, index, sizeof objects[value].handle, &objects[value].handle);
    } else {
        status = cl.SetKernelArg(kernel->handle, index, sizeof value, &value);
    }
    if (status != CL_SUCCESS) return driver_failed(status, "clSetKernelArg");
    return GO_ON;
}

static Outcome set_offset(uint64_t x, uint64_t y) {
    if (!fits_size_t(x) || !fits_size_t(y)) return refuse("the offset is out of range");
    next_offset[0] = (size_t)x;
    next_offset[1] = (size_t)y;
    return GO_ON;
}

/* The grid is `columns` by `rows` work-groups, each a line of `items` work-items. */
static Outcome launch(uint64_t slot, uint64_t columns, uint64_t rows, uint64_t items, size_t length) {
    if (!holds(slot, KERNEL)) return wrong_slot(slot, "a kernel");
    const Object *kernel = &objects[slot];
    /* All arguments must be given, or a freed buffer could linger from an earlier launch. */
    if (length != ARGUMENT_BYTES * (uint64_t)kernel->argument_count)
        return stop(FAILED, 0, "the kernel takes %u arguments", (unsigned)kernel->argument_count);
    if (items == 0 || columns > SIZE_MAX / items || !fits_size_t(items) || !fits_size_t(rows))
        return refuse("the grid is out of range");
    for (uint32_t i = 0; i < kernel->argument_count; i++) {
        if (set_kernel_argument(kernel, i) == END_SESSION) return END_SESSION;
    }
    const size_t global[] = {(size_t)(columns * items), (size_t)rows};
    const size_t local[] = {(size_t)items, 1};
    int32_t status = cl.EnqueueNDRangeKernel(queue, kernel->handle, 2, next_offset, global, local, 0, NULL, NULL);
    memset(next_offset, 0, sizeof next_offset);
    if (status != CL_SUCCESS) return driver_failed(status, "clEnqueueNDRangeKernel");
    status = cl.Flush(queue); /* the device works while the next request is on its way */
    if (status != CL_SUCCESS) return driver_failed(status, "clFlush");
    return GO_ON;
}

/* A free slot may be freed again: the host drops the slot of a refused source like any other. */
static Outcome release(uint64_t slot) {
    if (slot >= SLOTS) return refuse("there is no such slot");
    const Object old = objects[slot];
    if (old.type == EMPTY) return GO_ON;
    objects[slot] = (Object){.type = EMPTY};
    const int32_t status = old.type == KERNEL ? cl.ReleaseKernel(old.handle) : cl.ReleaseMemObject(old.handle);
    if (status != CL_SUCCESS) return driver_failed(status, "releasing an object");
    return GO_ON;
}

static Outcome mark(void) {
    const int32_t status = cl.Finish(queue);
    if (status != CL_SUCCESS) return driver_failed(status, "clFinish");
    marked_at = nanoseconds();
    return GO_ON;
}

static Outcome finish(void) {
    const int32_t status = cl.Finish(queue);
    if (status != CL_SUCCESS) return driver_failed(status, "clFinish");
    return reply(DONE, nanoseconds() - marked_at, 0);
}

/* The kinds after OPEN, unknown ones included. */
static bool needs_open_device(uint32_t kind) { return kind > OPEN; }

static Outcome handle_request(const Request *request) {
    const uint64_t *field = request->fields;
    if (needs_open_device(request->kind) && !queue) return refuse("no device is open");
    switch (request->kind) {
    case LIST: return list_devices();
    case QUERY: return query(field[0], (uint32_t)field[1]);
    case OPEN: return open_device(field[0]);
    case BUILD: return build(field[0], request->length);
    case ALLOCATE: return allocate(field[0], field[1]);
    case IMAGE: return make_image(field[0], field[1]);
    case WRITE: return write_buffer(field[0], field[1], request->length);
    case LAUNCH: return launch(field[0], field[1], field[2], field[3], request->length);
    case READ: return read_buffer(field[0], field[1], field[2]);
    case FREE: return release(field[0]);
    case MARK: return mark();
    case FINISH: return finish();
    case OFFSET: return set_offset(field[0], field[1]);
    default: return refuse("the request is unknown");
    }
}

int main(int argc, char **argv) {
    if (argc > 2 || (argc == 2 && argv[1][0] == '-')) {
        fputs("usage: repack-agent [OPENCL_LIBRARY], started by repack --via\n", stderr);
        return 2;
    }
    if (argc == 2) chosen_library = argv[1];
    return run_session();
}
