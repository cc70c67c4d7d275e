// How a work-group of matmul_bf16.cl is divided: its warps share out the rows, and take a run of K in two steps.
#define WARP_ROWS (GROUP_ROWS * WARP / ITEMS)
#define STEPS 2

// For lane t of a quad.
uint block_of_step(uint t, uint step) { return STEP_BLOCKS * step + t; }
