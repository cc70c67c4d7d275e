// The matrix-vector product with subgroups: a subgroup owns an output, and one subgroup sum joins its lanes.
@compute @workgroup_size(ITEMS)
fn matvec(place: Place, @builtin(subgroup_id) subgroup: u32, @builtin(num_subgroups) subgroups: u32) {
    // Counted, since a subgroup need not be as full as `subgroup_size` says.
    let lanes = subgroupAdd(1u);
    let lane = subgroupExclusiveAdd(1u);
    let task = group_task(place);
    for (var row = subgroup; row < task.rows; row += subgroups) {
        let sum = subgroupAdd(lane_sum(task, row, lane, lanes));
        if lane == 0 { y[task.y + row] = sum; }
    }
}
