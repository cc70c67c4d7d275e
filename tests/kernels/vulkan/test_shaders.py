"""What only Vulkan has: its variants, subgroup sizes, limits and failures. The shared tests cover the rest."""

import dataclasses
import math
import os
import subprocess
import sys

import numpy as np
import pytest

import repack
from repack.formats.errors import DriverError
from repack.kernels import discovery
from support.commands import at_startup, cli, command
from support.containers import container_of
from support.devices import Borrowed, Fault, Recording, kernel_name, local_device, verify_briefly, verify_on
from support.gguf_files import write_gguf
from support.paths import ROOT
from support.products import assert_products, load
from support.requirements import require
from support.tensors import decoded, weights
from support.thoroughness import rarely

PRODUCTS = ["matvec", "matmul_dp4a", "matmul_dp4a+plain", "matvec+plain"]
HARDWARE = "hardware dp4a (the driver reports it accelerated)"


@pytest.fixture
def device():
    return local_device("vulkan")


@pytest.fixture
def lavapipe(device):
    require("llvmpipe" in device.info.name, "lavapipe as the Vulkan device")
    return device


def converted(folder, tensor):
    return repack.convert(write_gguf(folder / "m.gguf", [tensor]), target="vulkan").output


def products_run(report):
    return {kernel_name(label) for label in report.kernels if label.startswith("mat")}


@pytest.mark.parametrize(
    ("limits", "portable", "products", "dot_product"),
    [
        ({"features": ("subgroups", "dot", "dot_accelerated")}, False, PRODUCTS, HARDWARE),
        (
            {"features": ("subgroups", "dot", "dot_accelerated")},
            True,
            ["matvec+plain", "matmul_dp4a+plain"],
            "plain code",
        ),
        ({"features": ("subgroups",)}, False, ["matvec", "matmul_dp4a+plain", "matvec+plain"], "plain code"),
        (
            {"features": ("dot",)},
            False,
            ["matvec+plain", "matmul_dp4a", "matmul_dp4a+plain"],
            "dot4I8Packed, not accelerated",
        ),
        ({"features": (), "max_work_items": 128}, False, ["matvec+plain"], "plain code"),
    ],
    ids=["everything", "portable", "no dot product", "no subgroups", "small groups"],
)
def test_a_device_gets_the_variants_that_it_can_take(limits, portable, products, dot_product, tmp_path, device):
    class Lacking(Borrowed):
        def compile(self, program):
            source = program.source
            features = () if portable else self.info.features
            assert "subgroups" in features or "subgroupAdd" not in source
            assert "dot" in features or "dot4I8Packed" not in source
            return super().compile(program)

    path, _ = container_of(tmp_path, "vulkan.q8_0", (70, 352))
    report = verify_briefly(Lacking(device, **limits), path, only=None, portable=portable)
    assert (report.ok, products_run(report), report.dot_product) == (True, set(products), dot_product)


def test_the_default_kernel_is_the_best_variant(tmp_path, device):
    path, _ = container_of(tmp_path, "vulkan.q8_0", (70, 352), (3, 70, 352))
    for name, tokens, ids, kernel in [
        ("t0", 1, None, "matvec"),
        ("t0", 9, None, "matmul_dp4a"),
        ("t1", 9, np.ones((9, 2), int), "matvec"),
    ]:
        matrix = load(device, path, name)
        matrix.multiply(np.ones((tokens, 352)), ids)
        assert list(matrix._suite.labels_run)[-1] == f"{kernel}[vulkan.q8_0]"


def test_a_cpu_is_not_said_to_have_hardware_dp4a(lavapipe):
    assert lavapipe.info.features == ("subgroups", "dot") and lavapipe.info.memory > 0


SUBGROUP_SIZE = """
import numpy as np, sys
from repack.kernels.device import Program
from support.devices import local_device, verify_briefly
device = local_device("vulkan")
source = '''struct Args { first_group: vec2u, at: u32 } var<immediate> args: Args;
@group(0) @binding(0) var<storage, read_write> out: array<u32>;
@compute @workgroup_size(64) fn size() { out[args.at] = subgroupAdd(1u); }'''
out = device.allocate(4)
device.launch(device.compile(Program(source, "size", "size", writes_buffer=(True,))), (1, 1), 64, [out, 0])
print(device.read(out, 4).view(np.uint32)[0], verify_briefly(device, sys.argv[1]).ok)
"""


@pytest.mark.parametrize("size", [4, rarely(8), rarely(16)])
@pytest.mark.slow
def test_each_subgroup_size_that_lavapipe_has(size, tmp_path, lavapipe):
    """Its subgroup is its vector, whose width its shader cache ignores. Only `matvec` uses subgroups."""
    banks = [weights("a", "q8_0", (2, 11, 1120)), weights("b", "q6_k", (2, 11, 1280))]
    path = repack.convert(write_gguf(tmp_path / "m.gguf", banks), target="vulkan").output
    env = os.environ | {"LP_NATIVE_VECTOR_WIDTH": str(32 * size), "PYTHONPATH": str(ROOT / "tests")}
    env["MESA_SHADER_CACHE_DISABLE"] = "true"
    done = subprocess.run([sys.executable, "-c", SUBGROUP_SIZE, path], env=env, capture_output=True, text=True)
    assert done.stdout.split() == [str(size), "True"], done.stderr


@pytest.mark.parametrize(
    ("kernel", "items"), [("matvec", 3), ("matvec", 13), rarely("matvec+plain", 256), ("matvec+plain", 512)]
)
def test_any_number_of_lanes(kernel, items, tmp_path, device):
    """Subgroups that are not full; and, since both variants share a lane's work, teams of 64 and 128."""
    path, (tensor,) = container_of(tmp_path, "vulkan.q8_0", (2, 19, 4704))
    recording = Recording(device)
    suite = discovery.suite_for(recording)
    suite.matvecs = [dataclasses.replace(each, items=items) for each in suite.matvecs if each.name == kernel]
    assert_products(repack.Device(suite).load(repack.open(path).tensors["t0"]), decoded(tensor), tokens=2)
    assert {launch.items for launch in recording.launches} == {items}


@pytest.mark.parametrize("columns", [96, 160, 352])
@pytest.mark.parametrize(("kernel", "items"), [("matvec", 13), ("matvec+plain", 128)])
def test_short_rows_split_the_lanes_into_teams(kernel, items, columns, tmp_path, device):
    """Teams of 2, 4 and 6, with lanes left over."""
    path, (tensor,) = container_of(tmp_path, "vulkan.q8_0", (2, 29, columns))
    suite = discovery.suite_for(device)
    suite.matvecs = [dataclasses.replace(each, items=items) for each in suite.matvecs if each.name == kernel]
    assert_products(repack.Device(suite).load(repack.open(path).tensors["t0"]), decoded(tensor), tokens=2)


@pytest.mark.parametrize("layout", ["vulkan.q8_0", rarely("vulkan.q6_k"), rarely("vulkan.q4_k")])
@pytest.mark.slow
def test_the_launch_shapes_that_gpus_get(layout, tmp_path, device):
    path, _ = container_of(tmp_path, layout, (2, 37, 1280))
    assert verify_on(Borrowed(device, type="gpu"), path).ok


@pytest.mark.parametrize(("shape", "tokens"), [((1, 32), 1), ((64, 64), 64), ((65, 96), 65), ((130, 1120), 131)])
def test_any_m_and_n(shape, tokens, tmp_path, device):
    path, (tensor,) = container_of(tmp_path, "vulkan.q8_0", shape)
    assert_products(load(device, path), decoded(tensor), tokens)


def test_every_finite_f16_scale(tmp_path, device):
    scales = np.arange(1 << 16, dtype="<u2")
    scales = scales[np.isfinite(scales.view("<f2"))]
    tensor = weights("t0", "q8_0", (len(scales) // 8, 256))
    tensor.data.reshape(-1, 34)[:, :2] = scales.view(np.uint8).reshape(-1, 2)
    path = converted(tmp_path, tensor)
    assert np.array_equal(load(device, path).dequantize(), decoded(tensor))
    assert verify_briefly(device, path).ok  # the reference's own decoder


@pytest.mark.parametrize("kernel", PRODUCTS)
def test_a_nan_reaches_its_own_results_and_no_others(kernel, tmp_path, device):
    path, _ = container_of(tmp_path, "vulkan.q8_0", (5, 96))
    x = np.ones((3, 96), np.float32)
    x[1, 3] = np.nan
    assert np.isnan(load(device, path).multiply(x, kernel=kernel)).tolist() == [
        [bad] * 5 for bad in (False, True, False)
    ]


# Limits


def test_more_groups_than_an_axis_holds(tmp_path, device):
    path, (tensor,) = container_of(tmp_path, "vulkan.q8_0", (300, 32))
    recording = Recording(device)
    x = np.random.default_rng(0).standard_normal((4096, 32), np.float32)
    y = load(recording, path).multiply(x, kernel="matvec")
    groups = recording.launches[0].groups
    assert math.prod(groups) > 65535 >= max(groups)
    expected = x.astype(np.float64) @ decoded(tensor).T
    assert np.abs(y - expected).max() < 1e-5 * np.abs(expected).max()


def test_a_plane_larger_than_a_binding(tmp_path, lavapipe):
    one = weights("t0", "q8_0", (1001, 4096))
    tensor = one._replace(shape=(30 * 1001, 4096), data=np.tile(one.data, (30, 1)))
    path = converted(tmp_path, tensor)
    assert repack.inspect(path).largest_plane_bytes > lavapipe.info.max_buffer == 128 << 20
    rows = np.arange(30029, 0, -97)
    assert np.array_equal(load(lavapipe, path).dequantize(rows), decoded(one)[rows % 1001])


@pytest.mark.slow
def test_the_longest_row(tmp_path, device):
    """lavapipe ends a shader's loops, silently, after 65,535 rounds in all."""
    path, (tensor,) = container_of(tmp_path, "vulkan.q6_k", (2, 1 << 18))
    assert_products(load(device, path), decoded(tensor), tokens=1)


# Faults, as a buggy driver would make them


@pytest.fixture
def failure_of(tmp_path, device):
    def run(layout, shape, *faults):
        path, _ = container_of(tmp_path, layout, shape)
        faulty = Borrowed(device, faults)
        report = verify_on(faulty, path, only=[fault.kernel for fault in faults if fault.kernel in PRODUCTS] or None)
        assert faulty.applied and not report.ok
        return report.tensors[0].failures[0]

    return run


@pytest.mark.parametrize("kernel", PRODUCTS)
def test_one_wrong_code_in_one_variant(kernel, failure_of):
    fault = Fault(kernel, "codes", "if start == 69 * 99 && at.run == 7 && j == 5 { codes ^= 64u; }")
    failure = failure_of("vulkan.q8_0", (70, 352), fault)
    assert (failure.check, failure.kernel) == ("kernels", f"{kernel}[vulkan.q8_0]")
    assert (failure.row, failure.column) == (69, 7 * 32 + 20)
    assert failure.expected == decoded(weights("t0", "q8_0", (70, 352)))[69, failure.column] != failure.actual


def test_a_wrong_scale_in_the_reader(failure_of):
    fault = Fault("dequantize", "scale", "if start == 103 * 106 && at.run == 3 { scale *= 2.0; }")
    failure = failure_of("vulkan.q6_k", (3, 70, 512), fault)
    assert (failure.check, failure.expert, failure.row, failure.column) == ("weights", 1, 33, 12 * 32)


def test_flushed_subnormal_scales(failure_of):
    fault = Fault("dequantize", "scale", "if abs(scale) < 0x1p-14f { scale = 0.0; }")
    failure = failure_of("vulkan.q8_0", (70, 352), fault)
    assert (failure.check, failure.actual) == ("weights", 0) and 0 < abs(failure.expected) < 2.0**-7


def test_a_reference_that_shares_the_readers_fault(failure_of):
    """The device agrees with itself, and only the host's samples can tell."""
    in_reader = Fault("dequantize", "scale", "scale *= 2.0;")
    in_reference = Fault("compare_weights", "reference", "right *= 2.0;")
    failure = failure_of("vulkan.q6_k", (70, 512), in_reader, in_reference)
    assert (failure.check, failure.row, failure.column) == ("weights", 0, 0)


@pytest.mark.parametrize(
    ("shape", "fault"),
    [
        ((70, 352), Fault("matvec", "lane", "lane &= 0xFFFFFFFEu;")),
        ((70, 352), Fault("matvec+plain", "result", "sum -= partial[team * size][place.me % 4];")),
        ((70, 352), Fault("matmul_dp4a", "dots", "product = i32(dot4U8Packed(a, b));")),
        ((70, 352), Fault("matmul_dp4a", "blocks", "if b + 1 == B { sums = add_block(sums, mine + 2 * PITCH); }")),
        ((3, 70, 352), Fault("matvec", "expert", "e %= 2u;")),
        ((3, 70, 352), Fault("matvec", "task", "task.x = position / max(args.picks, 2) * (args.K / 4);")),
        ((70, 352), Fault("quantize", "quantized", "four = vec4i(x[i] * factor);")),
    ],
    ids=[
        "twin lanes",
        "a lost lane",
        "unsigned",
        "past an odd row",
        "a wrong expert",
        "a row for each slot",
        "truncates",
    ],
)
def test_a_fault_names_its_shader(shape, fault, failure_of):
    failure = failure_of("vulkan.q8_0", shape, fault)
    assert (failure.check, kernel_name(failure.kernel)) == ("kernels", fault.kernel)


def test_a_result_that_is_never_written(failure_of):
    failure = failure_of("vulkan.q8_0", (70, 352), Fault("matmul_dp4a", "result", "wanted &= row != 41;"))
    assert (failure.check, failure.row) == ("kernels", 41) and math.isnan(failure.actual)


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        (Fault("compare_weights", "differs", "differs = false;"), "planted"),
        (Fault("compare_weights", "sums", "result.z *= 1.01;"), "other sums"),
    ],
    ids=["blind", "too lenient"],
)
def test_a_comparison_that_cannot_fail(fault, told, failure_of):
    assert told in failure_of("vulkan.q8_0", (70, 352), fault).message


def test_the_drivers_errors_are_driver_errors(tmp_path, device):
    path, _ = container_of(tmp_path, "vulkan.q8_0")
    with pytest.raises(DriverError, match=r"could not compile dequantize\[vulkan.q8_0\]") as caught:
        verify_on(Borrowed(device, [Fault("dequantize", "scale", "noSuchFunction(1u);")]), path)
    assert "noSuchFunction" in caught.value.log
    with pytest.raises(DriverError, match="allocating") as caught:
        device.allocate(1 << 62)
    assert "\n" not in str(caught.value)
    assert verify_briefly(device, path).ok


# The command line


@pytest.mark.usefixtures("unsupervised")
@pytest.mark.slow
def test_the_commands_work_and_keep_stderr_quiet(tmp_path, device, monkeypatch):
    monkeypatch.delenv("XDG_RUNTIME_DIR", raising=False)
    path, _ = container_of(tmp_path, "vulkan.q8_0", (70, 352))
    listed = command("devices", "--json")
    index = next(d["index"] for d in listed.json["devices"] if (d["api"], d["name"]) == ("vulkan", device.info.name))
    verified, timed = (command(name, path, "--device", index, "--json") for name in ("verify", "bench"))
    assert (verified.code, verified.json["device"]["api"]) == (0, "vulkan")
    first_timed = [timing["kernel"] for timing in timed.json["timings"][:2]]
    assert (timed.code, first_timed) == (0, ["matvec", "matmul_dp4a"])
    opened = subprocess.run(
        [sys.executable, "-c", "import repack; repack.open_device(api='vulkan')"], stderr=subprocess.PIPE
    )
    assert (opened.returncode, opened.stderr, verified.err) == (0, b"", "")


@pytest.mark.parametrize(
    ("missing", "name", "remedy"), [("wgpu", "verify", "pip install wgpu"), ("driver", "bench", "mesa-vulkan-drivers")]
)
def test_without_wgpu_or_an_adapter_the_exit_is_4(missing, name, remedy, tmp_path, device):
    path, _ = container_of(tmp_path, "vulkan.q8_0")
    no_driver = dict.fromkeys(("VK_DRIVER_FILES", "VK_ICD_FILENAMES"), str(tmp_path / "none.json"))
    no_wgpu = at_startup(tmp_path / "site", "import sys; sys.modules['wgpu'] = None")
    env = no_wgpu if missing == "wgpu" else no_driver
    run = command(name, path, env=env)
    assert run.code == 4 and remedy in run.err and len(run.err.splitlines()) == 1
    assert cli("verify", path, "--checksums-only", env=env).code == 0
