// What the verifier's decoders of the types with a grid build on. The host defines GRID_VALUES, entry after entry.
constant char GRID[] = {GRID_VALUES};

int4 entry_of_four(int index) { return convert_int4(vload4(index, GRID)); }
int8 entry_of_eight(int index) { return convert_int8(vload8(index, GRID)); }

// A number of up to 16 bits, from bit `first` of the bytes on. It lies within two of them.
int number_at(global const uchar *bytes, uint first, uint bits) {
    return (bytes[first / 8] + 256 * bytes[(first + bits - 1) / 8]) >> first % 8 & (1 << bits) - 1;
}

// Eight sizes, negative where their bit is set.
int8 signed_by(int8 sizes, int flags) {
    return sizes * (1 - 2 * ((int8)(flags) >> (int8)(0, 1, 2, 3, 4, 5, 6, 7) & 1));
}

// The same by seven bits. An even number of the eight are negative.
int8 signed_by_seven(int8 sizes, int flags) {
    int8 values = signed_by(sizes, flags);
    if (0x6996 >> (flags / 16 ^ flags % 16) & 1) values.s7 = -values.s7;  // the parity of each nibble
    return values;
}

// An entry of -1, 0 and 1, plus an eighth or less one.
float8 shifted_entry(int index, int down) { return convert_float8(entry_of_eight(index)) + (down ? -0.125f : 0.125f); }
