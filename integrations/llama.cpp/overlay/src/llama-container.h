// Loads a model from a repack container: a GGUF whose weights already have the layouts that kernels read.
// llama_model_loader calls the public methods in the order in which they stand here.
#pragma once

#include "llama-impl.h"
#include "llama-model-loader.h"
#include "llama-placement.h"

#include "../vendor/repack/rpk.h"

#include <functional>
#include <memory>
#include <unordered_map>
#include <vector>

// The library of `repack run` stands aside where it finds this symbol.
extern "C" LLAMA_API void llama_reads_repack_containers(void);

class llama_container {
  public:
    // For a file that ggml could not open: throws the cause if it is a container, or was made of one.
    static void explain_refusal(const std::string & path);

    // Checks the header of the loader's first file, which `name` calls it in messages. Null for an ordinary GGUF.
    static std::shared_ptr<llama_container> open(const llama_model_loader & ml, const std::string & name);

    // Shows `ml` the source model's tensors in place of the container's planes.
    void list_tensors(llama_model_loader & ml) const;

    // Decides how each placed tensor will get its weights.
    void choose_routes(const llama_model_loader & ml);

    // The parts of the file that the loader's mapping is not to read ahead.
    llama_mmap::ranges not_to_prefetch(const llama_model_loader & ml) const;

    // Reads all that will be used from the mapping, and checks it. Whatever else `load` reads, it checks there.
    void read_mapped(const llama_model_loader & ml) const;

    // Points those tensors of `ctx` at the mapped file that can be used where they lie, and adds their buffers.
    // `source_device` is the device that can so use a source's blocks, if there is one. True if that was all of them.
    bool map(const llama_model_loader & ml, ggml_context * ctx, ggml_backend_dev_t source_device,
             std::vector<ggml_backend_buffer_ptr> & buffers);

    // Fills a tensor that has been allocated. False if the loader is to do that, as from a GGUF.
    bool load(llama_model_loader & ml, ggml_tensor * tensor, llama_mlocks * locks);

  private:
    struct weight {
        llama_placement    placement;
        const rpk_tensor * stored;
        rpk_route          via;
        bool               mapped = false;

        // Of the bytes that it can use where they lie.
        int    plane() const { return via == RPK_FROM_SOURCE ? RPK_RAW_PLANE : 0; }
        size_t begin() const { return via == RPK_FROM_SOURCE ? stored->raw_offset : stored->planes[0].offset; }
        size_t end() const { return begin() + stored->size; }
    };

    using bytes = std::vector<no_init<uint8_t>>;

    [[noreturn]] static void refuse(const std::string & name, const rpk_error & error);
    void judge_routes(const llama_model_loader & ml) const;

    static bool is_read_from_mapping(const llama_model_loader & ml, const weight & w);
    std::vector<const weight *> in_file_order(const std::function<bool(const weight &)> & is_wanted) const;
    void check_plane(const rpk_tensor & stored, int plane, const void * data) const;
    void check_in_mapping(const llama_mmap & mapping, const std::vector<const weight *> & wanted) const;

    static bool can_map_planes(const llama_model_loader & ml, const weight & w);
    static ggml_backend_buffer_t map_run(const llama_model_loader & ml, const std::vector<weight *> & run,
                                         ggml_backend_dev_t source_device);
    void keep_mapped(llama_model_loader & ml, const weight & w, llama_mlocks * locks);
    std::vector<ggml_plane> read_planes(const llama_model_loader & ml, const rpk_tensor & stored, bool for_restore);
    void set_source(const llama_model_loader & ml, const weight & w);
    void set_planes(const llama_model_loader & ml, const weight & w);
    void set_rebuilt(const llama_model_loader & ml, const weight & w);
    const void * rebuild(const llama_model_loader & ml, const rpk_tensor & stored, void * blocks);

    std::unique_ptr<rpk_container, decltype(&rpk_close)> contents{ nullptr, rpk_close };
    std::unordered_map<const ggml_tensor *, weight>      weights;
    std::string                                          name;
    bool                                                 checks_weights = true;

    // Kept from one tensor to the next, since fresh memory would fault at every page.
    bytes plane_buffer;
    bytes block_buffer;
};
