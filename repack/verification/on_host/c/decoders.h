/* Decodes ggml's common types. It shares no code with ggml, with repack's packer or with repack's kernels, since it is
 * their judge. Tests hold it equal to the gguf package, bit for bit. */
#ifndef REPACK_REFERENCE_DECODERS_H
#define REPACK_REFERENCE_DECODERS_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && !defined(__SANITIZE_ADDRESS__)
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORISED
#endif
/* A helper that is not inlined would be compiled without the wide vectors of its caller. */
#define INLINED static inline __attribute__((always_inline, unused))

enum {
    GROUP = 16, /* weights, which share their scale in every type */
    RUN = 256,  /* weights that are unpacked at once: whole blocks of every type */
};

/* Weight i is scales[i / GROUP] * codes[i] - minimums[i / GROUP]. */
typedef struct {
    int8_t codes[RUN];
    float scales[RUN / GROUP];
    float minimums[RUN / GROUP];
} Run;

/* A type has one of the two functions. */
typedef struct {
    const char *name;
    ptrdiff_t block_weights;
    ptrdiff_t block_bytes;
    void (*unpack)(const uint8_t *restrict blocks, ptrdiff_t count, Run *restrict run);
    void (*widen)(const uint8_t *restrict numbers, ptrdiff_t count, float *restrict weights);
} Decoder;

typedef union {
    float value;
    uint32_t bits;
} FloatBits;

INLINED float float_of_bits(uint32_t bits) { return (FloatBits){.bits = bits}.value; }

INLINED uint32_t bits_of_float(float value) { return (FloatBits){.value = value}.bits; }

/* NULL for a type that has no decoder here. */
const Decoder *reference_decoder(const char *name);

#endif
