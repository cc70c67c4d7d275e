// f32 activations to q8_1. One work-item takes a block of 32; launch 64 to a group, on any grid that has enough.
//   codes   i8 [blocks, 32]: x * 127/a, to nearest, ties to even, where a is the block's largest magnitude
//   scales  f32 [blocks, 2]: a/127, and that times the sum of the codes
kernel __attribute__((reqd_work_group_size(64, 1, 1)))
void quantize(global const float4 *restrict x, global uint *restrict codes, global float2 *restrict scales,
              uint blocks) {
    const size_t block = get_global_id(1) * get_global_size(0) + get_global_id(0);
    if (block >= blocks) return;
    float4 values[8], sizes = 0.0f, nans = 0.0f;
    UNROLL for (uint i = 0; i < 8; i++) {
        values[i] = x[block * 8 + i];
        sizes = fmax(sizes, fabs(values[i]));
        nans += values[i] * 0.0f;  // fmax hides a NaN, which should reach the result
    }
    const float largest = fmax(fmax(sizes.x, sizes.y), fmax(sizes.z, sizes.w));
    const float factor = largest > 1e-35f ? 127.0f / largest : 0.0f;  // below that, the quotient might overflow
    int4 sums = 0;
    UNROLL for (uint i = 0; i < 8; i++) {
        const int4 four = convert_int4(rint(values[i] * factor));
        const uint4 bytes = (as_uint4(four) & 0xFFu) << (uint4)(0, 8, 16, 24);
        codes[block * 8 + i] = bytes.x | bytes.y | bytes.z | bytes.w;
        sums += four;
    }
    const float scale = largest / 127.0f + (nans.x + nans.y + nans.z + nans.w);
    scales[block] = (float2)(scale, scale * (sums.x + sums.y + sums.z + sums.w));
}
