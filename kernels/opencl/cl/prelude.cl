// What every program starts with.
//
// A comment such as `// @name` marks a place at which repack's tests plant a fault. It means nothing to the compiler.

#ifdef ON_CPU
#pragma clang diagnostic ignored "-Wpsabi"  // a warning about vectors wider than the registers
#define UNROLL _Pragma("unroll 1")  // unrolling keeps arrays in a GPU's registers; on a CPU it only slows the compiler
#else
#define UNROLL _Pragma("unroll")
#endif

// An index into a buffer. Some Adreno compilers get 64-bit index arithmetic wrong, so it is left to the buffers that
// need it, and to a kernel that is faster with it on NVIDIA's GPUs.
#if defined(SMALL_BUFFERS) && !(defined(DOT_PTX) && defined(WIDE_INDICES_IN_PTX))
typedef uint Index;
#else
typedef size_t Index;
#endif

// A work-item's number in a grid that is used as one line.
Index flat_item(void) { return (Index)get_global_id(1) * (Index)get_global_size(0) + (Index)get_global_id(0); }

// A work-group's place. Unlike get_group_id, these count the global offset, so a launch can be cut into shorter ones.
uint group_x(void) { return (uint)get_group_id(0) + (uint)get_global_offset(0) / (uint)get_local_size(0); }
uint group_y(void) { return (uint)get_group_id(1) + (uint)get_global_offset(1); }

#define WARP 32  // the work-items, or lanes, that run in step on NVIDIA's GPUs

uint ceil_div(uint count, uint size) { return (count + size - 1) / size; }

#ifdef DOT_PTX
// Four of the eight bytes of a and b, chosen by the low four nibbles of `choice`.
uint choose_bytes(uint a, uint b, uint choice) {
    uint result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(choice));
    return result;
}
#endif

float sum16(float16 values) {
    const float8 eight = values.lo + values.hi;
    const float4 four = eight.lo + eight.hi;
    return (four.x + four.z) + (four.y + four.w);
}
