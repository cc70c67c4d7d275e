// How in_q8_1.cl takes the weights.

// A lane has two rows. A warp of 32 rows suits layouts in which those lie side by side, and one of 16 the others.
#define STEP_BLOCKS (2 * WARP / WARP_ROWS)

// Nibbles come apart fastest into the even codes and the odd ones. The activations are then put in that order too.
#if defined(HAS_READ_BITS) && !defined(GRID_WIDTH) && Q_BYTES == 16 && QH_BYTES != 4 && !HAS_CODEBOOK
#define TAKES_BITS 1
#else
#define TAKES_BITS 0
#endif
