#define _GNU_SOURCE
#include "container.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "messages.h"

/* An rpk_read. */
static bool read_file(void *descriptor, uint64_t offset, size_t size, void *into) {
    for (size_t done = 0; done < size;) {
        const ssize_t count = pread(*(int *)descriptor, (char *)into + done, size - done, (off_t)(offset + done));
        if (count > 0)
            done += (size_t)count;
        else if (count == 0 || errno != EINTR)
            return false;
    }
    return true;
}

Opening container_open(Container *container, int descriptor, const char *path) {
    *container = (Container){.has_path = path != NULL};
    if (fstat(descriptor, &container->file) != 0 || !S_ISREG(container->file.st_mode)) return NOT_A_CONTAINER;
    const char *name = path ? path : "the file";
    rpk_error error;
    container->contents = rpk_open_header(read_file, &descriptor, (uint64_t)container->file.st_size, &error);
    if (!container->contents) {
        if (error.is_foreign) return NOT_A_CONTAINER;
        say("%s %s", name, error.message);
        return REFUSED;
    }
    container->name = strcpy(allocate(strlen(name) + 1, 1), name); /* NOLINT(clang-analyzer-security.*) */
    container->quoted_name = quoted(path ? path : "MODEL.rpk");
    container->size = (size_t)container->file.st_size;

    /* Private, which tells it from llama.cpp's mapping. Pages that nobody writes are shared all the same. */
    void *bytes = mmap(NULL, container->size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (bytes == MAP_FAILED) {
        say("%s cannot be mapped (%s); copy it to a local disk, or raise the limit of ulimit -v", name, strerror(errno));
        container_close(container);
        return REFUSED;
    }
    container->bytes = bytes;
    return OPENED;
}

void container_close(Container *container) {
    if (container->bytes) munmap(container->bytes, container->size);
    rpk_close(container->contents);
    free(container->name);
    free(container->quoted_name);
    *container = (Container){0};
}

bool container_was_replaced(const Container *container) {
    struct stat now;
    if (!container->has_path || stat(container->name, &now) != 0) return false;
    return now.st_dev != container->file.st_dev || now.st_ino != container->file.st_ino;
}

uint64_t shown_offset(const rpk_tensor *stored) {
    return stored->keeps_raw ? stored->raw_offset : stored->planes[0].offset;
}

bool container_shows(const Container *container, const rpk_tensor *stored, size_t offset, const void *data,
                     size_t size) {
    if (offset > stored->size || size > stored->size - offset) return false;
    return memcmp(container->bytes + shown_offset(stored) + offset, data, size) == 0;
}

void container_rebuild(const Container *container, const rpk_tensor *stored, void *blocks) {
    const void *planes[RPK_MOST_PLANES];
    for (size_t i = 0; i < stored->plane_count; i++) planes[i] = container->bytes + stored->planes[i].offset;
    if (!rpk_rebuild(stored, planes, blocks)) stop("out of memory while rebuilding tensor '%s'", stored->name);
}
