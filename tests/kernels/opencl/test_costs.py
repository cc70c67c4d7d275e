"""The cost rule's choices, on devices that only take notes."""

import dataclasses
from unittest import mock

import numpy as np
import pytest

import repack
from repack.formats.geometry import Dims, Region
from repack.formats.layouts import LAYOUTS
from repack.kernels import discovery
from repack.kernels.device import Buffer, CompiledKernel
from repack.kernels.matrix import default_product
from repack.kernels.spec import Operands, Part
from support.devices import Recording, kernel_name, local_device

GPU = {"type": "gpu", "local_memory": 48 << 10, "max_work_items": 1024, "max_buffer": 1 << 32}
LARGE = {**GPU, "compute_units": 132, "features": ("dot_ptx", "mma")}
PHONE = {**GPU, "compute_units": 6, "features": ("dot_khr",)}
MEMORY = Buffer(None, 1 << 20)


class Idle:
    uploads_in_place = True

    def __init__(self):
        self.info = dataclasses.replace(local_device("opencl").info, shares_host_memory=False, memory=1 << 40)

    def compile(self, program):
        return CompiledKernel(None, program.label)

    def allocate(self, nbytes):
        return Buffer(None, nbytes)

    def image(self, buffer):
        return buffer

    def write(self, *arguments):
        pass

    launch = read_into = write

    def upload(self, data):
        return Buffer(None, data.nbytes)

    def interop(self, x):
        return None


def last_launch(limits, shape, tokens, allowed=None):
    device, dims = Recording(Idle(), **limits), Dims(*shape)
    suite, routed = discovery.suite_for(device), dims.experts > 1
    part = Part(LAYOUTS["trans4.q4_k"], Region(range(dims.experts), range(dims.rows)), dims, [MEMORY] * 4)
    picks = 8 if routed else 1
    offered = [product for product in suite.products(part, routed) if allowed is None or product.name in allowed]
    product = default_product(suite, offered, part, tokens * picks, routed)
    product.enqueue(
        suite, [part], Operands(MEMORY, MEMORY if routed else None, MEMORY, tokens * picks, picks, dims.rows)
    )
    return device.launches[-1]


@pytest.mark.parametrize(
    ("limits", "shape", "tokens", "kernel"),
    [
        (LARGE, (1, 14336, 4096), 1, "matvec"),
        (LARGE, (1, 4096, 14336), 1, "matvec"),
        (LARGE, (1, 1024, 4096), 4, "matmul_bf16_16x4"),
        (LARGE, (1, 14336, 4096), 8, "matmul_bf16_128x8"),
        (LARGE, (1, 14336, 4096), 16, "matmul_bf16_128x16"),
        (LARGE, (1, 14336, 4096), 64, "matmul_bf16_128x64"),
        (LARGE, (1, 151936, 4096), 512, "matmul_bf16_128x128"),
        (LARGE, (128, 768, 2048), 1, "matvec"),
        (LARGE, (128, 768, 2048), 64, "matmul_bf16_128x8"),
        (PHONE, (1, 4096, 4096), 1, "matvec"),
        (PHONE, (1, 4096, 4096), 2, "matvec_x2"),
        (PHONE, (1, 1024, 4096), 8, "matvec_x8"),
        (PHONE, (1, 4096, 4096), 512, "matmul_dp4a"),
        ({**PHONE, "compute_units": 0}, (1, 4096, 4096), 1, "matvec"),  # its driver does not tell
        ({**PHONE, "features": ("fast_images",)}, (1, 4096, 4096), 512, "matmul_dp4a+image"),
    ],
)
def test_the_kernel_follows_from_the_device_the_shape_and_the_batch(limits, shape, tokens, kernel):
    assert kernel_name(last_launch(limits, shape, tokens).label) == kernel


@pytest.mark.parametrize(("units", "rows", "is_split"), [(132, 1024, True), (2, 1024, False), (132, 151936, False)])
def test_k_is_split_where_compute_units_would_be_idle(units, rows, is_split):
    launch = last_launch({**LARGE, "compute_units": units}, (1, rows, 4096), 64, allowed={"matmul_bf16_128x64"})
    splits, _row_tiles = launch.groups
    assert (splits > 1) == is_split


def test_a_kernel_whose_scratch_would_not_fit_a_buffer_is_not_chosen():
    with mock.patch.object(Idle, "allocate", wraps=Idle().allocate) as allocate:
        last_launch({**LARGE, "max_buffer": 1 << 30}, (256, 2048, 7168), 8192)
    assert max(call.args[0] for call in allocate.call_args_list) <= 1 << 30


def test_a_long_batch_from_the_host_gets_the_kernel_that_suits_each_of_its_launches():
    device, shape = Recording(Idle(), **LARGE), (512, 128, 256)
    planes = repack.pack(np.zeros((*shape[:2], 144), np.uint8), "trans4.q4_k")
    bank = device.opened().load(repack.Tensor("t", "q4_k", shape, "trans4.q4_k", planes))

    def products_for(tokens):
        device.launches.clear()
        bank.multiply(np.zeros((tokens, 256)), np.zeros((tokens, 8), int))
        return {launch.label for launch in device.launches if launch.label.startswith("mat")}

    assert products_for(8192) == products_for(512)


def test_the_first_product_in_bf16_writes_nothing_that_would_make_it_wait():
    with mock.patch.object(Idle, "write") as write:
        assert "bf16" in last_launch(LARGE, (1, 4096, 14336), 8).label
    write.assert_not_called()


def test_the_f32_product_serves_when_no_other_is_left():
    assert kernel_name(last_launch(PHONE, (1, 64, 256), 1, allowed={"matmul_f32"}).label) == "matmul_f32"
