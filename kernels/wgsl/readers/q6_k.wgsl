// vulkan.q6_k: eight blocks are 53 words. 32 hold the codes' low four bits, 16 their high two, 4 the scales, 1 d.
const ONE_SCALE = false;
const RUN = 4u;

fn row_start(row: u32, B: u32) -> u32 { return row * (B / 8) * 53; }

fn read_codes(start: u32, b: u32, j: u32) -> u32 {
    let first = start + b / 8 * 53 + j;
    let run = b / 4 % 2;
    let low = (w[first + 16 * run + b % 2 * 8] >> (b / 2 % 2 * 4)) & 0x0F0F0F0F;
    let high = ((w[first + 32 + 8 * run] >> (b % 4 * 2)) << 4) & 0x30303030;
    return ((low | high) + 0x60606060) ^ 0x80808080;  // less 32, with no borrow between bytes
}

fn read_scale(start: u32, b: u32, j: u32) -> f32 {
    let first = start + b / 8 * 53;
    let scales = w[first + 48 + b / 2 % 4];
    return low_f16(w[first + 52]) * f32(bitcast<i32>(scales << (24 - b % 2 * 16 - j / 4 * 8)) >> 24);
}
