// The same rounding as q8_1.cl's on NVIDIA's GPUs. Lanes 4g to 4g + 3 have a block's quarters, in their order.
// A warp's 32 lanes call it together.
#ifdef DOT_PTX
#define QUADS (WARP / 4)

typedef struct {
    uint2 codes;
    XScales scales;  // of the whole block, in the first of its lanes
} Quarter;

// The value of the lane whose number differs from this one's in those bits.
float from_lane(float value, uint bits) {
    float result;
    asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, 0xFFFFFFFF;" : "=f"(result) : "f"(value), "r"(bits));
    return result;
}

uint low_bytes(float4 values) {
    const uint4 words = as_uint4(values);
    return choose_bytes(choose_bytes(words.x, words.y, 0x40), choose_bytes(words.z, words.w, 0x40), 0x5410);
}

Quarter quantize_quarter(float8 x) {  // @quarter
    const float4 sizes = fmax(fabs(x.lo), fabs(x.hi));
    float largest = fmax(fmax(sizes.x, sizes.y), fmax(sizes.z, sizes.w));
    largest = fmax(largest, from_lane(largest, 1));
    largest = fmax(largest, from_lane(largest, 2));
    const float factor = 127.0f / largest;
    const float8 biased = x * (largest > 1e-35f ? factor : 0.0f) + WHOLE_NUMBERS;

    const float4 pairs = (biased.lo - 2 * WHOLE_NUMBERS) + biased.hi;  // exact, in this order
    const float own_sum = (pairs.x + pairs.y) + (pairs.z + pairs.w);
    const float own_half = own_sum + from_lane(own_sum, 1), other_half = from_lane(own_half, 2);
    const float sum = own_half + other_half, scale = largest / 127.0f;
    Quarter quarter;
    quarter.codes = (uint2)(low_bytes(biased.lo), low_bytes(biased.hi));
    quarter.scales.xy = (float2)(scale + 0.0f * sum, scale * sum);
#if MIN_PER_HALF
    quarter.scales.zw = scale * (float2)(own_half, other_half);
#endif
    return quarter;
}
#endif
