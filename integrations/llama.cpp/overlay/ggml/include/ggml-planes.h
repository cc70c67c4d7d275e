// Lets a backend that rearranges weights take them already rearranged, as the planes of one of repack's layouts.
//
// A layout's id is a family and a type in lower case, as in "cpu8x8.q4_k". repack's docs/reference/layouts.md gives its
// planes.
#pragma once

#include "ggml-backend.h"

#ifdef __cplusplus
extern "C" {
#endif

struct ggml_plane {
    const char * name;
    const void * data;
    size_t       size;
};

struct ggml_planes_api {
    // The family to which ggml_backend_tensor_set would convert this tensor in a buffer of that type. NULL if it would
    // keep the blocks as they are, or give them a form that has no name. The tensor need not be allocated.
    const char * (*family)(ggml_backend_buffer_type_t buft, const struct ggml_tensor * tensor);

    // Takes the place of ggml_backend_tensor_set, and copies the planes. They come in any order.
    // False, with nothing changed, if one that the tensor's layout needs is missing or has another size.
    bool (*set_planes)(struct ggml_tensor * tensor, const struct ggml_plane * planes, size_t count);

    // A buffer of that type over the caller's memory, which it never writes. A tensor whose layout has one plane is
    // ready once ggml_backend_tensor_alloc has pointed it at that plane. NULL in a backend that must copy.
    ggml_backend_buffer_t (*buffer_from_host_ptr)(ggml_backend_buffer_type_t buft, void * data, size_t size);
};

// For this name, a backend's get_proc_address gives the address of its ggml_planes_api.
#define GGML_PLANES_API_NAME "ggml_planes_api_v1"

// NULL if the backend of that buffer type takes no planes.
static inline const struct ggml_planes_api * ggml_planes_api_of(ggml_backend_buffer_type_t buft) {
    ggml_backend_dev_t device = ggml_backend_buft_get_device(buft);
    ggml_backend_reg_t reg    = device ? ggml_backend_dev_backend_reg(device) : NULL;
    return reg ? (const struct ggml_planes_api *) ggml_backend_reg_get_proc_address(reg, GGML_PLANES_API_NAME) : NULL;
}

#ifdef __cplusplus
}
#endif
