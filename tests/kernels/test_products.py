"""Every layout through its reader, and every type and family through every kernel and through verify."""

import dataclasses

import numpy as np
import pyopencl as cl
import pytest

import repack
from repack.formats.layouts import LAYOUTS
from repack.kernels.opencl.device import OpenCLDriver
from support.containers import container_of
from support.devices import Borrowed, local_device, verify_briefly, verify_on
from support.gguf_files import write_gguf
from support.products import EVERY_TYPE, assert_decodes, assert_layout_works, assert_products, load
from support.tensors import decoded, weights
from support.thoroughness import rarely, usually

# The products see only a reader's blocks and a type's properties, and compiling them is most of the suite's time.
# These have a scale and a min for a block or for each half, a zero code, no min, and a grid with signed codes.
SOME_LAYOUTS = ["tiled.q4_k", "moe.q5_0", "trans4.q2_k", "trans4.iq3_s", "vulkan.q6_k"]


def test_those_layouts_have_every_type_and_family():
    some = [LAYOUTS[layout] for layout in EVERY_TYPE]
    assert {layout.type for layout in some} == {layout.type for layout in LAYOUTS.values()}
    assert {layout.family for layout in some} == {layout.family for layout in LAYOUTS.values()}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_reader_gives_the_sources_weights(layout, tmp_path, device_for):
    assert_decodes(layout, tmp_path, device_for(LAYOUTS[layout].api))


@pytest.mark.parametrize("layout", sorted(set(EVERY_TYPE) - set(SOME_LAYOUTS)))
def test_a_types_reference_agrees_with_its_reader_and_a_product(layout, tmp_path, device_for):
    path, _ = container_of(tmp_path, layout)
    assert verify_briefly(device_for(LAYOUTS[layout].api), path).ok


@pytest.mark.parametrize("layout", usually(SOME_LAYOUTS, of=LAYOUTS))
def test_layout_on_the_device(layout, tmp_path, device_for):
    assert_layout_works(layout, tmp_path, device_for(LAYOUTS[layout].api))


@pytest.mark.parametrize(
    ("layout", "shape"),
    [
        rarely("tiled.q6_k", (49155, 256)),
        ("tiled.q4_k", (1, 256)),
        ("moe.q5_0", (1, 32)),
        ("moe.q5_0", (65, 96)),
        ("moe.q8_0", (2, 129, 1152)),
        rarely("trans4.mxfp4", (5, 3, 2880)),
        rarely("trans4.q1_0", (2, 1, 128)),
        rarely("noshuffle.iq2_s", (1, 256)),
        ("trans4.q2_k", (3, 8448)),  # more blocks than a matrix-vector kernel stages at once
        ("moe.q8_0", (1100, 2, 32)),  # more experts than the router takes at once
        ("vulkan.q8_0", (2, 1, 96)),
    ],
)
def test_awkward_shapes(layout, shape, tmp_path, device_for):
    path, (tensor,) = container_of(tmp_path, layout, shape)
    device = device_for(LAYOUTS[layout].api)
    assert verify_briefly(device, path, only=None).ok
    assert_products(load(device, path), decoded(tensor))


@pytest.mark.parametrize(
    ("layout", "shape"),
    [
        ("tiled.q4_k", (2100, 1024)),
        rarely("moe.q5_0", (2, 2100, 1024)),
        ("moe.q5_0", (9, 300, 1024)),
        ("vulkan.q8_0", (2, 1000, 1024)),
    ],
)
@pytest.mark.slow
def test_a_tensor_larger_than_the_largest_buffer_is_split(layout, shape, tmp_path, device_for):
    limit = 1 << 19

    class Small(Borrowed):
        def allocate(self, nbytes):
            assert nbytes <= limit
            return self._device.allocate(nbytes)

        def upload(self, data):
            assert data.nbytes <= limit
            return self._device.upload(data)

    path, (tensor,) = container_of(tmp_path, layout, shape)
    device = Small(device_for(LAYOUTS[layout].api), max_buffer=limit, memory=2 * limit, simulated=True)
    report = verify_on(device, path)
    assert report.ok and report.weights_checked == np.prod(shape)
    assert (report.fit.fits_buffers, report.fit.fits_memory, len(report.warnings)) == (False, False, 4)
    assert "a region at a time" in report.warnings[2]
    matrix, reference = load(device, path), decoded(tensor)
    assert_products(matrix, reference, tokens=70)
    rows = [shape[-2] - 1, 0, 257]
    last = reference.reshape(-1, *shape[-2:])[-1]
    assert np.array_equal(matrix.dequantize(rows, expert=reference.size // last.size - 1), last[rows])


@pytest.mark.parametrize("layout", ["moe.q6_k", "vulkan.q6_k", "trans4.mxfp4"])
def test_subnormal_and_zero_scales_survive(layout, tmp_path, device_for):
    kind = LAYOUTS[layout].type
    tensor = weights("t0", kind.name, (70, 512))
    blocks = tensor.data.reshape(-1, kind.nbytes)
    if kind.name == "mxfp4":
        blocks[:] = 0  # as real models have them
    else:
        blocks[:, kind.fields["d"].offset + 1] &= 0x83  # clears the exponent of the f16
    path = repack.convert(write_gguf(tmp_path / "m.gguf", [tensor]), layouts={"*": LAYOUTS[layout].family}).output
    device = device_for(LAYOUTS[layout].api)
    assert verify_briefly(device, path).ok
    assert np.array_equal(load(device, path).dequantize(np.arange(70)) != 0, decoded(tensor) != 0)


def test_portable_runs_plain_code_on_plain_buffers(tmp_path, device_for):
    path, _ = container_of(tmp_path, "moe.q5_0")
    report = verify_briefly(device_for("opencl"), path, only=None, portable=True)
    assert report.ok and report.dot_product == "plain code"
    assert not [kernel for kernel in report.kernels if "image" in kernel or "mma" in kernel]


@pytest.mark.slow
def test_the_unrolled_code_that_gpus_get(tmp_path, device_for):
    path, _ = container_of(tmp_path, "moe.q5_0")
    assert verify_on(Borrowed(device_for("opencl"), type="gpu", compute_units=132), path).ok


def test_transfers_as_a_discrete_gpu_takes_them(tmp_path, monkeypatch):
    monkeypatch.setattr("repack.kernels.opencl.device._PINNED_FROM", 0)
    monkeypatch.setattr("repack.kernels.opencl.pinned._SHARE_BYTES", 4096)
    monkeypatch.setattr("repack.kernels.opencl.pinned._SLOT_BYTES", 4096)
    device = OpenCLDriver(local_device("opencl").queue)
    device.info = dataclasses.replace(device.info, shares_host_memory=False)
    device.uploads_in_place = False
    path, (tensor,) = container_of(tmp_path, "moe.q5_0")
    assert device.host_memory(16) is not None
    assert verify_briefly(device, path).ok  # from pinned memory
    assert_products(load(device, path), decoded(tensor))  # from the mapped file, through the slots
    data = np.random.default_rng(0).integers(0, 256, 50 * 4096 + 12, np.uint8)  # round the slots several times
    buffer = device.allocate(8 + data.nbytes)
    device.write(buffer, data, offset=8)
    assert np.array_equal(device.read(buffer, data.nbytes, offset=8), data)

    gate = cl.UserEvent(device.context)  # behind which the first small write still holds its memory for the second
    cl.enqueue_barrier(device.queue, wait_for=[gate])
    for start in 0, 64:
        device.write(buffer, data[start : start + 64], offset=start)
    gate.set_status(cl.command_execution_status.COMPLETE)
    assert np.array_equal(device.read(buffer, 128), data[:128])


@pytest.mark.slow
def test_many_short_experts_need_no_huge_buffer(tmp_path, device_for):
    class Measured(Borrowed):
        def allocate(self, nbytes):
            assert nbytes <= 128 << 20
            return self._device.allocate(nbytes)

    path, _ = container_of(tmp_path, "moe.q5_0", (100, 1, 16384))
    assert verify_on(Measured(device_for("opencl")), path, only=["matmul_dp4a"]).ok
