// The batched product on NVIDIA's tensor cores (compute capability 8.0 and up), through inline PTX.
// A work-group of 128 items computes 128 rows by one tile of 32 slots; each warp takes 32 of the rows.
// Groups: (tiles, ceil(M / 128)).
//
// Four blocks at a time, each item decodes one row into local memory. One mma then multiplies a block of 16 rows
// by 8 slots exactly, and the scales are applied in f32. Lane 4g + t holds words t and t + 4 of row or slot g,
// so those two are stored side by side, and receives rows g and g + 8 of slots 2t and 2t + 1.

int4 mma16(uint top, uint bottom, uint x) {
    int a, b, c, d;
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%7, %7, %7, %7};"
        : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(top), "r"(bottom), "r"(x), "r"(0));
    return (int4)(a, b, c, d);
}

int4 mma32(uint2 top, uint2 bottom, uint2 x) {
    int a, b, c, d;
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
        " {%10, %10, %10, %10};"
        : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
        : "r"(top.x), "r"(bottom.x), "r"(top.y), "r"(bottom.y), "r"(x.x), "r"(x.y), "r"(0));
    return (int4)(a, b, c, d);
}

kernel __attribute__((reqd_work_group_size(128, 1, 1)))
void matmul_mma(PLANE_PARAMS, TILE_PARAMS) {
    local uint8 w_codes[4][128], staged_codes[4][32];
    local float2 w_scales[4][128], staged_scales[4][32] __attribute__((aligned(16)));
    const uint me = get_local_id(0), tile = get_group_id(0), top = get_group_id(1) * 128, B = K / 32;
    if (routed && tile >= *count) return;
    const uint e = routed ? experts[tile] : 0, m = min(top + me, M - 1);
    const uint g = me % 32 / 4, t = me % 4, my_row = me / 32 * 32 + g;
    uint used = 0;  // slots, in eights
    UNROLL for (uint n = 0; n < 4; n++) used += POSITION(tile * 32 + 8 * n) != EMPTY;
    const size_t x_first = (size_t)(routed ? tile * 32 + me / 4 : min(tile * 32 + me / 4, N - 1)) * B;

    float4 sums[2][4];
    UNROLL for (uint i = 0; i < 8; i++) sums[i / 4][i % 4] = 0.0f;
    for (uint step = 0; step * 4 < B; step++) {
        Block blocks[4];
        UNROLL for (uint j = 0; j < 4; j++)
            blocks[j] = read_block(PLANES, M, K, e, m, BLOCKS_PER_D == 8 ? step * 4 + j : min(step * 4 + j, B - 1));
        const size_t at = x_first + min(step * 4 + t, B - 1);
        const uint8 x = (uint8)(x_codes[at * 2], x_codes[at * 2 + 1]);
        const float2 scales = step * 4 + t < B ? x_scales[at] : (float2)(0.0f);
        barrier(CLK_LOCAL_MEM_FENCE);
        UNROLL for (uint j = 0; j < 4; j++) {
            w_codes[j][me] = blocks[j].codes.s04152637;
#ifdef Q6_K
            w_scales[j][me] = blocks[j].scale;
#else
            w_scales[j][me] = (float2)(blocks[j].scale.x, blocks[j].min);
#endif
        }
        staged_codes[t][me / 4] = x.s04152637;
        staged_scales[t][me / 4] = scales;
        barrier(CLK_LOCAL_MEM_FENCE);

        UNROLL for (uint j = 0; j < 4; j++) {
            uint2 w[4];
            float2 ws[4];
            UNROLL for (uint r = 0; r < 4; r++) {
                w[r] = ((local const uint2 *)&w_codes[j][my_row + 8 * r])[t];
                ws[r] = w_scales[j][my_row + 8 * r];
            }
            UNROLL for (uint n = 0; n < 4; n++) {
                if (n >= used) break;
                const uint2 codes = ((local const uint2 *)&staged_codes[j][8 * n + g])[t];
                const float4 xs = ((local const float4 *)staged_scales[j])[4 * n + t];
                UNROLL for (uint h = 0; h < 2; h++) {
                    const float4 first = (float4)(ws[2 * h].xx, ws[2 * h + 1].xx);
                    const float4 second = (float4)(ws[2 * h].yy, ws[2 * h + 1].yy);
#ifdef Q6_K
                    const float4 low = convert_float4(mma16(w[2 * h].x, w[2 * h + 1].x, codes.x));
                    const float4 high = convert_float4(mma16(w[2 * h].y, w[2 * h + 1].y, codes.y));
                    sums[h][n] += xs.xzxz * (first * low + second * high);
#else
                    sums[h][n] += (first * xs.xzxz) * convert_float4(mma32(w[2 * h], w[2 * h + 1], codes));
#if !defined(Q8_0) && !defined(CODE_TABLE)
                    sums[h][n] -= second * xs.ywyw;
#endif
#endif
                }
            }
        }
    }
    UNROLL for (uint i = 0; i < 8; i++) {
        const uint n = i / 2, position = POSITION(tile * 32 + 8 * n + 2 * t + i % 2);
        if (position == EMPTY) continue;
        global float *out = y + (size_t)position * y_stride + y_first;
        UNROLL for (uint r = 0; r < 4; r++) {
            const float2 pair = r % 2 ? sums[r / 2][n].hi : sums[r / 2][n].lo;
            if (top + my_row + 8 * r < M) out[top + my_row + 8 * r] = i % 2 ? pair.y : pair.x;
        }
    }
}
