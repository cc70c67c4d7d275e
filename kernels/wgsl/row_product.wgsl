// What both matrix-vector products share: y[p, y_first + m] = row m of expert ids[p] times row p / picks of the
// f32 activations, for every position p in one dispatch. With E = 0 the tensor is a plain matrix, and ids is not
// read. Positions with other banks' ids write nothing.
// A group of ITEMS items, a multiple of 8, takes ROWS rows of one position; launch on any grid that has enough.
struct Args { M: u32, K: u32, y_stride: u32, y_first: u32, positions: u32, first_expert: u32, E: u32, picks: u32 }
var<immediate> args: Args;
@group(0) @binding(1) var<storage, read> x: array<vec4f>;
@group(0) @binding(2) var<storage, read> ids: array<u32>;
@group(0) @binding(3) var<storage, read_write> y: array<f32>;

// A group's rows: how many, and where the first one's weights, activations and result are.
struct Task { rows: u32, row: u32, x: u32, y: u32 }

fn group_task(place: Place) -> Task {
    let groups = (args.M + ROWS - 1) / ROWS;
    let position = group_index(place) / groups;
    let m = group_index(place) % groups * ROWS;
    if position >= args.positions { return Task(); }
    var e = 0u;
    if args.E > 0 {
        e = ids[position] - args.first_expert;
        if e >= args.E { return Task(); }
    }
    let at = position * args.y_stride + args.y_first + m;
    return Task(min(ROWS, args.M - m), e * args.M + m, position / args.picks * (args.K / 4), at);
}

fn quad_product(start: u32, x_start: u32, b: u32, j: u32) -> f32 {
    return read_scale(start, b, j) * dot(vec4f(signed_bytes(read_codes(start, b, j))), x[x_start + 8 * b + j]);
}

// One lane's share of a row's product. Eight neighbouring lanes share a block, so that their loads of weights and
// of activations are contiguous, and a lane takes four blocks at a time, so that its loads overlap.
fn lane_sum(task: Task, row: u32, lane: u32, lanes: u32) -> f32 {
    let B = args.K / 32;
    let start = row_start(task.row + row, B);
    let whole = B / 16 * 16;
    var sum = 0.0;
    for (var i = lane; i < 2 * whole; i += lanes) {
        let b = select(i / 32 * 16 + i / 8 % 4 + vec4u(0, 4, 8, 12), i / 8 * 4 + vec4u(0, 1, 2, 3), RUN == 4);
        let j = i % 8;
        sum += (quad_product(start, task.x, b.x, j) + quad_product(start, task.x, b.y, j))
            + (quad_product(start, task.x, b.z, j) + quad_product(start, task.x, b.w, j));
    }
    for (var i = 8 * whole + lane; i < 8 * B; i += lanes) { sum += quad_product(start, task.x, i / 8, i % 8); }
    return sum;
}
