// vulkan.q8_0: a block is nine words, d and then the codes.
const ONE_SCALE = true;
const RUN = 1u;

fn row_start(row: u32, B: u32) -> u32 { return row * B * 9; }

fn read_codes(start: u32, b: u32, j: u32) -> u32 { return w[start + b * 9 + 1 + j]; }

fn read_scale(start: u32, b: u32, j: u32) -> f32 { return low_f16(w[start + b * 9]); }
