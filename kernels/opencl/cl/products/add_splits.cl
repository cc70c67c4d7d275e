// Adds up the sums of a product whose K was split, in the order of K: y[n, y_first + m] gets those of partial[:, n, m].
// One work-item takes a result, on any grid that has enough.
kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1)))
void add_splits(global const float *restrict partial, global float *restrict y, uint M, uint y_stride, uint y_first,
                uint N, uint splits) {
    const Index results = (Index)N * M, i = flat_item();
    if (i >= results) return;
    float sum = 0.0f;  // @sum
#pragma unroll 4
    for (uint split = 0; split < splits; split++) sum += partial[split * results + i];
    y[i / M * y_stride + y_first + i % M] = sum;
}
