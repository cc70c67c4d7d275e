// Matrix times vector, for one token: y[p, y_first + m] = row m of expert ids[p] times row p / picks of x.
// With E = 0 the tensor is a plain matrix, and ids is not read. Positions with other banks' ids write nothing.
//
// A work-group takes `group_rows` rows and one position. Neighbouring items take neighbouring rows, and the
// items that share a row take turns along it, eight blocks at a time.
// Groups: (ceil(M / group_rows), positions). Items: a multiple of group_rows, at most 256.
kernel void matvec(PLANE_PARAMS, global const uint8 *restrict x_codes, global const float2 *restrict x_scales,
                   global const uint *restrict ids, global float *restrict y, uint M, uint K, uint y_stride,
                   uint y_first, uint first_expert, uint E, uint picks, uint group_rows) {
    local float partial[256];
    const uint me = get_local_id(0), items = get_local_size(0), position = get_group_id(1), B = K / 32;
    const uint m = get_group_id(0) * group_rows + me % group_rows, e = E ? ids[position] - first_expert : 0;
    const bool wanted = m < M && (e < E || !E);
    x_codes += (size_t)(position / picks) * B;
    x_scales += (size_t)(position / picks) * B;
    float sum = 0.0f;
    for (uint step = me / group_rows; wanted && step * 8 < B; step += items / group_rows) {
        if (BLOCKS_PER_D == 8 || step * 8 + 8 <= B) {
            UNROLL for (uint j = 0; j < 8; j++) {
                const uint b = step * 8 + j;
                sum = add_block(sum, read_block(PLANES, M, K, e, m, b), x_codes[b], x_scales[b]);
            }
        } else {
            for (uint b = step * 8; b < B; b++)
                sum = add_block(sum, read_block(PLANES, M, K, e, m, b), x_codes[b], x_scales[b]);
        }
    }
    partial[me] = sum;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (wanted && me < group_rows) {
        for (uint other = me + group_rows; other < items; other += group_rows) sum += partial[other];
        y[(size_t)position * y_stride + y_first + m] = sum;
    }
}
