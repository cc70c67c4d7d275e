#define _GNU_SOURCE
#include "pages.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "messages.h"

/* A line of /proc/self/maps. Its device and inode need not be those that stat gives, as on overlayfs. */
typedef struct {
    uintptr_t start;
    uintptr_t end;
    char access[sizeof "r--s"];
    uint64_t offset;
    char device[sizeof "fff:fffff"];
    uint64_t inode;
} Region;

static bool read_region(FILE *maps, Region *region) {
    /* NOLINTNEXTLINE(cert-err34-c): the kernel wrote these numbers */
    return fscanf(maps, "%" SCNxPTR "-%" SCNxPTR " %4s %" SCNx64 " %9s %" SCNu64 "%*[^\n]", &region->start,
                  &region->end, region->access, &region->offset, region->device, &region->inode) == 6;
}

static bool holds(const Region *region, const void *address) {
    return region->start <= (uintptr_t)address && (uintptr_t)address < region->end;
}

Mappings shared_mappings(const Container *container, const void *address) {
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps) stop("cannot read /proc/self/maps (%s); allow that, or use repack's patch for llama.cpp", strerror(errno));
    Region own = {0};
    while (read_region(maps, &own) && !holds(&own, container->bytes)) continue;

    Mappings found = {0};
    fseek(maps, 0, SEEK_SET);
    for (Region region; read_region(maps, &region);) {
        const bool is_same_file = region.inode == own.inode && strcmp(region.device, own.device) == 0;
        const bool is_wanted = address ? holds(&region, address) : region.offset == 0;
        if (!is_same_file || !is_wanted || strcmp(region.access, "r--s") != 0) continue;
        found.count++;
        found.start = (uint8_t *)(region.start - (uintptr_t)region.offset); /* NOLINT(performance-no-int-to-ptr) */
    }
    fclose(maps);
    return found;
}

static uint8_t *page_start(uint8_t *address) { return address - (uintptr_t)address % (uintptr_t)getpagesize(); }

static uint8_t *page_end(uint8_t *address) { return page_start(address + getpagesize() - 1); }

void release_pages(uint8_t *start, size_t size) {
    uint8_t *first = page_end(start);
    uint8_t *end = page_start(start + size);
    if (first < end) madvise(first, (size_t)(end - first), MADV_DONTNEED);
}

uint8_t *new_pages(size_t size) {
    void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) stop("out of memory for a tensor of %zu bytes", size);
    return pages;
}

/* The new pages replace the old in one step, since --check-tensors may be reading them on another thread. */
void rebuild_in_mapping(const Container *container, const rpk_tensor *stored, uint8_t *blocks) {
    uint8_t *start = page_start(blocks);
    const size_t before = (size_t)(blocks - start);
    const size_t through = before + (size_t)stored->size;
    const size_t size = (size_t)(page_end(start + through) - start);

    uint8_t *pages = new_pages(size);
    memcpy(pages, start, before);
    container_rebuild(container, stored, pages + before);
    memcpy(pages + through, start + through, size - through);
    if (mremap(pages, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, start) == MAP_FAILED)
        stop("cannot put tensor '%s' in its place (%s); choose a load mode without mmap", stored->name, strerror(errno));
}
