// How lanes, copies and work-groups wait for each other on NVIDIA's GPUs (compute capability 8.0 and up).

// A barrier for the lanes of one warp.
void wait_for_warp(void) { asm volatile("bar.warp.sync 0xFFFFFFFF;" ::: "memory"); }

// A barrier for whole warps with that many items between them. There are 16 barriers, and the work-group's own is 0.
void wait_at_barrier(uint number, uint items) {
    asm volatile("bar.sync %0, %1;" :: "r"(number), "r"(items) : "memory");
}

// A copy that goes on while the lane works.
void copy_later(local uint4 *to, global const uint4 *from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "l"(to), "l"(from) : "memory");
}

void end_batch_of_copies(void) { asm volatile("cp.async.commit_group;" ::: "memory"); }

// For this lane's own.
void wait_for_copies(void) { asm volatile("cp.async.wait_group 0;" ::: "memory"); }

// How many groups have arrived, this one included. The counter is zero again after the last of them. Once a barrier
// has passed, this group sees what those before it wrote before a barrier of theirs.
uint count_arrival(global uint *counter, uint groups) {
    uint before;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before) : "l"(counter), "r"(groups - 1) : "memory");
    return before + 1;
}

// What another group has written. The compiler keeps these loads together.
float4 read_anew(global const float4 *from) {
    float x, y, z, w;
    asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];" : "=f"(x), "=f"(y), "=f"(z), "=f"(w) : "l"(from));
    return (float4)(x, y, z, w);
}

// Puts a value in a place that groups share, and returns what was there, all in one step.
ulong swap_in(global ulong *place, ulong value) {
    ulong before;
    asm volatile("atom.global.exch.b64 %0, [%1], %2;" : "=l"(before) : "l"(place), "l"(value) : "memory");
    return before;
}
