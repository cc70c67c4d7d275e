/* The staged array holds data that is longer than a frame. On one machine it is a file that both ends map. */
#ifndef RUNNER_STAGING_H
#define RUNNER_STAGING_H

#include "library.h"

static struct {
    unsigned char *bytes;
    size_t size; /* of what the host has staged; results follow it */
    size_t capacity;
    int shared; /* the descriptor of the file, or -1 */
} staged = {.shared = -1};

#ifdef _WIN32
static void *map_shared(size_t size) {
    (void)size;
    return NULL;
}
#else
#include <sys/mman.h>
#include <sys/stat.h>

/* Maps the start of the shared file in place of the last mapping. Either end may lengthen it, and none shortens it. */
static void *map_shared(size_t size) {
    struct stat status;
    if (fstat(staged.shared, &status) != 0) return NULL;
    if ((uint64_t)status.st_size < size && ftruncate(staged.shared, (off_t)size) != 0) return NULL;
    void *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, staged.shared, 0);
    if (bytes == MAP_FAILED) return NULL;
    if (staged.bytes) munmap(staged.bytes, staged.capacity);
    return bytes;
}
#endif

/* Makes room for that many bytes, and keeps those that are there. */
static bool reserve_staged(uint64_t size) {
    if (size <= staged.capacity) return true;
    if ((size_t)size != size) return false;
    void *bytes = staged.shared < 0 ? realloc(staged.bytes, (size_t)size) : map_shared((size_t)size);
    if (!bytes) return false;
    staged.bytes = bytes;
    staged.capacity = (size_t)size;
    return true;
}

static bool lies_within(uint64_t size, uint64_t offset, uint64_t length) {
    return offset <= size && length <= size - offset;
}

static Outcome stage(uint64_t total, uint64_t offset, size_t length) {
    if (!reserve_staged(total)) return refuse("the runner is out of memory");
    staged.size = (size_t)total;
    if (!staged.bytes || !lies_within(staged.size, offset, length)) return refuse("a write passes the end of its data");
    memcpy(staged.bytes + offset, payload, length);
    return GO_ON;
}

static Outcome read_staged(uint64_t offset, uint64_t length) {
    if (!staged.bytes || !lies_within(staged.capacity, offset, length) || length > MAX_PAYLOAD)
        return refuse("a read passes the end of the results");
    memcpy(payload, staged.bytes + offset, (size_t)length);
    return reply(DONE, 0, (size_t)length);
}

#endif
