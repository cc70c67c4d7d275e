/* The header is written out, and ggml parses it as it would the source's. So it is ggml that refuses a type which it
 * does not know, or whose blocks have another size there. */
#define _GNU_SOURCE
#include "source_header.h"

#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "messages.h"
#include "rpk_gguf.h"

#define MARK "repack.shows_source"
enum { GGUF_VERSION = 3, GGUF_ALIGNMENT = 32, CLOSE_ON_EXEC = 1 /* MFD_CLOEXEC */ };

static void write_u32(FILE *file, uint32_t number) { fwrite(&number, sizeof number, 1, file); }
static void write_u64(FILE *file, uint64_t number) { fwrite(&number, sizeof number, 1, file); }

static void write_text(FILE *file, const char *text) {
    write_u64(file, strlen(text));
    fputs(text, file);
}

static void write_start(FILE *file, uint64_t tensor_count, uint64_t key_count) {
    fputs("GGUF", file);
    write_u32(file, GGUF_VERSION);
    write_u64(file, tensor_count);
    write_u64(file, key_count);
}

/* Returns their number. */
static uint64_t write_keys(FILE *file, const Container *container) {
    rpk_error error; /* there is none, since the header has been checked */
    Scanner scanner = {.start = container->bytes, .size = container->size, .file_size = container->size, .error = &error};
    rpk_scan_start(&scanner);
    uint64_t count = 0;
    for (uint64_t i = 0; i < scanner.key_count; i++) {
        const size_t start = scanner.at;
        Text key;
        Value value;
        if (!rpk_scan_entry(&scanner, &key, &value)) stop("%s %s", container->name, error.message);
        if (rpk_text_starts_with(key, "repack.") || rpk_text_is(key, "general.alignment")) continue;
        fwrite(container->bytes + start, 1, scanner.at - start, file);
        count++;
    }
    write_text(file, MARK);
    write_u32(file, VALUE_BOOL);
    fputc(true, file);
    return count + 1;
}

static void write_tensors(FILE *file, const rpk_container *contents) {
    uint64_t offset = 0;
    for (size_t index = 0; index < rpk_tensor_count(contents); index++) {
        const rpk_tensor *tensor = rpk_tensor_at(contents, index);
        write_text(file, tensor->name);
        write_u32(file, RPK_MOST_AXES);
        fwrite(tensor->shape, sizeof tensor->shape, 1, file);
        write_u32(file, tensor->type);
        write_u64(file, offset);
        offset += rpk_round_up(tensor->size, GGUF_ALIGNMENT);
    }
}

static bool write_header(FILE *file, const Container *container) {
    static const char PADDING[GGUF_ALIGNMENT];
    write_start(file, 0, 0);
    const uint64_t key_count = write_keys(file, container);
    write_tensors(file, container->contents);
    fwrite(PADDING, 1, sizeof PADDING, file);
    if (fseek(file, 0, SEEK_SET) != 0) return false;
    write_start(file, rpk_tensor_count(container->contents), key_count);
    return fflush(file) == 0 && !ferror(file);
}

GgufContext *read_source_header(const Ggml *ggml, const Container *container, GgufOptions options) {
    /* Not memfd_create, which older C libraries lack. */
    const int descriptor = (int)syscall(SYS_memfd_create, "repack-header", CLOSE_ON_EXEC);
    FILE *file = descriptor < 0 ? NULL : fdopen(descriptor, "wb");
    char path[sizeof "/proc/self/fd/-2147483648"];
    snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);

    GgufContext *header = NULL;
    if (!file || !write_header(file, container) || access(path, R_OK) != 0) {
        say("%s cannot be opened without memfd_create and /proc (%s); allow them, or use repack's patch for llama.cpp",
            container->name, strerror(errno));
    } else {
        header = ggml->gguf_init_from_file(path, options);
        if (!header)
            say("%s is sound, but holds a model that this ggml cannot read, as a GGUF either; llama.cpp's log says why",
                container->name);
    }
    if (file) fclose(file);
    return header;
}

bool is_source_header(const Ggml *ggml, const GgufContext *header) { return ggml->gguf_find_key(header, MARK) >= 0; }
