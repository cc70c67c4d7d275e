// What every type's reader builds on, and what is built on it.
//
// A row is B blocks of 32 weights, and a block is eight quads. With `start` from `row_start`, a reader defines
//   fn row_start(row: u32, B: u32) -> u32               the row's first word; rows are counted through the experts
//   fn read_codes(start: u32, b: u32, j: u32) -> u32    quad j of block b, as four signed bytes
//   fn read_scale(start: u32, b: u32, j: u32) -> f32    what those four are multiplied by; the same for j / 4
//   const ONE_SCALE: bool                               whether it is the same for the whole block
//   const RUN: u32                                      1, or 4 if four blocks in a row share their words

@group(0) @binding(0) var<storage, read> w: array<u32>;

// The finite f16 in a word's low half. Not unpack2x16float, which may flush subnormals, and real scales are such.
fn low_f16(word: u32) -> f32 {
    let size = word & 0x7FFF;
    let bits = select((size << 13) + (112u << 23), bitcast<u32>(f32(size) * 0x1p-24f), size < 0x400);
    return bitcast<f32>(bits | ((word << 16) & 0x80000000));
}

fn signed_bytes(word: u32) -> vec4i { return bitcast<vec4i>(vec4(word) << vec4u(24, 16, 8, 0)) >> vec4u(24); }

fn read_weights(start: u32, b: u32, j: u32) -> vec4f {
    return read_scale(start, b, j) * vec4f(signed_bytes(read_codes(start, b, j)));
}
