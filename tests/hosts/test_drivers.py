"""Drivers and systems that are not at hand, with stand-ins that answer as their sources say they do."""

import dataclasses
import sys
from pathlib import Path

import numpy as np
import pytest

import repack
from repack.kernels import discovery
from repack.kernels.opencl import info
from support.commands import at_startup, cli, python
from support.containers import container_of
from support.devices import Borrowed, Recording, in_this_process, local_device, verify_briefly

GIB = 1 << 30
POCL, NVIDIA = "Portable Computing Language", "NVIDIA CUDA"
AS_ON_WINDOWS = """
import ctypes, sys, pyopencl
from unittest import mock
real, opened = ctypes.CDLL(pyopencl._cl.__file__), []
pyopencl.__file__ = sys.argv[1]
import repack.kernels.opencl
load = lambda name: opened.append(name) or real
with mock.patch("sys.platform", "win32"), mock.patch.multiple(ctypes, CDLL=load, PyDLL=load):
    import repack.kernels.opencl.launches
print(*set(opened))
"""
WITHOUT_A_LOADER = """
import sys
class Refuser:
    def find_spec(name, *_):
        if name == "pyopencl":
            raise {error}("DLL load failed while importing _cl: The specified module could not be found.")
sys.meta_path.insert(0, Refuser)
"""


def gpu(platform, memory=8 * GIB, integrated=False, capability=9):
    texts = {info._EXTENSIONS: "cl_nv_device_attribute_query" if capability else ""}
    numbers = {
        info._TYPE: info._TYPE_GPU,
        info._GLOBAL_MEM_SIZE: memory,
        info._HOST_UNIFIED_MEMORY: integrated,
        info._NVIDIA_CAPABILITY_MAJOR: capability,
    }
    return info.describe(platform, lambda question: texts.get(question, ""), lambda question: numbers.get(question, 0))


def default_among(*infos):
    return infos[discovery.ranked(infos, "opencl", None)[0]]


def test_only_nvidias_own_driver_gets_ptx():
    assert set(gpu(NVIDIA).features) == {"dot_ptx", "mma"}
    assert gpu(POCL).features == ()


def test_nvidias_own_driver_goes_before_pocl_for_the_same_gpu():
    assert default_among(gpu(POCL), gpu(NVIDIA)).platform == NVIDIA


@pytest.mark.parametrize("platform", ["OpenCLOn12", "Dozen"])
def test_a_layer_on_direct3d_goes_after_the_vendors_driver_and_before_a_cpu(platform):
    layer = gpu(platform, memory=16 * GIB, capability=0)
    vendors = gpu("Intel(R) OpenCL Graphics", memory=6 * GIB, integrated=True, capability=0)
    cpu = dataclasses.replace(vendors, type="cpu")
    assert default_among(layer, vendors) is vendors
    assert default_among(cpu, layer) is layer


@pytest.mark.usefixtures("opencl_driver")
@pytest.mark.skipif(sys.platform == "win32", reason="there, every test of a device shows it")
@pytest.mark.parametrize("from_a_wheel", [True, False])
def test_windows_launches_through_the_loader_that_pyopencl_has(from_a_wheel, tmp_path):
    loader = tmp_path / "pyopencl.libs" / "opencl-9c0d8560191092a033bc4c662e694988.dll"
    if from_a_wheel:
        loader.parent.mkdir()
        loader.touch()
    run = python(AS_ON_WINDOWS, tmp_path / "pyopencl" / "__init__.py")
    assert Path(run.stdout.strip()) == (loader if from_a_wheel else Path("OpenCL")), run.stderr


@pytest.mark.parametrize("error", ["ImportError", "FileNotFoundError"])
def test_vulkans_devices_are_listed_although_opencl_does_not_load(error, tmp_path):
    local_device("vulkan")
    run = cli("devices", env=at_startup(tmp_path / "site", WITHOUT_A_LOADER.format(error=error)))
    assert run.code == 0 and " vulkan " in run.out
    assert "OpenCL driver" in run.out + run.err and "not installed" not in run.out + run.err


@pytest.fixture
def overclaiming():
    """A driver that claims tensor cores, and whose compiler knows no PTX."""
    device = local_device("opencl")
    if "mma" in device.info.features:
        pytest.skip("this device has tensor cores")
    return Borrowed(device, features=("mma",))


def test_the_library_goes_on_without_a_kernel_that_does_not_build(overclaiming, tmp_path):
    path, _ = container_of(tmp_path, "moe.q8_0", (256, 512))
    tensor = repack.open(path).tensors["t0"]
    matrix = Recording(overclaiming, type="gpu").opened().load(tensor)
    x = np.random.default_rng(0).standard_normal((64, 512), np.float32)
    with pytest.warns(RuntimeWarning, match=r"cannot compile the optional kernel matmul_\w+\[moe.q8_0\]"):
        y = matrix.multiply(x)
    expected = x @ tensor.dequantize().T
    assert np.abs(y - expected).max() < 0.05 * np.abs(expected).max()
    with pytest.raises(repack.DriverError, match="could not compile matmul_mma"):
        matrix.multiply(x, kernel="matmul_mma")


def test_verify_says_so_and_proves_the_other_kernels(overclaiming, tmp_path):
    path, _ = container_of(tmp_path, "moe.q8_0", (70, 352))
    report = verify_briefly(overclaiming, path, only=("matvec", "matmul_mma"))
    assert report.ok and "matvec[moe.q8_0]" in report.kernels and "matmul_mma[moe.q8_0]" not in report.kernels
    assert sum("optional kernel matmul_mma[moe.q8_0]" in warning for warning in report.warnings) == 1


@pytest.mark.filterwarnings("ignore:the driver cannot compile")  # which a worker keeps to itself
def test_selftest_does_not_call_such_a_kernel_safe(overclaiming):
    with in_this_process(Borrowed(overclaiming, simulated=True), only=("matvec", "matmul_mma")):
        report = repack.selftest(layouts=["moe.q8_0"])
    assert report.layouts[0].safe_kernels == ("matvec",)
    assert any("optional kernel matmul_mma" in warning for warning in report.warnings)
