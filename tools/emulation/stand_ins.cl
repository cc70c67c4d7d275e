// What the kernels' PTX instructions do, in plain code. The lanes of a warp hand each other their operands through
// `lanes`, local memory with an entry for each work-item, which `emulated` passes to all that need it.

#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable

// Where this work-item's warp has put the operands of all its lanes.
local const uint8 *exchange(uint8 operands) {
    barrier(CLK_LOCAL_MEM_FENCE);
    lanes[get_local_id(0)] = operands;
    barrier(CLK_LOCAL_MEM_FENCE);
    return lanes + get_local_id(0) / WARP * WARP;
}

int dot_of_words(uint a, uint b) {
    const int4 products = convert_int4(as_char4(a)) * convert_int4(as_char4(b));
    return products.x + products.y + products.z + products.w;
}

// Lane 4g + t gives word t of each half of a block: w.x and w.z of row g, w.y and w.w of row g + 8, and x of slot g.
int4 dots_of_fragment(uint4 w, uint2 x) {
    local const uint8 *warp = exchange((uint8)(w, x, 0u, 0u));
    const uint g = get_local_id(0) % WARP / 4, t = get_local_id(0) % 4;
    int4 sums = 0;
    for (uint word = 0; word < 4; word++) {
        const uint4 rows = warp[4 * g + word].lo;
        const uint2 even = warp[8 * t + word].s45, odd = warp[8 * t + 4 + word].s45;
#define DOT(a, b) (dot_of_words(a.x, b.x) + dot_of_words(a.y, b.y))
        sums += (int4)(DOT(rows.xz, even), DOT(rows.xz, odd), DOT(rows.yw, even), DOT(rows.yw, odd));
    }
    return sums;
}

float2 from_bf16(uint pair) { return as_float2((uint2)(pair << 16, pair & 0xFFFF0000u)); }

// To nearest, ties to even, with bf16's subnormals.
uint nearest_bf16(double value) {
    if (!isfinite(value) || value == 0) return as_uint((float)value) >> 16;
    const int last_place = max(ilogb(value), -126) - 7;
    return as_uint((float)ldexp(rint(ldexp(value, -last_place)), last_place)) >> 16;
}

float dot_of_fours(uint2 a, uint2 b) { return dot(from_bf16(a.x), from_bf16(b.x)) + dot(from_bf16(a.y), from_bf16(b.y)); }

// The stand-ins.

// With the top bit of its nibble set, a byte is the chosen one's sign.
uint choose_bytes(uint a, uint b, uint choice) {
    uint result = 0;
    for (uint i = 0; i < 4; i++) {
        const uint nibble = choice >> 4 * i, byte = (nibble & 4 ? b : a) >> nibble % 4 * 8 & 0xFFu;
        result |= (nibble & 8 ? byte / 128 * 255 : byte) << 8 * i;
    }
    return result;
}

uint to_bf16(float low, float high) { return nearest_bf16(low) | nearest_bf16(high) << 16; }

uint fma_bf16(uint a, uint b, uint c) {
    const double2 exact = convert_double2(from_bf16(a)) * convert_double2(from_bf16(b)) + convert_double2(from_bf16(c));
    return nearest_bf16(exact.x) | nearest_bf16(exact.y) << 16;
}

Fragment mma_bf16(uint2 row, uint2 other_row, uint2 x, Fragment sums) {
    local const uint8 *warp = exchange((uint8)(row, other_row, x, 0u, 0u));
    const uint g = get_local_id(0) % WARP / 4, t = get_local_id(0) % 4;
    for (uint lane = 0; lane < 4; lane++) {
        const uint4 rows = warp[4 * g + lane].lo;
        const uint2 even = warp[8 * t + lane].s45, odd = warp[8 * t + 4 + lane].s45;
        sums += (Fragment)(dot_of_fours(rows.lo, even), dot_of_fours(rows.lo, odd), dot_of_fours(rows.hi, even),
                           dot_of_fours(rows.hi, odd));
    }
    return sums;
}

// Lane 4g + t receives word t of row g of each matrix.
uint4 load_matrices(local const uint4 *row) {
    local const uint *words = (local const uint *)exchange((uint8)(*row, (uint4)(0u)));
    words += get_local_id(0) % WARP / 4 * 8 + get_local_id(0) % 4;
    return (uint4)(words[0], words[64], words[128], words[192]);
}

Fragment mma_block(uint4 w, uint2 x, Fragment dots) { return as_float4(as_int4(dots) + dots_of_fragment(w, x)); }

Fragment mma_half_block(uint2 w, uint x) {
    return as_float4(as_int(START) + dots_of_fragment((uint4)(w, 0u, 0u), (uint2)(x, 0u)));
}

void wait_at_barrier(uint number, uint items) {}

void wait_for_warp(void) {}

void wait_for_team(Team team) { barrier(CLK_LOCAL_MEM_FENCE); }

uint same_in_all_lanes(uint value) { return value; }

float from_lane(float value, uint bits) {
    return as_float(exchange((uint8)(as_uint(value)))[get_local_id(0) % WARP ^ bits].x);
}

int dp4a(uint a, uint b, int sum) { return sum + dot_of_words(a, b); }

float from_half(uint word) { return vload_half(0, (const half *)&word); }

GridEntry grid_entry(uint at) { return GRID[at]; }

uint2 group_without_offset(void) { return (uint2)((uint)get_group_id(0), (uint)get_group_id(1)); }

uint groups_across(void) { return get_num_groups(0); }

uint copy_of(uint word, uint one) { return word * one; }

float pinned(float value) { return value; }

void copy_later(local uint4 *to, global const uint4 *from) { *to = *from; }

void end_batch_of_copies(void) {}

void wait_for_copies(void) {}

uint count_arrival(global uint *counter, uint groups) {
    const uint arrived = atomic_inc(counter) + 1;
    if (arrived == groups) *counter = 0;
    return arrived;
}

float4 read_anew(global const float4 *from) { return *from; }

ulong swap_in(global ulong *place, ulong value) { return atom_xchg(place, value); }
