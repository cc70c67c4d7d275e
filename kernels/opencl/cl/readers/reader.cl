// What the readers share.
//
// A reader defines `Block read_block(READ_PARAMS)`: block 8 * run + j of row m of expert e, in a tensor of M rows
// (before padding) and K columns. PLANE_PARAMS names the layout's planes. The block comes as two numbers, so that a
// kernel that unrolls j reads what a run of eight blocks shares just once. A reader defines
// BLOCKS_LIE_IN_ROWS if a block's codes lie beside those of the next block, and not of the next row.
//
// A reader that defines HAS_STORED also reads in two steps, so that a kernel can work while its loads are on their way:
// `Stored read_stored(READ_PARAMS)` only loads, and `Block decode_stored(Stored stored, uint j)` does the rest.
// With HAS_READ_BITS, the codes are in that type's member `bits`, and `Bits read_bits(READ_PARAMS)` gives them alone.
// TRANSPOSED_ROWS is then defined if they are TRANSPOSED_BITS of planes that high.
#define READ_PARAMS PLANE_PARAMS, uint M, uint K, uint e, uint m, uint run, uint j
#define RUN_BLOCKS 8
#ifdef ON_CPU  // PoCL would leave it a call, which takes a third of a product with one token
__attribute__((always_inline)) Block read_block(READ_PARAMS);
#endif

uint source_blocks_in_row(uint K) { return K / 32 / BLOCKS_PER_SOURCE_BLOCK; }
uint source_block(uint run, uint j) {
    return run * (RUN_BLOCKS / BLOCKS_PER_SOURCE_BLOCK) + j / BLOCKS_PER_SOURCE_BLOCK;
}

// How many of a run's blocks exist, when the row has `left` more. The compiler can see that a source block is whole.
uint blocks_in_run(uint left) { return BLOCKS_PER_SOURCE_BLOCK == RUN_BLOCKS ? RUN_BLOCKS : left; }

#ifndef DECODE_SCALARS
#define DECODE_SCALARS(fields) (float2)(from_half((fields).x), from_half((fields).y))
#endif

// Entry i of a plane of whole `s` fields. For a type without them, it takes what it needs from the reader's `bits`.
#if SUB_SCALE_BYTES == 16
#define READ_SUB_SCALES(i) ((global const uint4 *)s_plane)[i]
#elif SUB_SCALE_BYTES == 12
#define READ_SUB_SCALES(i) (uint4)(vload3(i, (global const uint *)s_plane), 0u)
#elif SUB_SCALE_BYTES == 8
#define READ_SUB_SCALES(i) (uint4)(((global const uint2 *)s_plane)[i], 0u, 0u)
#elif SUB_SCALE_BYTES == 6
#define READ_SUB_SCALES(i) (uint4)(READ_WORD(s_plane, i), (uint)READ_16_BITS(sh_plane, i), 0u, 0u)
#elif SUB_SCALE_BYTES == 4
#define READ_SUB_SCALES(i) (uint4)(READ_WORD(s_plane, i), 0u, 0u, 0u)
#elif defined(SUB_SCALE_IN)
#define READ_SUB_SCALES(i) (uint4)(SUB_SCALE_IN(bits))
#elif SUB_SCALE_BYTES == 0
#define READ_SUB_SCALES(i) (uint4)(0u)
#else
#error "no reader takes sub-scales of this size"
#endif

// Word i of the `q` plane, which may be an image.
#ifdef CODE_IMAGE
#define READ_CODE_WORD(i) read_imageui(q_plane, (int)(i)).x
#else
#define READ_CODE_WORD(i) READ_WORD(q_plane, i)
#endif

// A block's words of `q` and of `qh`, from word i on and `stride` apart.
#if Q_BYTES >= 16
#define READ_LOW_WORDS(i, stride)                                                                  \
    (uint4)(READ_CODE_WORD(i), READ_CODE_WORD((i) + (stride)), READ_CODE_WORD((i) + 2 * (stride)), \
            READ_CODE_WORD((i) + 3 * (stride)))
#elif Q_BYTES == 8
#define READ_LOW_WORDS(i, stride) (uint4)(READ_CODE_WORD(i), READ_CODE_WORD((i) + (stride)), 0u, 0u)
#elif Q_BYTES == 4
#define READ_LOW_WORDS(i, stride) (uint4)(READ_CODE_WORD(i), 0u, 0u, 0u)
#else
#error "no reader takes codes of this size"
#endif
#if QH_BYTES == 8
#define READ_HIGH_WORDS(i, stride) (uint2)(READ_WORD(qh_plane, i), READ_WORD(qh_plane, (i) + (stride)))
#elif QH_BYTES == 4 || QH_BYTES == 2 || QH_BYTES == 1
#define READ_HIGH_WORDS(i, stride) (uint2)(READ_WORD(qh_plane, i), 0u)
#elif QH_BYTES == 0
#define READ_HIGH_WORDS(i, stride) (uint2)(0u)
#else
#error "no reader takes this many high bits"
#endif

#ifdef HAS_SIGNS
#define READ_SIGNS(i) READ_WORD(signs_plane, i)
#else
#define READ_SIGNS(i) 0u
#endif

// Initialises the Bits of row m, from u32 planes of the axes [block, word in the block, row], `rows` rows high.
#define TRANSPOSED_BITS(block, rows, m)                                                           \
    {READ_LOW_WORDS((block) * (Q_BYTES / 4) * (rows) + (m), rows), TRANSPOSED_QH(block, rows, m), \
     READ_SIGNS((block) * (rows) + (m))}
#if QH_BYTES % 4  // several blocks share a word
#define TRANSPOSED_QH(block, rows, m) \
    READ_HIGH_WORDS((block) / (4 / QH_BYTES) * (rows) + (m), rows) >> ((uint)(block) * QH_BYTES % 4 * 8)
#else
#define TRANSPOSED_QH(block, rows, m) READ_HIGH_WORDS((block) * (QH_BYTES / 4) * (rows) + (m), rows)
#endif

// What is stored of a block, where the planes hold its codes in linear order and the source's own scales.
typedef struct {
    Bits bits;
    uint2 scalars;
    uint4 sub_scales;
} Fields;

Block decode_fields(Fields fields, uint j) {
    return scaled_block(linear_codes(fields.bits), DECODE_SCALARS(fields.scalars), fields.sub_scales, j);
}
