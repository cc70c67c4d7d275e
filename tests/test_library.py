"""The public interface, as docs/library.md and docs/kernels.md promise it."""

import dataclasses
import gc
import inspect
import re
import subprocess
import sys
import threading

import numpy as np
import pytest
from support import (
    DATA,
    ROOT,
    Recording,
    Weights,
    cli,
    container_of,
    decoded,
    entry,
    ragged_shape,
    relative_error,
    require,
    weights,
    write_gguf,
)
from tiny_models import Tiny, write_model

import repack
from repack.formats.layouts import LAYOUTS

BANK, MATRIX = (3, 70, 352), (70, 352)


def activations(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def routed_product(bank, x, ids):
    return np.einsum("pmk,pk->pm", bank[ids.reshape(-1)], np.repeat(x, ids.size // len(x), axis=0).astype(np.float64))


@pytest.fixture(params=["moe.q8_0", "vulkan.q8_0"])
def loaded(request, tmp_path, device_for):
    """A device, and on it a matrix and a bank, each with its reference weights."""
    path, sources = container_of(tmp_path, request.param, MATRIX, BANK)
    tensors = repack.open(path).tensors
    recording = Recording(device_for(tensors["t0"].api))
    device = recording.opened()
    return recording, *((device.load(tensors[source.name]), decoded(source)) for source in sources)


@pytest.fixture
def cl(device_for):
    device_for("opencl")
    import pyopencl.array

    return pyopencl


@pytest.fixture
def queue(cl, device_for):
    return cl.CommandQueue(cl.Context([device_for("opencl").queue.device]))


def interface():
    """A line for each public name, field and method."""

    def signature(function):
        parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
        return inspect.Signature([parameter for parameter in parameters if parameter.name != "self"])

    for name in repack.__all__:
        thing = getattr(repack, name)
        if not inspect.isclass(thing):
            yield f"{name}{signature(thing)}"
        elif issubclass(thing, Exception):
            yield f"{name}({', '.join(base.__name__ for base in thing.__bases__)}), exit {thing.exit_code}"
        else:
            fields = [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
            yield " ".join([f"{name}:", *(field for field in fields if not field.startswith("_"))])
            for member, value in vars(thing).items():
                if not member.startswith("_") and member not in fields:
                    yield f"    {member}{signature(value) if callable(value) else ''}"


def test_the_interface_is_frozen():
    """Callers depend on every line. Add to tests/data/interface.txt freely; change it only with a new major version."""
    assert list(interface()) == (DATA / "interface.txt").read_text().splitlines()
    page = (ROOT / "docs" / "library.md").read_text("utf-8")
    assert not [name for name in repack.__all__ if not re.search(rf"[`.]{name}\b", page)]


def test_importing_is_light_and_shadows_nothing():
    code = (
        "import sys, repack; assert not {'numpy', 'gguf', 'pyopencl', 'wgpu', 'click'} & set(sys.modules);"
        "[getattr(repack, name) for name in repack.__all__];"
        "assert all(callable(getattr(repack, name)) for name in repack.__all__)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_code_in_the_manual_runs(tmp_path, monkeypatch, capsys, cl):
    monkeypatch.chdir(tmp_path)
    source, page = write_model(tmp_path / "model.gguf", Tiny("granitemoe", "refact")), ROOT / "docs" / "library.md"
    text, names = page.read_text("utf-8"), {}
    for block in re.finditer(r"```python\n(.*?)```", text, re.S):
        exec(compile("\n" * text.count("\n", 0, block.start(1)) + block[1], page, "exec"), names)
    assert names["restored"].outputs[0].read_bytes() == source.read_bytes()
    assert re.search(r"table\.api\)  # (.*)", text)[1] in capsys.readouterr().out


def test_progress_comes_in_order_on_the_callers_thread(tmp_path, capfd):
    calls = []

    def note(stage, done, total):
        calls.append((stage, done, total, threading.current_thread()))

    source = write_gguf(tmp_path / "m.gguf", [weights(f"t{index}", "q8_0", MATRIX) for index in range(3)])
    path = repack.convert(source, compress=True, threads=2, progress=note).output
    assert repack.verify(path, checksums_only=True, progress=note).ok
    repack.restore(path, tmp_path / "again.gguf", progress=note)
    stages = list(dict.fromkeys(call[0] for call in calls))
    assert stages == ["converting", "compressing", "verifying", "restoring"]
    for stage in stages:
        _, done, totals, threads = zip(*(call for call in calls if call[0] == stage), strict=True)
        assert done[0] == 0 and list(done) == sorted(done) and set(totals) == {done[-1]}
        assert set(threads) == {threading.current_thread()}
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("work", ["convert", "verify", "restore"])
def test_an_exception_from_progress_stops_the_work_and_leaves_nothing(work, tmp_path, device_for):
    device_for("opencl")
    path, _ = container_of(tmp_path, "moe.q8_0", MATRIX, MATRIX)
    paths = {"convert": [tmp_path / "model.gguf", tmp_path / "new"], "restore": [path, tmp_path / "new"]}
    before = set(tmp_path.iterdir())

    def cancel(stage, done, total):
        if done:
            raise LookupError("enough")

    with pytest.raises(LookupError, match="enough"):
        getattr(repack, work)(*paths.get(work, [path]), progress=cancel)
    assert set(tmp_path.iterdir()) == before


def test_open_refuses_what_is_no_container(tmp_path):
    path, _ = container_of(tmp_path, "moe.q8_0")
    (tmp_path / "short.rpk").write_bytes(path.read_bytes()[:-20000])
    (tmp_path / "empty.rpk").touch()
    for name in "model.gguf", "missing.rpk", "short.rpk", "empty.rpk", ".":
        with pytest.raises(repack.RepackError, match=re.escape(str(tmp_path / name))):
            repack.open(tmp_path / name)


@pytest.mark.parametrize("compress", [False, True])
def test_open_gives_metadata_and_views_that_outlive_it(compress, tmp_path):
    norm = Weights("norm", "f32", (5,), np.arange(5, dtype=np.float32).view(np.uint8))
    tensors = [weights("head", "q4_k", (70, 512)), norm, weights("position_embd.weight", "q8_0", (9, 64))]
    entries = [entry("general.architecture", 8, "llama"), entry("words", 8, ["a", "é"]), entry("sizes", 5, [1, -2])]
    result = repack.convert(write_gguf(tmp_path / "m.gguf", tensors, entries, alignment=64), compress=compress)
    with repack.open(result.output) as model:
        assert model.id == result.container.id
        assert dict(model.metadata) == {"general.architecture": "llama", "words": ["a", "é"], "sizes": [1, -2]}
        assert model.metadata.get("repack.target") is None
        found = list(model.tensors.values())
    del model
    gc.collect()
    assert [(tensor.name, tensor.type, tensor.shape) for tensor in found] == [tensor[:3] for tensor in tensors]
    assert [(tensor.layout, tensor.api) for tensor in found] == [("tiled.q4_k", "opencl"), ("raw", None), ("raw", None)]
    assert {name: (plane.dtype, plane.shape) for name, plane in found[0].planes.items()} == {
        "q": (np.uint32, (2, 2, 8, 64, 4)),
        "s": (np.uint8, (2, 2, 64, 12)),
        "d": (np.float16, (2, 2, 64)),
        "dm": (np.float16, (2, 2, 64)),
    }
    assert found[1].planes["raw"].tolist() == found[1].dequantize().tolist() == [0, 1, 2, 3, 4]
    assert np.array_equal(found[2].planes["raw"], tensors[2].data)
    assert np.array_equal(found[0].dequantize(), decoded(tensors[0]))
    assert np.array_equal(found[2].dequantize([8, 0]), decoded(tensors[2])[[8, 0]])
    assert not any(plane.flags.writeable or plane.flags.owndata for t in found for plane in t.planes.values())


def assert_dequantizes(thing, bank):
    flat = bank.reshape(-1, bank.shape[-1])
    rows = np.array([[len(flat) - 1, 0], [64, 0]])
    assert np.array_equal(thing.dequantize(), bank)
    assert np.array_equal(thing.dequantize(rows), flat[rows])
    assert np.array_equal(thing.dequantize(3), flat[3])
    assert thing.dequantize([]).shape == (0, flat.shape[1])
    last = len(flat) // 70 - 1
    assert np.array_equal(thing.dequantize(expert=last), flat[-70:])
    assert np.array_equal(thing.dequantize([69, 1], expert=last), flat[[-1, -69]])
    for wrong in [len(flat)], [-1], [0.5], [True], [[0], [0, 1]], "0":
        with pytest.raises(repack.UsageError, match="rows must be"):
            thing.dequantize(wrong)
    for rows, expert in ([70], 0), ([0], last + 1), ([0], -1), ([0], [0, 0]):
        with pytest.raises(repack.UsageError):
            thing.dequantize(rows, expert)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pack_unpack_and_dequantize_without_files(layout):
    source = weights("t0", layout.split(".")[1], ragged_shape(layout))
    planes = repack.pack(np.asfortranarray(source.data), layout)
    assert np.array_equal(repack.unpack(planes, layout, source.shape), source.data)
    assert_dequantizes(repack.Tensor("t0", source.type, source.shape, layout, planes), decoded(source))


def test_pack_gives_a_containers_planes(tmp_path):
    path, (source,) = container_of(tmp_path, "moe.q5_k")
    stored, packed = repack.open(path).tensors["t0"].planes, repack.pack(source.data, "moe.q5_k")
    assert list(stored) == list(packed) and all(np.array_equal(stored[name], packed[name]) for name in packed)


def test_wrong_blocks_and_planes_are_refused():
    blocks = weights("t0", "q4_0", (2, 64)).data
    planes, huge = repack.pack(blocks, "moe.q4_0"), blocks.copy()
    for call, words in [
        (lambda: repack.pack(blocks, "moe"), "no layout 'moe'"),
        (lambda: repack.pack(blocks, "moe.q8_0"), "34-byte blocks"),
        (lambda: repack.pack(blocks.astype(np.float32), "moe.q4_0"), "must be uint8"),
        (lambda: repack.pack(blocks[:0], "moe.q4_0"), "cannot hold"),
        (lambda: repack.pack(np.stack([blocks] * 2), "noshuffle.q4_0"), "cannot hold"),
        (lambda: repack.unpack(planes, "moe.q4_0", (2, 96)), "needs a plane 'q'"),
        (lambda: repack.unpack({"q": planes["q"]}, "moe.q4_0", (2, 64)), "needs a plane 'scale'"),
        (lambda: repack.Tensor("t0", "Q4_0", (2, 64), "moe.q4_0", planes), "lower case"),
        (lambda: repack.Tensor("t0", "q5_0", (2, 64), "moe.q4_0", planes), "cannot hold a tensor of q5_0"),
        (lambda: repack.Tensor("t0", "q4_0", (3, 64), "raw", {"raw": blocks}).dequantize(), "needs a plane 'raw'"),
    ]:
        with pytest.raises(repack.UsageError, match=words):
            call()
    huge[1, :2].view(np.float16)[0] = 9000
    with pytest.raises(repack.InputError, match="block 2"):
        repack.pack(huge, "moe.q4_0")


def test_a_kernel_dequantizes_as_the_host_does(loaded):
    for matrix, reference in loaded[1:]:
        assert matrix.shape == reference.shape
        assert_dequantizes(matrix, reference)


def test_the_kernel_is_chosen_by_the_number_of_tokens(loaded):
    device, (matrix, dense), (bank, experts) = loaded
    for shape, kernel in ((352,), "matvec"), ((1, 352), "matvec"), ((2, 352), "matmul"), ((33, 352), "matmul"):
        x = activations(*shape)
        y = matrix.multiply(x)
        assert (y.dtype, y.shape, device.take_products()) == (np.float32, (*shape[:-1], 70), [kernel])
        assert relative_error(y, x @ dense.T) < 0.01
    batched = "matmul" if device.info.api == "opencl" else "matvec"
    for picks, kernel in ([[2, 0, 1, 2]], "matvec"), ([[2], [0], [2]], "matvec"), ([[2, 0], [1, 2]], batched):
        x = activations(len(picks), 352)
        assert relative_error(bank.multiply(x, picks), routed_product(experts, x, np.array(picks))) < 0.01
        assert device.take_products() == [kernel]
    assert "matmul_f32" not in bank.kernels()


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
    source = write_gguf(tmp_path / "m.gguf", [weights("a", "q8_0", MATRIX), weights("b", "q4_0", MATRIX)])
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
    with pytest.raises(repack.NoDeviceError, match="repack devices"):
        repack.open_device("no such name", api="opencl")


def test_the_callers_queue_and_arrays(tmp_path, cl, queue):
    path, sources = container_of(tmp_path, "moe.q8_0", MATRIX, BANK)
    device, x, ids = repack.open_device(queue=queue), activations(5, 352), np.array([[0, 2]] * 4 + [[1, 0]], np.int32)
    matrix, bank = map(device.load, repack.open(path).tensors.values())
    on_device = cl.array.to_device(queue, x)
    for rows in slice(None), slice(1, 4), 3:
        y = matrix.multiply(on_device[rows])
        assert isinstance(y, cl.array.Array) and y.queue == queue
        assert np.array_equal(y.get(), matrix.multiply(x[rows]))
    assert matrix.multiply(on_device[:0]).shape == (0, 70)
    for picks in ids, cl.array.to_device(queue, ids):
        assert relative_error(bank.multiply(on_device, picks).get(), routed_product(decoded(sources[1]), x, ids)) < 0.01

    elsewhere = cl.CommandQueue(cl.Context([queue.device]))
    for wrong, words in [
        (cl.array.to_device(queue, x.astype(np.float16)), "contiguous float32"),
        (on_device[::2], "contiguous float32"),
        (cl.array.to_device(elsewhere, x), "another OpenCL context"),
    ]:
        with pytest.raises(repack.UsageError, match=words):
            matrix.multiply(wrong)
    with pytest.raises(repack.UsageError, match="one is 3"):
        bank.multiply(on_device, cl.array.to_device(queue, ids + 1))


def test_a_product_waits_for_other_queues_and_they_wait_for_it(tmp_path, cl, queue):
    path, _ = container_of(tmp_path, "moe.q8_0", MATRIX)
    matrix, x = repack.open_device(queue=queue).load(repack.open(path).tensors["t0"]), activations(352)
    expected, other, gate = matrix.multiply(x), cl.CommandQueue(queue.context), cl.UserEvent(queue.context)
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
        device._suite.device.uploads_in_place = False  # as on a discrete GPU
    tensor = repack.open(path).tensors["t0"]
    matrix = device.load(tensor)
    assert np.array_equal(tensor.dequantize(), decoded(source))  # pages that were let go of are still readable
    del tensor
    gc.collect()
    codes = repack.inspect(path).tensors[0].planes[0]
    with path.open("r+b") as file:
        file.seek(codes.offset)
        file.write(bytes(codes.nbytes))
    assert np.array_equal(matrix.dequantize(), decoded(source) * (not shared))


def documented_arguments():
    """For each kernel, the argument names in its code block."""
    page = re.sub(r"\[.*?\]", "", (ROOT / "docs" / "kernels.md").read_text("utf-8"))
    return {name: re.findall(r"(\w+)[,)]", rest) for name, rest in re.findall(r"^    (\w+)(\([^)]*\))", page, re.M)}


@pytest.fixture
def exported(tmp_path, cl, queue):
    """A bank, its reference weights, and the kernels that `repack kernels` wrote for it."""
    path, (source,) = container_of(tmp_path, "moe.q5_0", BANK)
    run = cli("kernels", path, "-o", tmp_path / "cl", "--json")
    assert run.code == 0 and sorted(run.json["files"]) == sorted(map(str, (tmp_path / "cl").iterdir()))
    has_mma, kernels = "mma" in repack.open_device(queue=queue).info.features, {}
    for file in (tmp_path / "cl").iterdir():
        name = file.name.split(".")[0]
        assert name.removesuffix("_image") in documented_arguments()
        if name != "matmul_mma" or has_mma:
            program = cl.Program(queue.context, file.read_text("utf-8")).build("-cl-kernel-arg-info", cache_dir=False)
            kernels[name] = cl.Kernel(program, name.removesuffix("_image"))
    return repack.open(path).tensors["t0"], decoded(source), kernels


@pytest.mark.filterwarnings("ignore:Non-empty compiler output")
def test_the_exported_kernels_are_as_their_page_says(exported, cl, queue):
    tensor, reference, kernels = exported
    for kernel in kernels.values():
        names = [kernel.get_arg_info(index, cl.kernel_arg_info.NAME) for index in range(kernel.num_args)]
        documented = " ".join(documented_arguments()[kernel.function_name])
        assert names == documented.replace("PLANES", " ".join(f"{name}_plane" for name in tensor.planes)).split()

    def launch(name, groups, *arguments):
        values = [np.uint32(value) if isinstance(value, int) else value.data for value in arguments]
        kernels[name](queue, (64 * groups[0], groups[1]), (64, 1), *values)

    def empty(nbytes):
        return cl.array.empty(queue, nbytes, np.uint8)

    # The routed batch, step by step as the page has it.
    (experts, rows, columns), tokens, picks = BANK, 40, 2
    x, ids = activations(tokens, columns), np.random.default_rng(0).choice(np.uint32([0, 2]), (tokens, picks))
    blocks, tiles = x.size // 32, ids.size // 32 + experts
    planes = [cl.array.to_device(queue, plane) for plane in tensor.planes.values()]
    quantized, gathered = ((empty(n * columns), empty(n * columns // 4)) for n in (tokens, 32 * tiles))
    slots, owners, count, y = empty(128 * tiles), empty(2 * tiles), empty(4), empty(4 * ids.size * rows)
    launch("quantize", (-(-blocks // 64), 1), cl.array.to_device(queue, x), *quantized, blocks)
    launch("route", (1, 1), cl.array.to_device(queue, ids), slots, owners, count, ids.size, 0, experts)
    launch("gather", (32 * tiles, 1), *quantized, slots, count, *gathered, columns, picks)
    sizes = rows, columns, rows, 0, ids.size, 1
    launch("matmul_dp4a", (tiles, -(-rows // 64)), *planes, *gathered, slots, owners, count, y, *sizes)
    assert relative_error(y.get().view(np.float32).reshape(-1, rows), routed_product(reference, x, ids)) < 0.01


def test_exporting_keeps_edited_files_unless_forced(tmp_path):
    path, _ = container_of(tmp_path, "tiled.q4_k")
    files = repack.export_kernels(path, tmp_path / "a" / "b")
    original = files[0].read_text()
    assert repack.export_kernels(path, files[0].parent) == files
    files[0].write_text("mine")
    with pytest.raises(repack.OutputError):
        repack.export_kernels(path, files[0].parent)
    assert files[0].read_text() == "mine"
    repack.export_kernels(path, files[0].parent, force=True)
    assert files[0].read_text() == original
    with pytest.raises(repack.OutputError):
        repack.export_kernels(path, path)
    with pytest.raises(repack.InputError, match="no OpenCL layout"):
        repack.export_kernels(container_of(tmp_path, "vulkan.q8_0")[0], tmp_path / "none")
