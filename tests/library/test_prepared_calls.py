"""Repeated calls of `multiply`: prepared launches, `out`, and ids that stay on the device."""

import contextlib
from unittest import mock

import numpy as np
import pytest

import repack
from repack.kernels import discovery, launch_limits
from repack.kernels import matrix as matrix_module
from repack.kernels.suite import Suite
from support.containers import container_of
from support.products import activations, routed_product
from support.requirements import require
from support.tensors import decoded, relative_error

SQUARE, BANK = (96, 96), (3, 70, 96)


@pytest.fixture
def loaded(tmp_path, device_for):
    """The queue, a matrix, a bank, and the bank's weights."""
    path, (_, bank_source) = container_of(tmp_path, "moe.q8_0", SQUARE, BANK)
    driver = device_for("opencl")
    device = repack.Device(discovery.suite_for(driver))
    return driver.queue, *map(device.load, repack.open(path).tensors.values()), decoded(bank_source)


@contextlib.contextmanager
def held_up(cl, queue):
    """The queue runs nothing until the block ends, so a call in it that waited for the device would never return."""
    gate = cl.UserEvent(queue.context)
    cl.enqueue_barrier(queue, wait_for=[gate])
    try:
        yield
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)


def test_launches_are_prepared_once_and_outlast_their_scratch(loaded):
    _, _, bank, weights = loaded
    rng = np.random.default_rng(0)
    with mock.patch.object(Suite, "record", autospec=True, side_effect=Suite.record) as record:
        for tokens in 3, 90, 3, 90:  # the second replaces every scratch buffer with a larger one
            x, ids = rng.standard_normal((tokens, 96)), rng.integers(0, 3, (tokens, 2))
            y = bank.multiply(x, ids, kernel="matmul_dp4a")
            assert relative_error(y, routed_product(weights, x, ids)) < 0.01
    assert record.call_count == 2


def test_only_the_latest_preparations_are_kept(loaded, monkeypatch):
    monkeypatch.setattr(matrix_module, "_MOST_PREPARED", 2)
    _, matrix, _, _ = loaded
    with mock.patch.object(Suite, "record", autospec=True, side_effect=Suite.record) as record:
        for tokens in 1, 2, 3, 2, 1:
            matrix.multiply(activations(tokens, 96), kernel="matvec")
    assert record.call_count == 4


def test_out_on_the_host(loaded, monkeypatch):
    monkeypatch.setattr(launch_limits, "MAX_POSITIONS", 2)
    _, matrix, _, _ = loaded
    x = activations(5, 96)
    expected, out = matrix.multiply(x), np.full((5, 96), np.nan, np.float32)
    assert matrix.multiply(x, out=out) is out and np.array_equal(out, expected)
    shared = np.concatenate([x, x[:1]])  # the first launch's results would overwrite the second's activations
    assert np.array_equal(matrix.multiply(shared[:5], out=shared[1:]), expected)


def test_out_on_the_device(loaded, cl):
    queue, matrix, _, _ = loaded
    x = activations(5, 96)
    expected, on_device = matrix.multiply(x), cl.array.to_device(queue, x)
    out = cl.array.zeros(queue, (5, 96), np.float32)
    assert matrix.multiply(on_device, out=out) is out and np.array_equal(out.get(), expected)

    larger = cl.array.zeros(queue, (8, 96), np.float32)
    matrix.multiply(on_device, out=larger[1:6])
    assert np.array_equal(larger.get(), np.pad(expected, ((1, 2), (0, 0))))


@pytest.fixture
def large(device_for):
    """The queue and a matrix. It has more work-groups than run at once, so later ones could read the first results."""
    driver = device_for("opencl")
    tensor = repack.random_tensor("q8_0", (2048, 2048), layout="moe")
    return driver.queue, repack.Device(discovery.suite_for(driver)).load(tensor)


def in_sub_buffer(cl, array, first, count):
    memory = array.data.get_sub_region(4 * first, 4 * count)
    return cl.array.Array(array.queue, count, np.float32, data=memory)


def test_out_may_be_x(large, cl):
    queue, matrix = large
    x = activations(2048)
    on_device = cl.array.to_device(queue, x)
    assert np.array_equal(matrix.multiply(on_device, out=on_device).get(), matrix.multiply(x))


@pytest.mark.parametrize(("x_first", "out_first"), [(None, 0), (0, None), (1024, 0), (0, 1024), (0, 2048), (2048, 0)])
def test_x_and_out_may_lie_in_sub_buffers_of_one_buffer(large, cl, x_first, out_first):
    queue, matrix = large
    values = activations(4096)
    whole = cl.array.to_device(queue, values)
    x, out = (whole[:2048] if at is None else in_sub_buffer(cl, whole, at, 2048) for at in (x_first, out_first))
    expected = matrix.multiply(values[x_first:][:2048])
    assert np.array_equal(matrix.multiply(x, out=out).get(), expected)
    if 2048 in (x_first, out_first):
        matrix.prepare(x, out=out)
    else:
        with pytest.raises(repack.UsageError, match="a buffer of their own"):
            matrix.prepare(x, out=out)


def test_the_ids_may_lie_in_out(loaded, cl):
    queue, _, bank, _ = loaded
    x, ids = activations(2, 96), np.int32([[0, 2], [1, 0]])
    out = cl.array.zeros(queue, (4, 70), np.float32)
    ids_in_out = out[0, :4].view(np.int32).reshape(2, 2)
    ids_in_out.set(ids)
    y = bank.multiply(cl.array.to_device(queue, x), ids_in_out, out=out)
    assert np.array_equal(y.get(), bank.multiply(x, ids))


def test_shared_virtual_memory_may_be_sliced_and_overwritten(large, cl):
    queue, matrix = large
    require(queue.device.platform.name == "Portable Computing Language", "PoCL, which has shared virtual memory")
    x = activations(3, 2048)
    expected = [matrix.multiply(row) for row in x]
    rows = cl.array.to_device(queue, x, allocator=cl.tools.SVMAllocator(queue.context, queue=queue))
    assert np.array_equal(matrix.multiply(rows[1]).get(), expected[1])
    matrix.multiply(rows[0], out=rows[0])
    matrix.multiply(rows[2], out=rows[1])
    assert np.array_equal(rows.get(), [expected[0], expected[2], x[2]])


def test_ids_on_the_device_that_the_host_checks(loaded, cl):
    queue, _, bank, _ = loaded
    x, ids = activations(2, 96), np.int64([[0, 2, 1], [1, 0, 2]])
    on_device = cl.array.to_device(queue, ids)
    assert np.array_equal(bank.multiply(x, on_device.with_queue(None)), bank.multiply(x, ids))
    for each_x in x, cl.array.to_device(queue, x):
        with pytest.raises(repack.UsageError, match="ids on the device must be contiguous"):
            bank.multiply(each_x, on_device[:, :2])


def test_a_wrong_out_is_refused(loaded, cl):
    queue, matrix, _, _ = loaded
    x, right = activations(2, 96), np.zeros((2, 96), np.float32)
    for out in None, cl.array.to_device(queue, right):  # which must not vouch for the calls below
        matrix.multiply(cl.array.to_device(queue, x), out=out)
    read_only = np.frombuffer(right.tobytes(), np.float32).reshape(2, 96)
    misshapen = [right[:1], right.reshape(-1), right.astype(np.float64), np.asfortranarray(right)]
    for out in *misshapen, read_only, right.tolist(), cl.array.to_device(queue, right):
        with pytest.raises(repack.UsageError, match=r"NumPy array of contiguous float32 \[2, 96\]"):
            matrix.multiply(x, out=out)
    for out in *(cl.array.to_device(queue, wrong) for wrong in misshapen), right:
        with pytest.raises(repack.UsageError, match=r"pyopencl array of contiguous float32 \[2, 96\]"):
            matrix.multiply(cl.array.to_device(queue, x), out=out)


def test_a_refusal_names_what_is_wrong_with_an_array(loaded, cl):
    queue, matrix, _, _ = loaded
    x = activations(2, 96)
    on_device, strided = cl.array.to_device(queue, x), cl.array.zeros(queue, (4, 96), np.float32)[::2]
    for each_x, out, ending in [
        (x, np.asfortranarray(x), "that is strided"),
        (x, np.frombuffer(x.tobytes(), np.float32).reshape(2, 96), "that is read-only"),
        (on_device, strided, "that is strided"),
        (strided, None, "that is strided"),
        (on_device.view(np.int32), None, r"of int32 \[2, 96\]"),
    ]:
        with pytest.raises(repack.UsageError, match=ending + "$"):
            matrix.multiply(each_x, out=out)


def test_out_is_written_after_the_work_of_another_queue(loaded, cl):
    queue, matrix, _, _ = loaded
    x = cl.array.to_device(queue, activations(96))
    other, out = cl.CommandQueue(queue.context), matrix.multiply(x)
    expected = out.get()
    with held_up(cl, other):
        out.add_event(cl.enqueue_copy(other, out.data, np.zeros(96, np.float32), is_blocking=False))
        matrix.multiply(x, out=out)
        queue.flush()
    other.finish()
    assert np.array_equal(out.get(), expected)


def test_a_result_takes_the_allocator_of_x(loaded, cl):
    queue, matrix, _, _ = loaded
    pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue))
    x = activations(3, 96)
    on_device = cl.array.to_device(queue, x, allocator=pool)
    y = matrix.multiply(on_device)
    assert pool.active_blocks == 2 and np.array_equal(y.get(), matrix.multiply(x))


def test_many_calls_on_a_bank_do_not_wait_for_the_device(loaded, cl):
    queue, _, bank, _ = loaded
    x, ids = activations(4, 96), np.int32([[0, 2], [1, 0], [2, 2], [1, 2]])
    on_device, ids_on_device = cl.array.to_device(queue, x), cl.array.to_device(queue, np.pad(ids, ((1, 0), (0, 0))))
    out = cl.array.zeros(queue, (8, 70), np.float32)
    with held_up(cl, queue):
        for _ in range(20):
            bank.multiply(on_device, ids, out=out)
            bank.multiply(on_device, ids_on_device[1:], out=out)
    assert np.array_equal(out.get(), bank.multiply(x, ids))


def test_an_id_on_the_device_that_is_out_of_range_gives_nan(loaded, cl):
    queue, _, bank, _ = loaded
    x, ids = activations(3, 96), np.int32([[0, 3], [-1, 1], [2, 2**31 - 1]])
    exists = ((ids >= 0) & (ids < 3)).reshape(-1)
    for kernel in bank.kernels():
        out = cl.array.zeros(queue, (6, 70), np.float32)
        y = bank.multiply(cl.array.to_device(queue, x), cl.array.to_device(queue, ids), kernel=kernel, out=out).get()
        assert np.isnan(y[~exists]).all()
        assert np.array_equal(y[exists], bank.multiply(x, ids.clip(0, 2), kernel=kernel)[exists])


def test_a_prepared_product_follows_its_arrays(loaded, cl):
    queue, matrix, bank, _ = loaded
    x, ids = activations(2, 96), np.int32([[0, 2], [1, 0]])
    on_device, hidden, out = (cl.array.zeros(queue, shape, np.float32) for shape in ((2, 96), (2, 96), (4, 70)))
    ids_on_device = cl.array.zeros(queue, (2, 2), np.int32)
    steps = [matrix.prepare(on_device, out=hidden), bank.prepare(hidden, ids_on_device, out=out, kernel="matmul_dp4a")]
    assert not out.get().any()
    for tokens in slice(None), slice(None, None, -1):
        on_device.set(x[tokens].copy())
        ids_on_device.set(ids[tokens].copy())
        for step in steps:
            step()
        assert np.array_equal(out.get(), bank.multiply(matrix.multiply(x[tokens]), ids[tokens], kernel="matmul_dp4a"))
        bank.multiply(activations(90, 96), np.zeros((90, 2), int), kernel="matmul_dp4a")  # replaces its scratch


def test_what_cannot_be_prepared_is_explained(loaded, cl):
    queue, matrix, bank, _ = loaded
    x, out, of_bank = (cl.array.zeros(queue, shape, np.float32) for shape in ((2, 96), (2, 96), (2, 70)))
    for target, arguments, wrong_out, words in [
        (matrix, [x.get()], out, "takes pyopencl arrays"),
        (bank, [x, [[0], [1]]], of_bank, "takes pyopencl arrays"),
        (bank, [x], of_bank, "pass the expert ids"),
        (matrix, [x], of_bank, "out must be"),
        (matrix, [x[1:]], out[:1], "no slice"),
        (matrix, [x[:0]], out[:0], "no empty array"),
        (matrix, [x], x, "a buffer of their own"),
    ]:
        with pytest.raises(repack.UsageError, match=words):
            target.prepare(*arguments, out=wrong_out)
