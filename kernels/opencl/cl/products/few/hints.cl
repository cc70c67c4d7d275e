// Steers NVIDIA's compiler, in a kernel so short that a few waits or instructions count. None of it changes a value.

// The work-group's place, in a launch that has no global offset. OpenCL's functions would wait to read that.
uint2 group_without_offset(void) {
    uint x, y;
    asm("mov.u32 %0, %%ctaid.x; mov.u32 %1, %%ctaid.y;" : "=r"(x), "=r"(y));
    return (uint2)(x, y);
}

uint groups_across(void) {
    uint count;
    asm("mov.u32 %0, %%nctaid.x;" : "=r"(count));
    return count;
}

// A value that all lanes have. The compiler then knows that they take the same branches.
uint same_in_all_lanes(uint value) {
    uint result;
    asm volatile("shfl.sync.idx.b32 %0, %1, 0, 31, 0xFFFFFFFF;" : "=r"(result) : "r"(value));
    return result;
}

// The same word in another register, as long as the compiler cannot know that `one` is 1.
uint copy_of(uint word, uint one) {
    uint copy;
    asm volatile("mul.lo.u32 %0, %1, %2;" : "=r"(copy) : "r"(word), "r"(one));
    return copy;
}

uint4 copy_of_four(uint4 words, uint one) {
    return (uint4)(copy_of(words.x, one), copy_of(words.y, one), copy_of(words.z, one), copy_of(words.w, one));
}

// The same value, worked out here and no later.
float pinned(float value) {
    asm volatile("" : "+f"(value));
    return value;
}
