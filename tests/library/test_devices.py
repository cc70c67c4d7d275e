"""Loading and multiplying, as docs/reference/library.md promises them."""

import gc

import numpy as np
import pytest

import repack
from support.containers import container_of
from support.devices import Recording
from support.gguf_files import write_gguf
from support.products import activations, routed_product
from support.requirements import require
from support.tensors import assert_dequantizes, decoded, relative_error, weights

BANK, MATRIX = (3, 70, 352), (70, 352)


@pytest.fixture(params=["moe.q8_0", "vulkan.q8_0"])
def loaded(request, tmp_path, device_for):
    """A device, and on it a matrix and a bank, each with its reference weights."""
    path, sources = container_of(tmp_path, request.param, MATRIX, BANK)
    tensors = repack.open(path).tensors
    recording = Recording(device_for(tensors["t0"].api))
    device = recording.opened()
    matrix, bank = [(device.load(tensors[source.name]), decoded(source)) for source in sources]
    return recording, matrix, bank


def test_a_kernel_dequantizes_as_the_host_does(loaded):
    _, *matrices = loaded
    for matrix, reference in matrices:
        assert matrix.shape == reference.shape
        assert_dequantizes(matrix, reference)


def test_one_token_and_a_large_batch_get_different_kernels(loaded):
    device, (matrix, dense), (bank, experts) = loaded
    for shape, kernel in ((352,), "matvec"), ((1, 352), "matvec"), ((4096, 352), "matmul"):
        x = activations(*shape)
        y = matrix.multiply(x)
        assert (y.dtype, y.shape, device.take_products()) == (np.float32, (*shape[:-1], 70), [kernel])
        assert relative_error(y, x @ dense.T) < 0.01
    batched = "matmul" if device.info.api == "opencl" else "matvec"
    for picks, kernel in ([[2, 0, 1, 2]], "matvec"), ([[2], [0]], "matvec"), ([[2, 0], [1, 2]] * 500, batched):
        x = activations(len(picks), 352)
        assert relative_error(bank.multiply(x, picks), routed_product(experts, x, np.array(picks))) < 0.01
        assert device.take_products() == [kernel]
    assert "matmul_f32" not in bank.kernels()


def test_ids_and_activations_may_be_refilled_in_place(loaded):
    _, _, (bank, experts) = loaded
    x = activations(40, 352)
    for dtype in np.uint32, np.int64:
        ids = np.zeros((40, 2), dtype)
        for kernel in bank.kernels():
            for turn in range(3):
                ids[:], x[:] = (np.arange(80).reshape(40, 2) + turn) % 3, np.roll(x, 1, axis=0)
                assert relative_error(bank.multiply(x, ids, kernel=kernel), routed_product(experts, x, ids)) < 0.01


@pytest.mark.slow
def test_dequantize_gives_more_than_one_launch_holds(loaded):
    _, _, (bank, experts) = loaded
    rows = np.random.default_rng(0).integers(0, 3 * 70, (257 << 20) // (4 * 352))
    assert np.array_equal(bank.dequantize(rows), experts.reshape(-1, 352)[rows])


def test_any_array_of_numbers_will_do(loaded):
    _, (matrix, _), (bank, _) = loaded
    x = np.rint(activations(4, 352) * 9)
    for same in x.astype(np.float64), x.astype(np.int16), x.astype(">f4"), np.asfortranarray(x), x.tolist():
        assert np.array_equal(matrix.multiply(same), matrix.multiply(x))
    assert matrix.multiply(x[:0]).shape == bank.multiply(x[:0], np.zeros((0, 2), int)).shape == (0, 70)


def test_wrong_shapes_and_ids_launch_nothing(loaded):
    device, (matrix, _), (bank, _) = loaded
    x = activations(2, 352)
    for target, arguments, words in [
        (matrix, [x[:, :320]], "must have the shape"),
        (matrix, [x[None]], "must have the shape"),
        (matrix, [1.0], "must have the shape"),
        (matrix, [x.astype(complex)], "must hold numbers"),
        (matrix, [[[1.0], [1.0, 2.0]]], "must hold numbers"),
        (matrix, [x, [[0], [1]]], "from 0 to 0, and one is 1"),
        (bank, [x], "pass the expert ids"),
        (bank, [x, [[0], [3]]], "from 0 to 2, and one is 3"),
        (bank, [x, [[0], [-1]]], "one is -1"),
        (bank, [x, [[0], [2**32]]], "one is 4294967296"),
        (bank, [x, [[0.0], [1.0]]], "must be integers"),
        (bank, [x, [0, 1]], r"shape \[N, U\]"),
        (bank, [x, [[0], [1], [2]]], r"shape \[N, U\]"),
        (bank, [x, [[], []]], r"shape \[N, U\]"),
    ]:
        with pytest.raises(repack.UsageError, match=words):
            target.multiply(*arguments)
    with pytest.raises(repack.UsageError, match="use one of matvec"):
        bank.multiply(x, [[0], [1]], kernel="matmul_f32")
    assert not device.take_products()


def test_a_device_refuses_tensors_that_it_has_no_kernel_for(tmp_path, queue):
    source = write_gguf(tmp_path / "m.gguf", [weights("a", "q8_0", MATRIX), weights("b", "f16", MATRIX)])
    tensors = repack.open(repack.convert(source, target="vulkan").output).tensors
    with repack.open_device(queue=queue) as device:
        for name, words in ("a", "api='vulkan'"), ("b", "is raw"):
            with pytest.raises(repack.UsageError, match=words):
                device.load(tensors[name])


def test_wrong_devices_and_queues_are_refused(cl, queue):
    unordered = cl.CommandQueue(queue.context, properties=cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE)
    for options in {"api": "cuda"}, {"queue": queue, "device": 0}, {"queue": queue.context}, {"queue": unordered}:
        with pytest.raises(repack.UsageError):
            repack.open_device(**options)
    with pytest.raises(repack.NoDeviceError, match=r"repack\.devices\(\)"):
        repack.open_device("no such name", api="opencl")


def test_the_callers_queue_and_arrays(tmp_path, cl, queue):
    path, (_, bank_source) = container_of(tmp_path, "moe.q8_0", MATRIX, BANK)
    device = repack.open_device(queue=queue)
    x = activations(5, 352)
    ids = np.array([[0, 2]] * 4 + [[1, 0]], np.int32)
    matrix, bank = map(device.load, repack.open(path).tensors.values())
    on_device = cl.array.to_device(queue, x)
    for rows in slice(None), slice(1, 4), 3:
        y = matrix.multiply(on_device[rows])
        assert isinstance(y, cl.array.Array) and y.queue == queue
        assert np.array_equal(y.get(), matrix.multiply(x[rows]))
    assert matrix.multiply(on_device[:0]).shape == (0, 70)
    expected = routed_product(decoded(bank_source), x, ids)
    for picks in ids, cl.array.to_device(queue, ids):
        assert relative_error(bank.multiply(on_device, picks).get(), expected) < 0.01

    elsewhere = cl.CommandQueue(cl.Context([queue.device]))
    for wrong, words in [
        (cl.array.to_device(queue, x.astype(np.float16)), "contiguous float32"),
        (on_device[::2], "contiguous float32"),
        (cl.array.to_device(elsewhere, x), "another OpenCL context"),
    ]:
        with pytest.raises(repack.UsageError, match=words):
            matrix.multiply(wrong)
    for picks in ids + 1, cl.array.to_device(queue, ids.astype(np.int64) + 1):  # both are checked on the host
        with pytest.raises(repack.UsageError, match="one is 3"):
            bank.multiply(on_device, picks)


def test_a_product_waits_for_other_queues_and_they_wait_for_it(tmp_path, cl, queue):
    path, _ = container_of(tmp_path, "moe.q8_0", MATRIX)
    matrix = repack.open_device(queue=queue).load(repack.open(path).tensors["t0"])
    x = activations(352)
    expected = matrix.multiply(x)
    other = cl.CommandQueue(queue.context)
    gate = cl.UserEvent(queue.context)
    late = cl.array.to_device(other, np.zeros_like(x))
    writing = cl.enqueue_copy(other, late.data, x, wait_for=[gate], is_blocking=False)
    late.add_event(writing)
    try:
        y = matrix.multiply(late)  # which would never return if it waited on the host
        assert y.events and y.events[-1].command_execution_status != cl.command_execution_status.COMPLETE
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    assert np.array_equal(y.get(cl.CommandQueue(queue.context)), expected)


@pytest.mark.parametrize("shared", [True, False])
def test_shared_memory_is_read_in_place(shared, tmp_path, cl, queue):
    """Only a device that reads the file's own pages sees a later change to them."""
    path, (source,) = container_of(tmp_path, "moe.q8_0", MATRIX)
    device = repack.open_device(queue=queue)
    require(device.info.type == "cpu" and device.info.shares_host_memory, "an OpenCL driver for the CPU")
    if not shared:
        device._suite.driver.uploads_in_place = False  # as on a discrete GPU
    tensor = repack.open(path).tensors["t0"]
    matrix = device.load(tensor)
    assert np.array_equal(tensor.dequantize(), decoded(source))  # pages that were let go of are still readable
    del tensor
    gc.collect()
    codes = repack.inspect(path).tensors[0].planes[0]
    with path.open("r+b") as file:
        file.seek(codes.offset)
        file.write(bytes(codes.nbytes))
    expected = np.zeros(MATRIX) if shared else decoded(source)
    assert np.array_equal(matrix.dequantize(), expected)


def test_batches_longer_than_a_launch_and_ids_in_any_order(loaded, monkeypatch):
    monkeypatch.setattr("repack.kernels.launch_limits.MAX_POSITIONS", 7)
    _, _, (bank, experts) = loaded
    rng = np.random.default_rng(0)
    for tokens, picks in (9, 3), (3, 8):  # the second has more picks than fit a launch
        x, ids = activations(tokens, 352), np.asfortranarray(rng.integers(0, 3, (tokens, picks)))
        assert relative_error(bank.multiply(x, ids), routed_product(experts, x, ids)) < 0.01


def test_more_rows_than_are_decoded_at_once(loaded, monkeypatch):
    monkeypatch.setattr("repack.kernels.matrix._DEQUANTIZED_BYTES", 9 * 4 * 352)
    for matrix, reference in loaded[1:]:
        assert np.array_equal(matrix.dequantize(), reference)
