// Holds a container's weights against their digests, before llama.cpp or a backend sees them.

#include "llama-container.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <map>
#include <thread>

static constexpr unsigned MOST_THREADS    = 8; // memory has no bandwidth for more
static constexpr size_t   LEAST_PAGE_SIZE = 4096;

// Calls `work` with each number below `count`, in ascending order but on several threads, until it throws.
static void for_each_in_parallel(size_t count, const std::function<void(size_t)> & work) {
    std::atomic<size_t> next{ 0 };
    const auto          take_turns = [&] {
        try {
            for (size_t index = next++; index < count; index = next++) {
                work(index);
            }
        } catch (...) {
            next = count;
            throw;
        }
    };
    std::vector<std::future<void>> others; // each waits for its thread when it is destroyed
    while (others.size() + 1 < std::min(std::thread::hardware_concurrency(), MOST_THREADS)) {
        // `deferred` is for a process that may start no more threads.
        others.push_back(std::async(std::launch::async | std::launch::deferred, take_turns));
    }
    take_turns();
    for (std::future<void> & other : others) {
        other.get();
    }
}

// With --numa, llama.cpp reads nothing ahead, so that each page lands on the node of the thread that uses it.
static bool is_numa() {
    ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    if (!cpu) {
        return false;
    }
    void * ask = ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(cpu), "ggml_backend_cpu_is_numa");
    return ask && ((bool (*)()) ask)();
}

static void touch_pages(const volatile uint8_t * data, size_t size) {
    for (size_t offset = 0; offset < size; offset += LEAST_PAGE_SIZE) {
        (void) data[offset];
    }
}

void llama_container::check_plane(const rpk_tensor & stored, int plane, const void * data) const {
    rpk_error error;
    if (checks_weights && !rpk_check_plane(contents.get(), &stored, plane, data, &error)) {
        refuse(name, error);
    }
}

// Lists the wanted weights as they lie in the file. Of two that use the same bytes, it lists one.
std::vector<const llama_container::weight *> llama_container::in_file_order(
    const std::function<bool(const weight &)> & is_wanted) const {
    std::map<size_t, const weight *> by_offset;
    for (const auto & [tensor, w] : weights) {
        if (is_wanted(w) && w.stored->size > 0) {
            by_offset.emplace(w.begin(), &w);
        }
    }
    std::vector<const weight *> ordered;
    for (const auto & [offset, w] : by_offset) {
        ordered.push_back(w);
    }
    return ordered;
}

void llama_container::check_in_mapping(const llama_mmap & mapping, const std::vector<const weight *> & wanted) const {
    std::vector<std::pair<const weight *, size_t>> pieces;
    for (const weight * w : wanted) {
        for (size_t piece = 0; piece < w->stored->piece_count; piece++) {
            pieces.emplace_back(w, piece);
        }
    }
    for_each_in_parallel(pieces.size(), [&](size_t index) {
        const auto [w, piece] = pieces[index];
        const uint8_t * plane = (const uint8_t *) mapping.addr() + w->begin();
        rpk_error       error;
        if (!rpk_check_piece(contents.get(), w->stored, w->plane(), piece, plane, &error)) {
            refuse(name, error);
        }
    });
}

// This is also the prefetch. The mapping's own is only advice, of which Linux follows the first few megabytes.
void llama_container::read_mapped(const llama_model_loader & ml) const {
    if (ml.mappings.empty()) {
        return;
    }
    const llama_mmap & mapping  = *ml.mappings[0];
    const auto         resident = in_file_order([&](const weight & w) { return is_read_from_mapping(ml, w); });
    if (!checks_weights) {
        if (!is_numa()) {
            for (const weight * w : resident) {
                touch_pages((const uint8_t *) mapping.addr() + w->begin(), w->stored->size);
            }
        }
        return;
    }
    check_in_mapping(mapping, resident);

    // Nothing tells when a lazy tensor's rows are first used, so it is checked now. A mapping of its own reads ahead,
    // which the loader's does not do there, and leaves none of the pages in this process.
    const auto is_lazy = [&](const weight & w) { return w.via == RPK_FROM_SOURCE && ml.lazy.has(w.placement.tensor); };
    for (const weight * w : in_file_order(is_lazy)) {
        check_in_mapping(llama_mmap(ml.files[0].get(), /*prefetch =*/ 0), { w });
    }
}
