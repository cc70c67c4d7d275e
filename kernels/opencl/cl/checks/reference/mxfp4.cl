// mxfp4: the exponent (a byte), then 16 bytes of nibbles.
constant int SIZES[8] = {0, 1, 2, 3, 4, 6, 8, 12};

Reference reference(global const uchar *block, uint k) {
    const int e = block[0];
    const int16 codes = bits_at(block + 1, k / 4, 15);
    const int16 sizes = look_up(SIZES, codes % 8);
    // The weights are put together as bits, so that a device that flushes subnormals disagrees with them.
    const int16 normal = as_int16(convert_float16(sizes)) + (e - 128) * 0x800000;
    const int16 subnormal = sizes << (21 + min(e, 1));
    const int16 bits = sizes == 0 || normal < 0x800000 ? subnormal : normal;
    const float16 weights = as_float16(as_uint16(bits) | as_uint16(codes / 8) << 31);
    const Reference result = {weights, as_float16(bits), weights};
    return result;
}
