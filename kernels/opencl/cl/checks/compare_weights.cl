// Holds `rows` rows of weights, as `dequantize` wrote them, against the source's rows from `first_row` on. On the way
// it multiplies the source's weights by two base probes, f32 [2, K], to give what the products are later held against.
//
// One work-item takes one window of `window` columns of one row, on any grid that has enough.
//   sums     f32 [source rows, windows, 4]: the two products, then the two sums of their terms' magnitudes.
//            With BF16_SUMS there are 6, and the last two are the products of weights and bases in bf16
//   verdict  u32 [3]: the lowest wrong source row, how often the planted mismatch was seen, and the groups that ran
// The mismatch is planted in the 16 weights that `planted` counts, through all the source's rows.
#ifdef ON_CPU  // so that the two halves of a sub-block share the decoding of their scale
#define WITHIN_A_BLOCK _Pragma("unroll 2")
#else
#define WITHIN_A_BLOCK _Pragma("unroll 1")
#endif

kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1)))
void compare_weights(global const uint16 *restrict weights, global const uchar *restrict source,
                     global const float16 *restrict bases, global float2 *restrict sums, global uint *verdict, uint K,
                     uint first_row, uint rows, uint window, uint planted) {
    const uint item = flat_item(), windows = ceil_div(K, window), halves = K / 16;
    const uint row = item / windows, source_row = first_row + row;  // @start
    if (get_local_id(0) == 0) atomic_inc(verdict + 2);
    if (row >= rows) return;
    source += (Index)source_row * (K / SOURCE_BLOCK_WEIGHTS * SOURCE_BLOCK_BYTES);

    float16 first_sums = 0.0f, second_sums = 0.0f, first_sizes = 0.0f, second_sizes = 0.0f;
    float16 first_in_bf16 = 0.0f, second_in_bf16 = 0.0f;
    int16 mismatches = 0;
    const uint first_column = item % windows * window, end_column = min(first_column + window, K);
    for (uint column = first_column; column < end_column; column += SOURCE_BLOCK_WEIGHTS) {
        global const uchar *block = source + column / SOURCE_BLOCK_WEIGHTS * SOURCE_BLOCK_BYTES;
        WITHIN_A_BLOCK for (uint k = 0; k < SOURCE_BLOCK_WEIGHTS; k += 16) {
            const uint h = (column + k) / 16;
            Reference right = reference(block, k);  // @reference

            // By their bits, which no device flushes. Only the sign of a zero may differ.
            const uint16 found = weights[(Index)row * halves + h], wanted = as_uint16(right.weights);
            const int16 both_zero = ((found | wanted) << 1) == 0u;
            int16 differs = (found != wanted) & ~both_zero;  // @differs
            mismatches += differs;  // -1 for each; oclgrind miscounts if they are subtracted

            const float16 first_base = bases[h], second_base = bases[halves + h];
            first_sums += right.weights * first_base;
            second_sums += right.weights * second_base;
            first_sizes += right.sizes * MAGNITUDES(first_base);
            second_sizes += right.sizes * MAGNITUDES(second_base);
#if BF16_SUMS
            first_in_bf16 += right.in_bf16 * rounded_to_bf16(first_base);
            second_in_bf16 += right.in_bf16 * rounded_to_bf16(second_base);
#endif
        }
    }
    const int8 eight = mismatches.lo + mismatches.hi;
    const int4 four = eight.lo + eight.hi;
    const int count = -(four.x + four.y + four.z + four.w);
    const bool has_planted = planted >= source_row * halves + first_column / 16 &&
                             planted < source_row * halves + end_column / 16;
    if (count == 1 && has_planted) atomic_inc(verdict + 1);
    else if (count != 0) atomic_min(verdict, source_row);

    float4 result = (float4)(sum16(first_sums), sum16(second_sums), sum16(first_sizes), sum16(second_sizes));  // @sums
    sums += ((Index)source_row * windows + item % windows) * (BF16_SUMS ? 3 : 2);
    sums[0] = result.lo;
    sums[1] = result.hi;
    if (BF16_SUMS) sums[2] = (float2)(sum16(first_in_bf16), sum16(second_in_bf16));
}
