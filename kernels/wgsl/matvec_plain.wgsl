// The matrix-vector product without subgroups: a fixed team of items owns an output, and meets in shared memory.
const LANES = ITEMS / ROWS;
var<workgroup> partial: array<f32, ITEMS>;

@compute @workgroup_size(ITEMS)
fn matvec(place: Place) {
    let task = group_task(place);
    let row = place.me / LANES;
    if row < task.rows { partial[place.me] = lane_sum(task, row, place.me % LANES, LANES); }
    workgroupBarrier();
    if place.me < task.rows {
        var sum = 0.0;
        for (var lane = 0u; lane < LANES; lane++) { sum += partial[place.me * LANES + lane]; }
        y[task.y + place.me] = sum;
    }
}
