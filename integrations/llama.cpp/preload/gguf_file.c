#define _GNU_SOURCE
#include "gguf_file.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "messages.h"

static void *map_whole(File file, size_t *size) {
    const int descriptor = file.path ? open(file.path, O_RDONLY | O_CLOEXEC | O_NONBLOCK) : dup(fileno(file.stream));
    if (descriptor < 0) return MAP_FAILED;
    struct stat status;
    *size = fstat(descriptor, &status) == 0 ? (size_t)status.st_size : 0;
    void *bytes = mmap(NULL, *size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    close(descriptor);
    return bytes;
}

static size_t count_final_zeros(const uint8_t *bytes, size_t size) {
    static const uint8_t ZEROS[4096];
    size_t end = size;
    while (end >= sizeof ZEROS && memcmp(bytes + end - sizeof ZEROS, ZEROS, sizeof ZEROS) == 0) end -= sizeof ZEROS;
    while (end && !bytes[end - 1]) end--;
    return size - end;
}

GgufFile *gguf_file_map(const Ggml *ggml, File file, const GgufContext *header) {
    size_t size = 0;
    uint8_t *bytes = map_whole(file, &size);
    if (bytes == MAP_FAILED) return NULL;

    GgufFile *mapped = allocate(1, sizeof *mapped);
    *mapped = (GgufFile){.bytes = bytes, .size = size, .tensor_count = (size_t)ggml->gguf_get_n_tensors(header)};
    mapped->name = quoted(file.path ? file.path : "MODEL.gguf");
    mapped->final_zeros = count_final_zeros(bytes, size);
    mapped->offsets = allocate(mapped->tensor_count, sizeof *mapped->offsets);
    for (size_t i = 0; i < mapped->tensor_count; i++) {
        mapped->offsets[i] = ggml->gguf_get_data_offset(header) + ggml->gguf_get_tensor_offset(header, (int64_t)i);
        mapped->blank_tensors += mapped->offsets[i] >= size - mapped->final_zeros;
    }
    return mapped;
}

const uint8_t *gguf_file_blocks(const GgufFile *file, size_t index, size_t size) {
    if (index >= file->tensor_count) return NULL;
    const size_t offset = file->offsets[index];
    return offset <= file->size && size <= file->size - offset ? file->bytes + offset : NULL;
}

void gguf_files_unmap(GgufFile *first) {
    while (first) {
        GgufFile *next = first->next;
        munmap(first->bytes, first->size);
        free(first->name);
        free(first->offsets);
        free(first);
        first = next;
    }
}
