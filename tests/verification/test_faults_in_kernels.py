"""Faults as a buggy driver would make them, planted in the kernels' sources and in the device's calls.

Each is met on a local device. A thorough run meets it through the agent too, within a phone's limits.
"""

import math

import numpy as np
import pytest

import repack
from repack.formats.types import TYPES
from repack.verification.synthetic import random_blocks
from support.containers import container_of
from support.devices import Borrowed, Fault, kernel_name, local_device, verify_briefly, verify_on
from support.gguf_files import write_gguf
from support.tensors import decoded, weights
from support.thoroughness import rarely, usually

PRODUCTS = ["matvec", "matvec_x8", "matmul_dp4a", "matmul_f32"]


@pytest.fixture
def failure_of(tmp_path, opencl):
    def run(layout, *faults, only=None):
        path, _ = container_of(tmp_path, layout)
        device = Borrowed(opencl, faults)
        report = verify_on(device, path, only)
        assert device.applied == set(faults) and not report.ok
        return report.tensors[0].failures[0]

    return run


@pytest.mark.parametrize("kernel", PRODUCTS)
def test_a_wrong_index_in_one_kernel(kernel, failure_of):
    failure = failure_of("tiled.q4_k", Fault(kernel, "block", "if (m == 69) block.codes = block.codes.s10325476;"))
    assert (failure.check, failure.kernel) == ("kernels", f"{kernel}[tiled.q4_k]")
    assert (failure.expert, failure.row) == (0, 69) and failure.column is not None
    assert failure.expected != failure.actual


def test_a_wrong_scale_in_the_reader(failure_of):
    failure = failure_of(
        "moe.q8_0", Fault("dequantize", "block", "if (e == 1 && m == 33 && run == 0 && j == 4) block.scale *= 2;")
    )
    assert (failure.check, failure.expert, failure.row, failure.column) == ("weights", 1, 33, 128)
    assert failure.expected == decoded(weights("t0", "q8_0", (3, 70, 352)))[1, 33, 128]


def test_a_wrong_entry_of_a_codebook(failure_of):
    fault = Fault("dequantize", "block", "if ((block.codes.s0 & 0xFF) == 6) block.codes.s0 -= 1;")
    failure = failure_of("trans4.mxfp4", fault)
    assert failure.check == "weights" and failure.actual / failure.expected == 5 / 6


def test_one_wrong_entry_of_a_grid(failure_of):
    """Of 512, and in one product alone."""
    statement = (
        "const Bits bits = read_bits(PLANES, M, K, e, m, run, j);"
        "if ((bits.q.x & 0xFF) == 77 && (bits.qh.x & 1)) block.codes.s0 ^= 0x200;"
    )
    failure = failure_of("trans4.iq3_s", Fault("matvec", "block", statement), only=["matvec"])
    assert (failure.kernel, failure.column % 32) == ("matvec[trans4.iq3_s]", 1)


def test_a_min_that_is_right_for_half_a_block(failure_of):
    failure = failure_of("trans4.q2_k", Fault("matmul_dp4a", "block", "if (m == 69) block.min.y = block.min.x;"))
    assert (failure.kernel, failure.row) == ("matmul_dp4a[trans4.q2_k]", 69) and failure.column % 32 >= 16


def test_the_factors_of_another_row_of_the_band(failure_of):
    statement = "if (e == 1 && m == 45 && run == 1) block.scale = block_in_band(entry, 4, j).scale;"
    failure = failure_of("cpu8x4.q5_k", Fault("dequantize", "block", statement))
    assert (failure.check, failure.expert, failure.row, failure.column // 256) == ("weights", 1, 45, 1)


def test_a_fault_only_in_the_image_path(failure_of, opencl):
    assert opencl.info.max_image_texels
    failure = failure_of("moe.q5_0", Fault("matmul_dp4a+image", "block", "block.codes.s3 ^= 1;"))
    assert failure.kernel == "matmul_dp4a+image[moe.q5_0]"


@pytest.mark.parametrize(
    "fault",
    [
        Fault("matmul_dp4a", "result", "if (m == 41 && s == 31) position = EMPTY_SLOT;"),
        Fault("matvec", "result", "if (m == 41) sum = NAN;"),
    ],
    ids=["never written", "NaN"],
)
def test_a_result_that_is_no_number(fault, failure_of):
    failure = failure_of("moe.q5_0", fault)
    assert (failure.check, failure.row) == ("kernels", 41) and math.isnan(failure.actual)
    assert ("never writes its result" in failure.message) == ("EMPTY_SLOT" in fault.statement)


@pytest.mark.parametrize("kernel", usually(["matvec"], of=PRODUCTS))
def test_one_block_dropped_from_one_row_at_k_14336(kernel, tmp_path, opencl):
    shape = (70, 14336)
    blocks = random_blocks(TYPES["q4_k"], shape, np.random.default_rng(1))
    blocks[29, 37 * 144 :][:4] = np.array([2.0**-22] * 2, "<f2").view(np.uint8)  # far below a dense product's bound
    tensor = weights("t0", "q4_k", shape)._replace(data=blocks)
    path = repack.convert(write_gguf(tmp_path / "m.gguf", [tensor])).output
    fault = Fault(kernel, "block", "if (m == 29 && 8 * run + j == 301) block.scale = block.min = 0.0f;")
    failure = verify_on(Borrowed(opencl, [fault]), path, only=[kernel]).tensors[0].failures[0]
    assert (failure.kernel, failure.row, failure.column // 32) == (f"{kernel}[tiled.q4_k]", 29, 301)
    assert (failure.expected, failure.actual) == (decoded(tensor)[29, failure.column], 0)


@pytest.mark.parametrize("kernel", ["quantize", rarely("matvec")])  # the second has a quantiser inside it
@pytest.mark.parametrize(
    ("place", "statement"),
    [
        ("factor", "factor = 0.0f;"),
        ("factor", "if (factor) low = trunc(low * factor) / factor;"),
        ("quantized", "quantized.scales.y = 0.0f;"),
    ],
    ids=["zeros", "truncates", "no sum"],
)
def test_a_broken_quantiser(kernel, place, statement, failure_of):
    failure = failure_of("moe.q5_0", Fault(kernel, place, statement))
    assert (failure.check, kernel_name(failure.kernel)) == ("kernels", kernel)


@pytest.mark.parametrize(
    ("fault", "kernel"),
    [
        (Fault("route", "tiles", "if (end > first + 1) experts[first + 1] = (e + 1) % E;"), "route"),
        (Fault("route", "tiles", "if (e == E - 1) *count = end - 1;"), "route"),
        (Fault("gather", "row", "if (!empty) row = slots[slot] / max(picks, 2u);"), "matmul_"),
        (Fault("gather", "row", "if (picks > 1) row = 0;"), "matmul_"),
    ],
    ids=["a crowded expert's second tile", "a lost tile", "a row for each position", "a row for each token"],
)
def test_broken_routing(fault, kernel, failure_of):
    assert failure_of("moe.q5_0", fault, only=["matmul_dp4a"]).kernel.startswith(kernel)


@pytest.mark.parametrize(
    "fault",
    [
        Fault("matvec", "result", "at = position * M + m;"),
        Fault("matvec", "expert", "if (E) e = min(e, E - 1);"),
        Fault("matmul_f32", "result", "wanted = n < tokens && m <= M && y_first + m < y_stride;"),
        Fault("route", "start", "first_expert = 0;"),
        Fault("matvec", "quantized", "quantized.scales = as_float2(as_uint2(quantized.scales) & 0xFFFFE000u);"),
    ],
    ids=[
        "ignores the part's rows",
        "takes another part's expert",
        "writes a row more",
        "ignores the part's experts",
        "f16 scales",
    ],
)
def test_a_fault_that_only_a_split_tensor_or_real_activations_show(fault, tmp_path, opencl):
    path, _ = container_of(tmp_path, "moe.q5_0", (3, 70, 352), (70, 352))
    only = ["matmul_dp4a"] if fault.kernel == "route" else ["matvec", fault.kernel]
    report = verify_on(Borrowed(opencl, [fault]), path, only)
    assert {kernel_name(failure.kernel) for tensor in report.tensors for failure in tensor.failures} == {fault.kernel}


def test_a_tensor_of_zeros_does_not_stand_for_its_shape(tmp_path, opencl):
    real = weights("t1", "q5_0", (70, 352))
    zeros = real._replace(name="t0", data=np.zeros_like(real.data))
    path = repack.convert(write_gguf(tmp_path / "m.gguf", [zeros, real])).output
    device = Borrowed(opencl, [Fault("matmul_dp4a", "result", "if (K == 352 && s == 20) sums[s] *= -2;")])
    assert verify_briefly(device, path, only=["matmul_dp4a"]).tensors[1].failures[0].column is not None
    assert "weights that are zero" in verify_briefly(device, path, quick=True).warnings[0]


def test_a_fault_that_only_one_shape_shows(tmp_path, opencl):
    path, _ = container_of(tmp_path, "moe.q5_0", (70, 128), (70, 160))
    device = Borrowed(opencl, [Fault("matmul_dp4a", "blocks", "if (K < 256) blocks = blocks / 4 * 4;")])
    report = verify_briefly(device, path, only=["matmul_dp4a"])
    assert [tensor.ok for tensor in report.tensors] == [True, False]
    assert report.tensors[1].failures[0].column == 128


def test_a_reference_that_shares_the_readers_fault(failure_of):
    """The device agrees with itself, and only the host's samples can tell."""
    in_reader = Fault("dequantize", "block", "block.scale *= 2; block.min *= 2;")
    in_reference = Fault("compare_weights", "reference", "right.weights *= 2;")
    failure = failure_of("moe.q5_0", in_reader, in_reference)
    assert (failure.check, failure.expert, failure.row, failure.column) == ("weights", 0, 0, 0)


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        (Fault("compare_weights", "differs", "differs = false;"), "planted"),
        (Fault("compare_weights", "sums", "result.zw *= 16;"), "other sums"),
        (Fault("compare_weights", "reference", "if (source_row == 100) right.weights += 1;"), "the host does not"),
        (Fault("compare_weights", "sums", "if (source_row == 100) result.x *= 2;"), "the host does not"),
    ],
    ids=["blind", "too lenient", "a wrong reference", "a wrong sum"],
)
def test_a_comparison_that_cannot_be_trusted(fault, told, failure_of):
    failure = failure_of("moe.q5_0", fault)
    assert told in failure.message and failure.kernel == "compare_weights"


class Dropping(Borrowed):
    """Never launches one kernel, or launches half of its groups."""

    def __init__(self, device, label, only_half):
        super().__init__(device)
        self._label, self._only_half = label, only_half

    def launch(self, kernel, groups, items, args, first_group):
        if kernel.label != self._label:
            self._device.launch(kernel, groups, items, args, first_group)
        elif self._only_half:
            self._device.launch(kernel, (max(1, groups[0] // 2), max(1, groups[1] // 2)), items, args, first_group)


class Stale(Borrowed):
    """Gives the first tensor's planes and source in place of the second's."""

    def __init__(self, device, path, sources):
        super().__init__(device)
        first, second = repack.open(path).tensors.values()
        pairs = [(second.planes[name], plane) for name, plane in first.planes.items()]
        pairs.append((sources[1].data, sources[0].data))
        self._older = {new.tobytes(): old.reshape(-1).view(np.uint8) for new, old in pairs}

    def upload(self, data):
        return self._device.upload(self._older.get(data.tobytes(), data))

    def write(self, buffer, data, offset=0):
        self._device.write(buffer, self._older.get(data.tobytes(), data), offset)


def assert_any_dropped_call_is_caught(device, layout, folder):
    path, sources = container_of(folder, layout, (3, 70, 352), (3, 70, 352))
    device = Borrowed(device, simulated=True)  # the few batch sizes of a simulator must be enough
    # Poison is only a precaution: without it, right results are still right.
    labels = [label for label in verify_on(device, path).kernels if label != "fill"]
    assert len(labels) >= 5
    for label in labels:
        assert not verify_on(Dropping(device, label, only_half=False), path).ok, label
        if label.startswith(("compare", "dequantize", "mat")):
            assert not verify_on(Dropping(device, label, only_half=True), path).ok, label
    assert [tensor.ok for tensor in verify_on(Stale(device, path, sources), path).tensors] == [True, False]


def test_any_dropped_call_is_caught(tmp_path, opencl):
    assert_any_dropped_call_is_caught(opencl, "moe.q5_0", tmp_path)


def test_any_dropped_call_is_caught_under_vulkan(tmp_path):
    assert_any_dropped_call_is_caught(local_device("vulkan"), "vulkan.q8_0", tmp_path)
