// iq1_m: 32 bytes of indices, a nibble for each with its top three bits and the direction of its shift, then for each
// 64 weights four three-bit scales and a nibble of d (f16).
float8 eight_values(global const uchar *block, uint k) {
    const int nibble = number_at(block + 32, k / 2, 4);
    return shifted_entry(block[k / 8] + 256 * (nibble % 8), nibble / 8);
}

Reference reference(global const uchar *block, uint k) {
    const float d = half_of(block[49] / 16 + block[51] / 16 * 16, block[53] / 16 + block[55] / 16 * 16);
    const float scale = d * (1 + 2 * number_at(block + 48 + k / 64 * 2, k % 64 / 16 * 3, 3));
    return of_values(scale, (float16)(eight_values(block, k), eight_values(block, k + 8)), 0.0f);
}
