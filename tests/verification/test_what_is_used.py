"""What is checked is what is used: faults that only the library's own batches, values, sizes and calls show."""

import dataclasses

import numpy as np
import pytest

import repack
from repack.kernels import launch_limits, matrix, prepared
from repack.kernels.opencl import catalogue
from support.containers import container_of
from support.devices import Borrowed, Fault, Recording, kernel_name, local_device, verify_briefly, verify_on
from support.gguf_files import write_gguf
from support.tensors import weights
from support.thoroughness import rarely

MATRIX, BANK = (70, 352), (3, 70, 352)


def failures(path, fault):
    """With one product: the faulty one, or else one that uses every other kernel."""
    device = Borrowed(local_device("opencl"), [fault])
    report = verify_on(device, path, only=[fault.kernel if fault.kernel.startswith("mat") else "matmul_dp4a"])
    assert device.applied
    return [tensor.failures[0] if tensor.failures else None for tensor in report.tensors]


FAULTS = {
    "a last tile of N % 32": (MATRIX, Fault("matmul_dp4a", "slots", "if (!routed && N == first_slot + 32) used = 0;")),
    "one remainder of a tile": (MATRIX, Fault("matmul_f32", "result", "if (N == 11) sums[n] *= 2;")),
    "a third tile": (MATRIX, Fault("matmul_dp4a", "result", "if (tile == 2 && N == 65) sums[s] *= 2;")),
    "a full tile of one expert": (BANK, Fault("matmul_dp4a", "result", "if (used == 32 && N < 35) sums[s] *= 2;")),
    "the router's loop runs once": (BANK, Fault("route", "start", "positions = min(positions, 1024u);")),
    "a last group of five tokens": (MATRIX, Fault("matvec_x8", "result", "if (tokens == 5 && n == 4) sum *= 2;")),
    "a launch that only others choose": (MATRIX, Fault("matvec_x8", "result", "if (group_rows == 256) sum *= 2;")),
    "a NaN leaks into the next token": (MATRIX, Fault("matvec_x8", "result", "sum += 0.0f * partial_sums[0][row];")),
    "a NaN leaks at the end of a long row": (
        (9, 1056),
        Fault("matvec_x8", "result", "if (K == 1056) sum += 0.0f * partial_sums[0][row];"),
    ),
    "a plain matrix with picks": (MATRIX, Fault("matvec", "result", "if (E == 1 && picks > 1) sum *= 2;")),
    "half a block of zeros": (MATRIX, Fault("matvec", "activations", "if (all(low == 0.0f)) high = 0.0f;")),
    "an offset of 16 bits": (MATRIX, Fault("matvec", "result", "at = (ushort)at;")),
    "expert id 0 is skipped": (BANK, Fault("matvec", "wanted", "if (E && ids[position] == 0) wanted = false;")),
    "no offset at all": (MATRIX, Fault("matvec", "result", "if (y_first == 0) sum *= 2;")),
    "seven picks": (BANK, Fault("gather", "row", "if (picks == 7) row = 0;")),
    "eight picks": (BANK, Fault("gather", "row", "if (picks == 8) row = 0;")),
    "a plain matrix with ids": (MATRIX, Fault("matvec", "result", "if (E == 1) sum *= 2;")),
    "small negative codes": (MATRIX, Fault("matvec", "factor", "low = low * factor > -4 ? fabs(low) : low;")),
    "large activations": (MATRIX, Fault("matvec", "activations", "low = fmin(low, 65504.0f);")),
    "tiny activations": (MATRIX, Fault("matvec", "factor", "if (largest < 1e-12f) factor = 0;")),
    "a block of zeros": (MATRIX, Fault("matvec", "factor", "factor = 127.0f / largest; if (largest == 0) low = NAN;")),
    "a dot product of 16 bits": (MATRIX, Fault("matvec", "dots", "dots = convert_int2(convert_short2(dots));")),
    "a sum of codes of 12 bits": (MATRIX, Fault("matvec", "quantized", "if (sum > 2047) quantized.scales.y = 0;")),
    "many tiles by two of rows": (MATRIX, Fault("matmul_dp4a", "result", "if (tile == 9 && m >= 64) sums[s] = 0;")),
    "many tokens of many picks": (BANK, Fault("gather", "row", "if (picks > 1 && row > 255) row -= 1;")),
    "over 256 tiles": ((300, 8, 64), Fault("matmul_dp4a", "result", "if (tile > 255 && e > 3) sums[s] = 0;")),
    "the ninth row asked for": (MATRIX, Fault("dequantize", "row", "if (i >= 8) row = rows[i - 1];")),
    "thousands of rows": (MATRIX, Fault("dequantize", "row", "if (item > 0xFFFF) row = 0;")),
    "a slot too many": (BANK, Fault("gather", "row", "if (slot == 0) slot_scales[get_num_groups(0) * K / 32] = 0;")),
    "the largest subnormal": (
        MATRIX,
        Fault("matvec", "block", "if (block.scale.x == from_half(0x3FF)) block.scale *= 1.0005f;"),
    ),
    "a row too many": (MATRIX, Fault("dequantize", "start", "count += count == 1;")),
    "a block too many": (MATRIX, Fault("quantize", "start", "blocks += blocks % 64 == 3;")),
    "rows out of order": (MATRIX, Fault("dequantize", "row", "if (i > 4 && row < rows[i - 1]) row = rows[i - 1];")),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_that_only_some_calls_show(name, tmp_path):
    shape, fault = FAULTS[name]
    (failure,) = failures(container_of(tmp_path, "moe.q5_0", shape)[0], fault)
    assert kernel_name(failure.kernel) == ("matmul_dp4a" if fault.kernel == "gather" else fault.kernel)


@pytest.fixture
def too_large_for_the_device(monkeypatch):
    """Small tensors get only the cases that a phone gives the large ones."""
    for module in "shapes", "large", "generated":
        monkeypatch.setattr(f"repack.verification.on_device.{module}.most_work", lambda info: 0)


@pytest.mark.usefixtures("too_large_for_the_device")
@pytest.mark.parametrize(
    ("shape", "fault"),
    [
        (MATRIX, Fault("matmul_dp4a", "result", "if (tile == 9 && m == 290) sums[s] = 0;")),
        (BANK, Fault("matmul_dp4a", "result", "if (tile == 15 && m == 290) sums[s] = 0;")),
        ((2100, 64), Fault("matmul_dp4a", "result", "if (tile > 20 && m > 2047) sums[s] = 0;")),
        ((3, 2100, 64), Fault("matmul_dp4a", "result", "if (tile > 20 && m > 2047) sums[s] = 0;")),
        ((2100, 64), Fault("matvec_x8", "result", "if (position > 700 && m > 2047) sum = 0;")),
        ((3, 2100, 64), Fault("matvec", "result", "if (position > 700 && m > 2047) sum = 0;")),
    ],
)
def test_a_fault_that_needs_a_later_tile_of_tokens_and_one_of_rows(shape, fault, tmp_path):
    (failure,) = failures(container_of(tmp_path, "moe.q5_0", shape)[0], fault)
    assert failure.row == 290 or failure.row > 2047


@pytest.mark.usefixtures("too_large_for_the_device")
@pytest.mark.parametrize(
    ("shape", "fault"),
    [
        ((2100, 64), Fault("matmul_dp4a", "result", "if (tile == 0 && s >= 8 && m >= 1024) sums[s] = 0;")),
        ((8, 1024, 64), Fault("matmul_dp4a", "result", "if (s > 0 && e < 7 && m >= 640) sums[s] = 0;")),
        ((600, 8192), Fault("matmul_dp4a", "block", "if (m >= 560 && 8 * run + j == 99) block.codes.s0 ^= 1;")),
    ],
    ids=["later slots", "a second token", "one code"],
)
def test_a_fault_in_the_late_rows_of_a_large_tensor(shape, fault, tmp_path):
    (failure,) = failures(container_of(tmp_path, "moe.q5_0", shape)[0], fault)
    assert failure.row >= 560


@pytest.mark.parametrize(
    ("shape", "fault"),
    [
        ((70, 2048), Fault("matvec_x8", "result", "if (tokens > 1 && tokens < 5 && K > 1024) sum = 0;")),
        ((70, 4096), Fault("matmul_dp4a", "result", "if (used > 8 && used < 25 && K > 1024) sums[s] = 0;")),
        ((3, 70, 2048), Fault("gather", "row", "if (picks == 2 && K > 1024) row = 0;")),
    ],
)
def test_every_batch_size_meets_the_longest_row(shape, fault, tmp_path):
    (failure,) = failures(container_of(tmp_path, "moe.q5_0", shape)[0], fault)
    assert failure.check == "kernels"


@pytest.mark.usefixtures("too_large_for_the_device")
def test_a_dead_last_expert_hides_nothing(tmp_path):
    tensor = weights("t0", "q5_0", (3, 2100, 64))
    tensor.data[-1] = 0
    path = repack.convert(write_gguf(tmp_path / "m.gguf", [tensor, weights("t1", "f32", [8])])).output
    failure, _ = failures(path, Fault("matmul_dp4a", "result", "if (tile > 20 && m > 2047) sums[s] = 0;"))
    assert failure.expert == 1


@pytest.mark.parametrize(
    ("shape", "fault"),
    [
        ((49152, 32), Fault("matvec_x8", "result", "at &= 0xFFFFFF;")),
        ((2, 8200, 32), Fault("matvec", "result", "at &= 0xFFFFFF;")),
        ((49152, 32), Fault("matmul_dp4a", "result", "if (s < used) position %= 0x1000000 / y_stride;")),
        ((8, 8192), Fault("matvec", "wanted", "if (position * K > 0xFFFFFF) x -= 0x1000000 / 16;")),
        ((2, 8, 8192), Fault("gather", "row", "row &= 0xFFFFFF / K;")),
    ],
    ids=["a head", "a bank", "a tile", "activations", "a bank's activations"],
)
def test_addresses_that_wrap_at_24_bits(shape, fault, tmp_path):
    (failure,) = failures(container_of(tmp_path, "moe.q5_0", shape)[0], fault)
    assert failure.check == "kernels" and "other tokens" in failure.message


@pytest.mark.parametrize("gap", [64, 2000, 30_000])
def test_blocks_that_are_lost_beside_an_outlier(gap, tmp_path):
    statement = f"if (staged_scales[s][j].x * {gap} < staged_scales[s][(j + 1) % blocks].x) continue;"
    (failure,) = failures(container_of(tmp_path, "moe.q5_0", MATRIX)[0], Fault("matmul_dp4a", "slot", statement))
    assert kernel_name(failure.kernel) == "matmul_dp4a"


def test_a_fault_in_a_shape_fails_every_tensor_that_has_it(tmp_path):
    path, _ = container_of(tmp_path, "moe.q5_0", MATRIX, (70, 384), MATRIX)
    first, other, later = failures(path, Fault("matmul_f32", "result", "if (K == 352 && n == 3) sums[n] *= 2;"))
    assert first.column is not None and other is None
    assert later.message.startswith("in 't0', which has the same layout and shape") and later.row is None


def test_a_fault_on_generated_weights_says_so_and_fails_the_tensors_that_get_the_kernel(tmp_path):
    path, _ = container_of(tmp_path, "moe.q5_0", MATRIX, BANK)
    in_matrix, in_bank = failures(path, Fault("matmul_f32", "result", "if (N == 11) sums[n] *= 2;"))
    assert in_matrix.message.startswith("on generated weights [134, 544], ") and in_bank is None


@pytest.mark.parametrize("picks", [1, 3])
def test_a_banks_prompt_has_a_row_for_each_token_and_for_each_pick(picks, tmp_path, monkeypatch):
    library = matrix.DeviceMatrix.multiply

    def wrong_for_the_prompt(self, x, ids=None, **options):
        results = library(self, x, ids, **options)
        return 2 * results if ids is not None and ids.size == 603 == picks * len(x) else results

    monkeypatch.setattr(matrix.DeviceMatrix, "multiply", wrong_for_the_prompt)
    path, _ = container_of(tmp_path, "moe.q5_0", BANK)
    assert not verify_on(local_device("opencl"), path, only=["matmul_dp4a"]).ok


def test_the_longest_launch_is_as_wide_as_any_tensor_needs(tmp_path):
    path, _ = container_of(tmp_path, "tiled.q4_k", (70, 256), (70, 768))
    fault = Fault("matmul_dp4a", "slots", "if (first_slot * B > 0xFFFF) rows_of_x = 0;")
    narrow, wide = failures(path, fault)
    assert narrow is None and wide.kernel == "matmul_dp4a[tiled.q4_k]"


class Forgetful(Borrowed):
    """Skips a small write from where the last one to that buffer came."""

    def __init__(self, device):
        super().__init__(device)
        self._last = {}

    def write(self, buffer, data, offset=0):
        previous = self._last.get(id(buffer))
        self._last[id(buffer)] = data  # which keeps its address from being used again
        if previous is None or data.nbytes > 16384 or previous.ctypes.data != data.ctypes.data:
            self._device.write(buffer, data, offset)


class ShortReading(Borrowed):
    def read(self, buffer, nbytes, offset=0):
        return np.resize(self._device.read(buffer, min(nbytes, 8 << 20), offset), nbytes)


class StartingAtZero(Borrowed):
    def __init__(self, device):
        super().__init__(device, type="gpu")

    def launch(self, kernel, groups, items, args, first_group):
        self._device.launch(kernel, groups, items, args, (first_group[0], 0))


@pytest.mark.parametrize("faulty", [Forgetful, ShortReading, StartingAtZero])
def test_a_fault_in_a_drivers_calls_that_small_products_miss(faulty, tmp_path):
    path, _ = container_of(tmp_path, "tiled.q4_k", (70, 768))
    assert not verify_on(faulty(local_device("opencl")), path, only=["matvec"]).ok


def test_tensors_that_share_their_buffers(tmp_path, monkeypatch):
    device, buffers = Borrowed(local_device("opencl")), {}

    def upload(data):
        buffer = buffers.setdefault(data.nbytes, device.allocate(data.nbytes))
        device.write(buffer, data)
        return buffer

    path, _ = container_of(tmp_path, "moe.q8_0", (400, 352))
    assert verify_on(device, path, only=["matvec"]).ok
    device.upload = upload
    assert not verify_on(device, path, only=["matvec"]).ok


def test_mxfp4_meets_activations_of_ordinary_size(tmp_path):
    fault = Fault("matvec", "result", "sum = clamp(sum, -1e-5f, 1e-5f);")
    assert failures(container_of(tmp_path, "trans4.mxfp4")[0], fault)[0].kernel == "matvec[trans4.mxfp4]"


def test_a_bank_is_loaded_whole_however_the_host_cuts_it(tmp_path, monkeypatch):
    monkeypatch.setattr("repack.verification.on_device.jobs.RUN_BYTES", 1)
    path, _ = container_of(tmp_path, "moe.q8_0", (128, 64, 1024))
    (failure,) = failures(path, Fault("dequantize", "block", "if (e >= 96) block.scale *= 2;"))
    assert (failure.check, failure.expert, failure.row) == ("weights", 96, 0)


@pytest.mark.parametrize("kernel", [rarely("matmul_dp4a"), rarely("matmul_dp4a+image"), "matmul_f32"])
def test_every_tensor_meets_every_kernel(kernel, tmp_path):
    first, second = (weights(name, "q8_0", MATRIX) for name in ("t0", "t1"))
    for tensor in first, second:
        tensor.data.reshape(-1, 34)[:, 1] &= 0x0F
    second.data[50, 1] = 0x5C  # the model's only large scale
    path = repack.convert(write_gguf(tmp_path / "m.gguf", [first, second])).output
    device = Borrowed(local_device("opencl"), [Fault(kernel, "block", "block.scale = fmin(block.scale, 100.0f);")])
    sound, (failure,) = (tensor.failures for tensor in verify_briefly(device, path, only=None).tensors)
    assert not sound and (kernel_name(failure.kernel), failure.row, failure.column // 32) == (kernel, 50, 0)


def test_a_wrong_stride_in_the_librarys_multiply(tmp_path, monkeypatch):
    honest = prepared.Operands
    monkeypatch.setattr(prepared, "Operands", lambda y_stride, **others: honest(y_stride=y_stride - 1, **others))
    assert not verify_on(local_device("opencl"), container_of(tmp_path, "moe.q5_0", MATRIX)[0]).ok


@pytest.mark.parametrize("compress", [False, True])
def test_a_wrong_plane_in_the_librarys_open(compress, tmp_path, monkeypatch):
    path, _ = container_of(tmp_path, "tiled.q4_k", compress=compress)
    honest = repack.formats.packing.as_declared

    def swapped(*arguments):
        planes = honest(*arguments)
        return planes | {"d": planes["dm"], "dm": planes["d"]}

    monkeypatch.setattr(repack.formats.packing, "as_declared", swapped)
    assert verify_on(local_device("opencl"), path).tensors[0].failures[0].check == "weights"


def test_batch_sizes_follow_a_kernel_that_is_tuned(tmp_path, monkeypatch):
    f32 = catalogue.MATMUL_F32
    tuned = dataclasses.replace(f32, tile_tokens=20, parameters=f32.parameters | {"TILE_TOKENS": 20})
    monkeypatch.setattr(catalogue, "MATMUL_F32", tuned)
    recording = Recording(local_device("opencl"))
    assert verify_on(recording, container_of(tmp_path, "moe.q5_0", MATRIX)[0], only=["matmul_f32"]).ok
    tokens = {launch.numbers[-1] for launch in recording.launches if kernel_name(launch.label) == "matmul_f32"}
    assert tokens >= {*range(1, 22), 39, 40, 41, launch_limits.MAX_POSITIONS}


@pytest.mark.usefixtures("too_large_for_the_device")
def test_a_fault_found_on_an_excerpt_is_placed_in_the_models_tensor(tmp_path):
    tensor = weights("t0", "q8_0", (6, 700, 64))
    tensor.data.reshape(6, 700, -1)[np.arange(6) != 4] = 0
    path = repack.convert(write_gguf(tmp_path / "m.gguf", [tensor])).output
    (failure,) = failures(path, Fault("matmul_dp4a", "result", "if (K == 64 && tile == 2) sums[s] *= 2;"))
    assert failure.expert == 4 and failure.actual == pytest.approx(2 * failure.expected)
