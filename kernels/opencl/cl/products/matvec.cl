// Matrix times vector (GEMV): y[p, y_first + m] = row m of expert ids[p] times row p / picks of the f32 x.
// With E = 0 the tensor is a plain matrix, and ids is not read. Positions with other banks' ids write nothing.
//
// A work-group takes `group_rows` rows and TOKENS positions. It quantises x into local memory itself, STAGED_BLOCKS at
// a time, which costs less than another launch. The items that share a row take turns along it, and their sums are
// added in a fixed order. With several TOKENS the matrix must be plain, and a last argument counts the positions.
// Groups: (ceil(M / group_rows), ceil(positions / TOKENS)). Items: at most ITEMS, and a multiple of group_rows, a power
// of two.

#if TOKENS == 1
#define POSITIONS_PARAM
#define TOKENS_FROM(position) 1u
#else
#define POSITIONS_PARAM , uint N
#define TOKENS_FROM(position) min((uint)TOKENS, N - (position))
#endif

// A GPU is quickest if it multiplies the tokens that a last group lacks too.
#ifdef ON_CPU
#define LOOPED_TOKENS(tokens) (tokens)
#else
#define LOOPED_TOKENS(tokens) TOKENS
#endif

#ifdef DOT_PTX
#undef STAGED_BLOCKS
#define STAGED_BLOCKS STAGED_BLOCKS_IN_PTX
#define READS_AT_ONCE (TOKENS < 4 ? 4 : TOKENS)  // of activations, whose loads overlap
#endif

// A whole run for several tokens is more code than a phone's compiler should get.
#if TOKENS == 1 || defined(DOT_PTX)
#define UNROLL_RUN UNROLL
#else
#define UNROLL_RUN _Pragma("unroll 1")
#endif

typedef struct {
    uint8 codes[TOKENS][STAGED_BLOCKS];
    XScales scales[TOKENS][STAGED_BLOCKS];
} StagedX;

// Quantises that many blocks of each of `tokens` rows of x, which has B blocks in a row.
void stage_x(local StagedX *staged, global const float16 *x, uint B, uint tokens, uint blocks) {
    const uint me = get_local_id(0), items = get_local_size(0);
#ifdef DOT_PTX
    if (items % WARP == 0) {
#define BLOCK_OF_READ(i) min(first + (i) / TOKENS * QUADS + me % WARP / 4, blocks - 1)
        const uint warp_blocks = READS_AT_ONCE / TOKENS * QUADS, t = me % 4;
        for (uint first = me / WARP * warp_blocks; first < blocks; first += items / WARP * warp_blocks) {
            float8 values[READS_AT_ONCE];
            UNROLL for (uint i = 0; i < READS_AT_ONCE; i++)
                values[i] = ((global const float8 *)x)[4 * (min(i % TOKENS, tokens - 1) * B + BLOCK_OF_READ(i)) + t];
            UNROLL for (uint i = 0; i < READS_AT_ONCE; i++) {
                const uint n = i % TOKENS, b = BLOCK_OF_READ(i);
                const Quarter quarter = quantize_quarter(values[i]);
                ((local uint2 *)&staged->codes[n][b])[t] = quarter.codes;
                if (t == 0) staged->scales[n][b] = quarter.scales;
            }
        }
        return;
    }
#endif
    for (uint i = me; i < LOOPED_TOKENS(tokens) * blocks; i += items) {
        const uint n = TOKENS == 1 ? 0 : i / blocks, b = i - n * blocks;
        const Quantized quantized = quantize_block(x + 2 * (min(n, tokens - 1) * B + b));
        staged->codes[n][b] = quantized.codes;
        staged->scales[n][b] = x_scales_of(quantized.codes, quantized.scales);
    }
}

// Neighbouring items read neighbouring bytes. So they take neighbouring blocks where a row's blocks lie side by side,
// and else neighbouring rows, with a run of eight blocks to a turn.
#ifdef BLOCKS_LIE_IN_ROWS
#define ROW_OF_ITEM (me / turns)
#define TURN_OF_ITEM (me % turns)
#define FIRST_BLOCK_OF_TURN turn
#else
#define ROW_OF_ITEM (me & (group_rows - 1))
#define TURN_OF_ITEM (me >> log2_rows)
#define FIRST_BLOCK_OF_TURN (RUN_BLOCKS * turn)
#endif

kernel void matvec(PLANE_PARAMS, global const float16 *restrict x, global const uint *restrict ids,
                   global float *restrict y, uint M, uint K, uint y_stride, uint y_first, uint first_expert, uint E,
                   uint picks, uint group_rows POSITIONS_PARAM) {
    local StagedX staged;
    local float partial_sums[TOKENS][ITEMS];
    const uint me = get_local_id(0), items = get_local_size(0), B = K / 32;
    const uint position = group_y() * TOKENS, tokens = TOKENS_FROM(position);
    const uint log2_rows = 31 - clz(group_rows), turns = items >> log2_rows;
    const uint row = ROW_OF_ITEM, turn = TURN_OF_ITEM, m = group_x() * group_rows + row;
    uint e = TOKENS > 1 || E == 0 ? 0 : ids[position] - first_expert;  // @expert
    bool wanted = m < M && (E == 0 || e < E);  // @wanted
    x += (Index)(position / picks) * 2 * B;

    float sums[TOKENS];
    UNROLL for (uint n = 0; n < TOKENS; n++) sums[n] = 0.0f;
    uint first = 0;
    do {  // not `for`: CPU drivers are slow or wrong on barriers that may be skipped
        const uint blocks = min((uint)STAGED_BLOCKS, B - first);
        stage_x(&staged, x + 2 * first, B, tokens, blocks);
        barrier(CLK_LOCAL_MEM_FENCE);
        for (uint start = FIRST_BLOCK_OF_TURN; wanted && start < blocks; start += RUN_BLOCKS * turns) {
            UNROLL_RUN for (uint j = 0; j < RUN_BLOCKS; j++) {
                // Past the end of the row the first block stands in, so that no branch comes between the loads.
#ifdef BLOCKS_LIE_IN_ROWS
                const bool exists = start + j * turns < blocks;
                const uint b = exists ? start + j * turns : start, in_run = b % RUN_BLOCKS;
                const uint run = (first + b) / RUN_BLOCKS;
#else
                const bool exists = j < blocks_in_run(blocks - start);
                const uint in_run = exists ? j : 0, b = start + in_run;
                const uint run = (first + start) / RUN_BLOCKS;
#endif
                if (TOKENS == 1 && IS_SKIPPED(staged.scales[0][b])) continue;
                const Block block = read_block(PLANES, M, K, e, m, run, in_run);
                UNROLL for (uint n = 0; n < LOOPED_TOKENS(tokens); n++) {
                    const float with_block = add_block(sums[n], block, staged.codes[n][b], staged.scales[n][b]);
                    sums[n] = exists ? with_block : sums[n];
                }
            }
        }
        UNROLL for (uint n = 0; n < TOKENS; n++) partial_sums[n][turn * group_rows + row] = sums[n];
        barrier(CLK_LOCAL_MEM_FENCE);
        first += STAGED_BLOCKS;
    } while (first < B);

    // Of the items that share a row, each adds up the sums of other tokens.
    for (uint n = turn; wanted && n < tokens; n += turns) {
        float sum = 0.0f;
#pragma unroll 8
        for (uint other = row; other < items; other += group_rows) sum += partial_sums[n][other];
        Index at = (Index)(position + n) * y_stride + y_first + m;  // @result
        y[at] = sum;
    }
}
