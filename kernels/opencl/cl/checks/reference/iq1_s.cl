// iq1_s: d (f16), 32 bytes of indices, then for each 32 weights the top three bits of four indices, a three-bit scale
// and the direction of the shift.
float8 eight_values(global const uchar *block, uint k) {
    global const uchar *shared = block + 34 + k / 32 * 2;
    return shifted_entry(block[2 + k / 8] + 256 * number_at(shared, k % 32 / 8 * 3, 3), shared[1] / 128);
}

Reference reference(global const uchar *block, uint k) {
    const float scale = half_at(block) * (1 + 2 * (block[35 + k / 32 * 2] / 16 % 8));
    return of_values(scale, (float16)(eight_values(block, k), eight_values(block, k + 8)), 0.0f);
}
