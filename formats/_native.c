/* The packer's inner loops. streams.py and packing.py define the results; tests hold the two equal.
 *
 * It knows no layout: each call brings one step for each plane, taken from the declarations. Rows are worked
 * in strips that stay in the cache, so the source is read once for all planes. The loops are plain C with
 * constant trip counts, which compilers vectorise on x86-64 and Arm alike. Little-endian hosts only. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <string.h>

#if defined(_MSC_VER)
#define INLINE static __forceinline
#define restrict __restrict
#else
#define INLINE static inline __attribute__((always_inline))
#endif
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && !defined(__SANITIZE_ADDRESS__)
#define WIDEST_VECTORS __attribute__((target_clones("avx2", "default")))
#else
#define WIDEST_VECTORS
#endif

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef Py_ssize_t count;

enum { COPY, LINEAR, PADDED, KVALUES, NEGATIVE_ZEROS, TWICE, NEGATED, TIMES, EXPONENT, K_SCALES, K_MINS, Q6_SCALES };
enum { MAX_PLANES = 8, TILE = 64, STRIP_BYTES = 1 << 17 };

typedef struct { count experts, rows, padded_rows, row_blocks, block_bytes; } Geometry;
typedef struct { count op, offset, size, bits, span, factor, group, unit; Py_buffer plane; } Step;

INLINE u16 load16(const u8 *p) { u16 v; memcpy(&v, p, 2); return v; }
INLINE u32 load32(const u8 *p) { u32 v; memcpy(&v, p, 4); return v; }
INLINE void store16(u8 *p, u32 v) { u16 narrow = (u16)v; memcpy(p, &narrow, 2); }
INLINE void store32(u8 *p, u32 v) { memcpy(p, &v, 4); }
INLINE float as_float(u32 bits) { float v; memcpy(&v, &bits, 4); return v; }
INLINE u32 as_bits(float v) { u32 bits; memcpy(&bits, &v, 4); return bits; }

/* Infinities and NaNs come out finite; the caller refuses such blocks. */
INLINE float from_half(u32 half) {
    u32 size = half & 0x7FFF;
    float value = size < 0x400 ? (float)size * 0x1p-24f : as_float((size << 13) + (112u << 23));
    return as_float(as_bits(value) | (half & 0x8000) << 16);
}

/* Rounds to nearest, ties to even, without a branch. Adding 0.5 leaves a subnormal's rounded bits in the mantissa. */
INLINE u32 to_half(float value) {
    int32_t size = (int32_t)(as_bits(value) & 0x7FFFFFFF);
    int32_t subnormal = (int32_t)(as_bits(as_float((u32)size) + 0.5f) - as_bits(0.5f));
    int32_t normal = ((size + 0xFFF + (size >> 13 & 1)) >> 13) - (112 << 10);
    int32_t is_small = -(size < 113 << 23);
    int32_t half = (subnormal & is_small) | (normal & ~is_small);
    return (u32)(half < 0x7C00 ? half : 0x7C00) | (as_bits(value) >> 16 & 0x8000);
}

INLINE void move_fixed(u8 *restrict to, count to_step, const u8 *restrict from, count from_step, count n, count size) {
    for (count i = 0; i < n; i++) memcpy(to + i * to_step, from + i * from_step, (size_t)size);
}

/* A strided copy. The usual sizes are spelt out so that each becomes a few instructions instead of a call. */
INLINE void move(u8 *to, count to_step, const u8 *from, count from_step, count n, count size) {
#define CASE(bytes) case bytes: move_fixed(to, to_step, from, from_step, n, bytes); break
    switch (size) {
        CASE(0); CASE(1); CASE(2); CASE(4); CASE(12); CASE(16); CASE(32);
    default: move_fixed(to, to_step, from, from_step, n, size);
    }
#undef CASE
}

/* In each run of n = 8/bits bytes, transposes the n×n codes. */
INLINE u64 swap_bytes_with_levels(u64 word, int bits) {
#define SWAP(mask, distance) (t = (word ^ word >> (distance)) & (mask), word ^= t ^ t << (distance))
    u64 t;
    if (bits == 4) SWAP(0x00F000F000F000F0u, 4);
    if (bits == 2) SWAP(0x00CC00CC00CC00CCu, 6), SWAP(0x0000F0F00000F0F0u, 12);
    if (bits == 1) SWAP(0x00AA00AA00AA00AAu, 7), SWAP(0x0000CCCC0000CCCCu, 14), SWAP(0x00000000F0F0F0F0u, 28);
    return word;
#undef SWAP
}

/* Reorders contiguous codes in place, between GGUF's order and linear order. */
INLINE void reorder_fixed(u8 *codes, count nbytes, int bits, int span, int inverse) {
    const int levels = 8 / bits, width = span / levels;
    u8 before[64];
    for (int pass = 0; pass < 2; pass++) {
        if (pass == inverse) {
            for (count at = 0; at < nbytes; at += 8) {
                u64 word;
                memcpy(&word, codes + at, 8);
                word = swap_bytes_with_levels(word, bits);
                memcpy(codes + at, &word, 8);
            }
        } else for (u8 *run = codes; run < codes + nbytes; run += span) {
            memcpy(before, run, (size_t)span);
            for (int i = 0; i < width; i++)
                for (int level = 0; level < levels; level++) {
                    if (inverse) run[i * levels + level] = before[level * width + i];
                    else run[level * width + i] = before[i * levels + level];
                }
        }
    }
}

#define CODE_ORDERS(X) X(4, 16) X(4, 32) X(4, 64) X(2, 32) X(1, 32)

INLINE void reorder(u8 *codes, count nbytes, const Step *step, int inverse) {
#define ORDER(b, s) if (step->bits == b && step->span == s) reorder_fixed(codes, nbytes, b, s, inverse);
    CODE_ORDERS(ORDER)
#undef ORDER
}

INLINE u8 kvalue(u8 code) {
    u8 size = code & 7;
    size = (u8)(size + (size > 4) + (size > 5) + (size > 6 ? 3 : 0));
    return code & 8 ? (u8)-size : size;
}

INLINE u8 code_of_kvalue(u8 value) {
    u8 size = value & 0x80 ? (u8)-value : value;
    return (u8)((size < 4 ? size : 4) + (size >= 6) + (size >= 8) + (size >= 12) + (value >> 4 & 8));
}

INLINE void merge_k_scales(u8 *restrict out, const u8 *restrict block, int mins) {
    u32 first = load32(block + 4 + 4 * mins), nibbles = load32(block + 12) >> 4 * mins;
    u32 low = first & 0x3F3F3F3F, high = (nibbles & 0x0F0F0F0F) | (first >> 2 & 0x30303030);
    float d = from_half(load16(block + 2 * mins));
    int32_t values[8];
    u32 halves[8];
    for (int j = 0; j < 4; j++) values[j] = (int32_t)(low >> 8 * j & 63), values[j + 4] = (int32_t)(high >> 8 * j & 63);
    for (int j = 0; j < 8; j++) halves[j] = to_half(d * (float)values[j]);
    for (int j = 0; j < 8; j++) {
        if (mins) store16(out + 2 * j, halves[j]);
        else store32(out + 4 * j, halves[j] | halves[j] << 16);
    }
}

#define EACH_BLOCK for (count i = 0; i < n; i++, block += block_bytes, stream += size)

WIDEST_VECTORS static void from_blocks(u8 *restrict stream, const u8 *restrict block, count block_bytes, count n,
                                       const Step *step) {
    const count size = step->size, at = step->offset;
    switch (step->op) {
    case COPY:
    case LINEAR:
        move(stream, size, block + at, block_bytes, n, size);
        if (step->op == LINEAR) reorder(stream, n * size, step, 0);
        break;
    case PADDED:
        move(stream, size, block, block_bytes, n, at);
        move(stream + at + 2, size, block + at, block_bytes, n, block_bytes - at);
        EACH_BLOCK store16(stream + at, 0);
        break;
    case KVALUES:
        EACH_BLOCK {
            for (int j = 0; j < 16; j++) stream[j] = kvalue(block[at + j] & 15);
            for (int j = 0; j < 16; j++) stream[j + 16] = kvalue(block[at + j] >> 4);
        }
        break;
    case NEGATIVE_ZEROS:
        EACH_BLOCK {
            u32 flags = 0;
            for (int j = 0; j < 4; j++) {
                u32 word = load32(block + at + 4 * j);
                flags |= (word >> 3 & ~(word | word >> 1 | word >> 2) & 0x11111111) << j;
            }
            store32(stream, flags);
        }
        break;
    case TWICE: EACH_BLOCK store32(stream, load16(block + at) * 0x10001u); break;
    case NEGATED: EACH_BLOCK store16(stream, load16(block + at) ^ 0x8000u); break;
    case TIMES: EACH_BLOCK store16(stream, to_half(from_half(load16(block + at)) * (float)step->factor)); break;
    case EXPONENT:
        EACH_BLOCK {
            u32 e = block[0];
            store32(stream, (e > 143 ? 0x7C00 : e > 113 ? (e - 113) << 10 : e > 103 ? 1u << (e - 104) : 0) * 0x10001u);
        }
        break;
    case K_SCALES: EACH_BLOCK merge_k_scales(stream, block, 0); break;
    case K_MINS: EACH_BLOCK merge_k_scales(stream, block, 1); break;
    case Q6_SCALES:
        EACH_BLOCK {
            float d = from_half(load16(block + 208));
            for (int j = 0; j < 16; j++) store16(stream + 2 * j, to_half(d * (float)(int8_t)block[192 + j]));
        }
        break;
    }
}

/* Overwrites `stream`. */
WIDEST_VECTORS static void into_blocks(u8 *restrict stream, u8 *restrict block, count block_bytes, count n,
                                       const Step *step) {
    const count size = step->size, at = step->offset;
    switch (step->op) {
    case COPY:
    case LINEAR:
        if (step->op == LINEAR) reorder(stream, n * size, step, 1);
        move(block + at, block_bytes, stream, size, n, size);
        break;
    case PADDED:
        move(block, block_bytes, stream, size, n, at);
        move(block + at, block_bytes, stream + at + 2, size, n, block_bytes - at);
        break;
    case KVALUES:
        for (count j = 0; j < n * size; j++) stream[j] = code_of_kvalue(stream[j]);
        EACH_BLOCK for (int j = 0; j < 16; j++) block[at + j] = (u8)(stream[j] | stream[j + 16] << 4);
        break;
    case NEGATIVE_ZEROS:
        EACH_BLOCK {
            u32 flags = load32(stream);
            for (int j = 0; flags && j < 4; j++)
                store32(block + at + 4 * j, load32(block + at + 4 * j) | (flags >> j & 0x11111111) << 3);
        }
        break;
    case TWICE: move(block + at, block_bytes, stream, size, n, 2); break;
    case NEGATED: EACH_BLOCK store16(block + at, load16(stream) ^ 0x8000u); break;
    }
}

/* Moves `rows` streams, from row `top` of an expert on, between `strip` and their places in the plane. */
WIDEST_VECTORS static void place(u8 *strip, const Geometry *g, const Step *step, count expert, count top, count rows,
                                 int inverse) {
    const count row_bytes = g->row_blocks * step->size, group = step->group, unit = step->unit;
    u8 *at = (u8 *)step->plane.buf + (expert * g->padded_rows + top - top % group) * row_bytes + top % group * unit;
    if (group == 1) memcpy(inverse ? strip : at, inverse ? at : strip, (size_t)(rows * row_bytes));
    else for (count column = 0; column < row_bytes; column += unit, at += group * unit) {
        if (inverse) move(strip + column, row_bytes, at, unit, rows, unit);
        else move(at, unit, strip + column, row_bytes, rows, unit);
    }
}

static int run(u8 *blocks, const Geometry *g, const Step *steps, count n_steps, int inverse) {
    const count row_bytes = g->row_blocks * g->block_bytes;
    count height = TILE, widest = 0;
    while (height > 16 && height * row_bytes > STRIP_BYTES) height /= 2;
    for (count s = 0; s < n_steps; s++) widest = steps[s].size > widest ? steps[s].size : widest;
    u8 *strip = malloc((size_t)(height * g->row_blocks * widest)), *ragged = malloc((size_t)(height * row_bytes));
    const int ok = strip && ragged;
    const count last = inverse ? g->rows : g->padded_rows;
    for (count expert = 0; ok && expert < g->experts; expert++)
        for (count top = 0; top < last; top += height) {
            const count rows = last - top < height ? last - top : height, real = g->rows - top;
            u8 *source = real > 0 ? blocks + (expert * g->rows + top) * row_bytes : NULL;
            if (real < rows) {
                memset(ragged, 0, (size_t)(rows * row_bytes));
                if (source) memcpy(ragged, source, (size_t)(real * row_bytes));
                source = ragged;
            }
            for (const Step *step = steps; step < steps + n_steps; step++) {
                if (inverse && step->op >= TIMES) continue;
                if (!inverse) from_blocks(strip, source, g->block_bytes, rows * g->row_blocks, step);
                place(strip, g, step, expert, top, rows, inverse);
                if (inverse) into_blocks(strip, source, g->block_bytes, rows * g->row_blocks, step);
            }
        }
    free(strip);
    free(ragged);
    return ok;
}

/* Whether a step stays inside a block, its own stream and its plane. */
static int step_fits(const Step *s, const Geometry *g) {
    const count taken[] = {s->size, s->size, 0, 16, 16, 2, 2, 2, 1, 16, 16, 210};
    const count made[] = {s->size, s->size, g->block_bytes + 2, 32, 4, 4, 2, 2, 4, 32, 16, 32};
    if (s->op < COPY || s->op > Q6_SCALES || s->size < 1 || s->size > 256 || s->size != made[s->op]) return 0;
    if (s->offset < 0 || s->offset > g->block_bytes - taken[s->op] || s->unit < 1) return 0;
#define ORDER(b, sp) || (s->bits == b && s->span == sp && s->size % sp == 0)
    if (!(s->op != LINEAR CODE_ORDERS(ORDER))) return 0;
#undef ORDER
    const count row_bytes = g->row_blocks * s->size;
    return (s->group == 1 || s->group == g->padded_rows || (s->group == TILE && g->padded_rows % TILE == 0)) &&
           row_bytes % s->unit == 0 && (double)g->experts * g->padded_rows * row_bytes == (double)s->plane.len;
}

static PyObject *call(PyObject *args, int inverse) {
    Py_buffer blocks;
    Geometry g;
    PyObject *list;
    Step steps[MAX_PLANES];
    count n = 0;
    if (!PyArg_ParseTuple(args, inverse ? "w*(nnnnn)O!" : "y*(nnnnn)O!", &blocks, &g.experts, &g.rows, &g.padded_rows,
                          &g.row_blocks, &g.block_bytes, &PyList_Type, &list))
        return NULL;
    int ok = g.experts > 0 && g.rows > 0 && g.padded_rows >= g.rows && g.row_blocks > 0 && g.block_bytes > 0 &&
             (double)g.experts * g.rows * g.row_blocks * g.block_bytes == (double)blocks.len &&
             PyList_Size(list) > 0 && PyList_Size(list) <= MAX_PLANES;
    while (ok && n < PyList_Size(list)) {
        Step *s = &steps[n];
        ok = PyArg_ParseTuple(PyList_GetItem(list, n), inverse ? "nnnnnnnny*" : "nnnnnnnnw*", &s->op, &s->offset,
                              &s->size, &s->bits, &s->span, &s->factor, &s->group, &s->unit, &s->plane);
        if (ok) n++, ok = step_fits(s, &g);
    }
    if (ok) {
        Py_BEGIN_ALLOW_THREADS
        ok = run(blocks.buf, &g, steps, n, inverse);
        Py_END_ALLOW_THREADS
        if (!ok) PyErr_NoMemory();
    } else if (!PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, "the buffers do not fit the geometry");
    while (n--) PyBuffer_Release(&steps[n].plane);
    PyBuffer_Release(&blocks);
    return ok ? Py_NewRef(Py_None) : NULL;
}

static PyObject *pack(PyObject *module, PyObject *args) { (void)module; return call(args, 0); }
static PyObject *unpack(PyObject *module, PyObject *args) { (void)module; return call(args, 1); }

static PyMethodDef methods[] = {{"pack", pack, METH_VARARGS, NULL}, {"unpack", unpack, METH_VARARGS, NULL}, {0}};
static PyModuleDef definition = {.m_base = PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModule_Create(&definition); }
