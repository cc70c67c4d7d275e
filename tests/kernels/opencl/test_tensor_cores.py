"""The products for tensor cores without a GPU: they are compiled to PTX, and run with its instructions emulated."""

import re
import shutil
import subprocess

import pytest

from repack.formats.layouts import LAYOUTS
from repack.kernels.opencl import catalogue, programs, tensor_cores
from support.containers import container_of
from support.devices import Fault, local_device, verify_on
from support.products import assert_products, load
from support.requirements import require
from support.tensor_cores import WithTensorCores
from support.tensors import decoded
from support.thoroughness import thorough, usually

EVERY_LAYOUT = [layout.id for layout in LAYOUTS.values() if layout.api == "opencl"]


@pytest.mark.parametrize("layout", usually(["trans4.q2_k"], of=EVERY_LAYOUT))
def test_products_on_tensor_cores(layout, tmp_path):
    path, (tensor,) = container_of(tmp_path, layout)
    matrix = load(WithTensorCores(local_device("opencl")), path)
    assert_products(matrix, decoded(tensor), kernels=["matmul_mma"], rounds_scales=LAYOUTS[layout].rounds_scales)


@thorough
def test_verify_blames_them_for_a_fault_of_their_own(tmp_path):
    path, _ = container_of(tmp_path, "trans4.q2_k", (70, 256))
    fault = Fault("matmul_mma", "block", "if (m == 69) block.min.y = block.min.x;")
    device = WithTensorCores(local_device("opencl"), [fault])
    (failure,) = verify_on(device, path, only=["matmul_mma"]).tensors[0].failures
    assert (failure.kernel, failure.row) == ("matmul_mma[trans4.q2_k]", 69) and failure.column % 32 >= 16


def ptx_of(kernel, layout, standard="CL1.2"):
    clang = require(shutil.which("clang"), "clang")
    targets = subprocess.run([clang, "--print-targets"], capture_output=True, text=True).stdout
    require("nvptx64" in targets, "a clang that writes PTX")
    source = programs.source(kernel, layout, ["DOT_PTX", "SMALL_BUFFERS"])
    language = ["-x", "cl", f"-cl-std={standard}", "-Dasm=__asm__"]
    target = ["-target", "nvptx64--nvidiacl", "-march=sm_80"]
    done = subprocess.run(
        [clang, *language, *target, "-O0", "-S", "-o", "-", "-"], input=source, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def local_bytes(ptx):
    return sum(map(int, re.findall(r"^\s*\.shared .*\[(\d+)]", ptx, re.MULTILINE)))


@pytest.mark.parametrize(
    "layout", usually(["trans4.q2_k", "tiled.q4_k", "trans4.iq4_xs", "soa.iq2_s"], of=EVERY_LAYOUT)
)
def test_the_ptx_compiles_and_fits_the_local_memory(layout):
    layout = LAYOUTS[layout]
    assert local_bytes(ptx_of(catalogue.MATMUL_MMA, layout)) == catalogue.MATMUL_MMA.local_bytes_for(layout)
    for kernel in (
        catalogue.MATVEC,
        catalogue.MATVEC_X2,
        catalogue.MATVEC_X4,
        *catalogue.FEW_TOKENS,
        *catalogue.MATMUL_BF16,
    ):
        assert 0 < local_bytes(ptx_of(kernel, layout)) < 48 << 10, kernel.name


def test_the_ptx_that_rounds_a_tiles_activations_compiles():
    assert "cvt.rn.bf16x2" in ptx_of(tensor_cores.TILE_X, None)


@pytest.mark.parametrize("kernel", [*catalogue.FEW_TOKENS, *catalogue.MATMUL_BF16], ids=lambda kernel: kernel.name)
def test_the_ptx_compiles_with_generic_pointers_as_nvidias_driver_has_them(kernel):
    assert kernel.entry in ptx_of(kernel, LAYOUTS["trans4.q4_k"], standard="CL2.0")
