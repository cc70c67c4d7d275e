// From a code's bits to its signed byte, by the properties that the type's decoder has declared.

// Each weight's low bits and high bits lie in its byte already.
uint8 signed_codes(uint8 low, uint8 high) {
#if HAS_CODEBOOK
    const uint4 table = CODEBOOK;
    uint8 values = 0u;
    UNROLL for (uint shift = 0; shift < 32; shift += 8) {
        const uint8 code = low >> shift;
        const uint8 below_8 = (code & 4u) != 0u ? (uint8)(table.y) : (uint8)(table.x);
        const uint8 from_8 = (code & 4u) != 0u ? (uint8)(table.w) : (uint8)(table.z);
        const uint8 four_entries = (code & 8u) != 0u ? from_8 : below_8;
        values |= (four_entries >> ((code & 3u) * 8u) & 0xFFu) << shift;
    }
    return values;
#elif ZERO_CODE
    return ((low | high) + (128u - ZERO_CODE) * 0x01010101u) ^ 0x80808080u;  // with no borrow between bytes
#else
    return low | high;
#endif
}

#if HAS_CODEBOOK && defined(DOT_PTX)
// Four entries: each is in one half of the codebook, at one of its eight places.
uint look_up_four(uint halves, uint places) {
    const uint4 table = CODEBOOK;
    return choose_bytes(choose_bytes(table.x, table.y, places), choose_bytes(table.z, table.w, places), halves);
}

uint2 look_up_nibbles(uint nibbles) {
    const uint halves = (nibbles >> 1 & 0x44444444u) | 0x32103210u, places = nibbles & 0x77777777u;
    return (uint2)(look_up_four(halves, places), look_up_four(halves >> 16, places >> 16));
}
#endif

// 32 linear nibbles, each moved to a byte of its own.
uint8 spread_nibbles(uint4 q) {
#ifdef DOT_PTX
    const uint4 even = q & 0x0F0F0F0Fu, odd = q >> 4 & 0x0F0F0F0Fu;
#define INTERLEAVE(word) choose_bytes(even.word, odd.word, 0x5140), choose_bytes(even.word, odd.word, 0x7362)
    return (uint8)(INTERLEAVE(x), INTERLEAVE(y), INTERLEAVE(z), INTERLEAVE(w));
#else
    const uint8 fours = q.s00112233 >> (uint8)(0, 16, 0, 16, 0, 16, 0, 16) & 0xFFFFu;
    const uint8 pairs = (fours | fours << 8) & 0x00FF00FFu;
    return (pairs | pairs << 4) & 0x0F0F0F0Fu;
#endif
}

// A block's signed bytes.
uint8 linear_codes(Bits bits) {
#if HAS_CODEBOOK && defined(DOT_PTX)
    const uint4 q = bits.q;
    return (uint8)(look_up_nibbles(q.x), look_up_nibbles(q.y), look_up_nibbles(q.z), look_up_nibbles(q.w));
#else
#if Q_BYTES == 16
    const uint8 low = spread_nibbles(bits.q);
#elif Q_BYTES == 8
    const uint8 low = spread_pairs(bits.q.xy, 0);
#else
    const uint8 low = spread_bits(bits.q.x, 0);
#endif
#if QH_BYTES == 8
    return signed_codes(low, spread_pairs(bits.qh, Q_BYTES / 4));
#elif QH_BYTES == 4
    return signed_codes(low, spread_bits(bits.qh.x, Q_BYTES / 4));
#else
    return signed_codes(low, 0u);
#endif
#endif
}
