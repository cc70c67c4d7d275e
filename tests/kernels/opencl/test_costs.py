"""The cost rule's choices, on devices that only take notes."""

from unittest import mock

import numpy as np
import pytest

import repack
from repack.formats.geometry import Dims, Region
from repack.formats.layouts import LAYOUTS
from repack.kernels import discovery
from repack.kernels.device import Buffer
from repack.kernels.matrix import default_product
from repack.kernels.spec import Operands, Part
from support.devices import LARGE_GPU, PHONE, Idle, Recording, kernel_name

MEMORY = Buffer(None, 1 << 20)
CPU = {**PHONE, "type": "cpu", "compute_units": 2, "features": ()}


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
    return next(launch for launch in reversed(device.launches) if launch.label.startswith("mat"))


@pytest.mark.parametrize(
    ("limits", "shape", "tokens", "kernel"),
    [
        (LARGE_GPU, (1, 14336, 4096), 1, "matvec"),
        (LARGE_GPU, (1, 4096, 14336), 1, "matvec_mma"),
        (LARGE_GPU, (1, 1024, 4096), 4, "matvec_x2"),
        (LARGE_GPU, (1, 14336, 4096), 8, "matmul_bf16_128x8"),
        (LARGE_GPU, (1, 14336, 4096), 16, "matmul_bf16_128x16"),
        (LARGE_GPU, (1, 14336, 4096), 64, "matmul_bf16_128x64"),
        (LARGE_GPU, (1, 151936, 4096), 512, "matmul_bf16_128x128"),
        (LARGE_GPU, (128, 768, 2048), 1, "matvec_mma"),
        (LARGE_GPU, (128, 768, 2048), 64, "matmul_bf16_128x8"),
        (PHONE, (1, 4096, 4096), 1, "matvec"),
        (PHONE, (1, 4096, 4096), 2, "matvec_x2"),
        (LARGE_GPU | {"features": ("dot_ptx",)}, (1, 1024, 14336), 128, "matmul_dp4a_split"),
        (PHONE, (1, 4096, 4096), 512, "matmul_dp4a"),
        (CPU, (128, 768, 2048), 1, "matvec"),
        (CPU, (128, 768, 2048), 64, "matmul_dp4a"),  # it skips a tile's empty slots, here 28 of 32
        ({**PHONE, "compute_units": 0}, (1, 4096, 4096), 1, "matvec"),  # its driver does not tell
        ({**PHONE, "features": ("fast_images",)}, (1, 4096, 4096), 512, "matmul_dp4a+image"),
    ],
)
def test_the_kernel_follows_from_the_device_the_shape_and_the_batch(limits, shape, tokens, kernel):
    assert kernel_name(last_launch(limits, shape, tokens).label) == kernel


@pytest.mark.parametrize("shape", [(32, 512, 1024), (32, 1024, 512), (128, 768, 2048)], ids=str)
def test_a_bank_on_a_cpu_never_returns_to_the_gemv_as_the_batch_grows(shape):
    is_batched = [kernel_name(last_launch(CPU, shape, tokens).label) != "matvec" for tokens in range(1, 65)]
    assert is_batched == sorted(is_batched)


@pytest.mark.parametrize(("units", "rows", "is_split"), [(132, 1024, True), (2, 1024, False), (132, 151936, False)])
def test_k_is_split_where_compute_units_would_be_idle(units, rows, is_split):
    launch = last_launch({**LARGE_GPU, "compute_units": units}, (1, rows, 4096), 64, allowed={"matmul_bf16_128x64"})
    splits, _row_tiles = launch.groups
    assert (splits > 1) == is_split


def test_a_kernel_whose_scratch_would_not_fit_a_buffer_is_not_chosen():
    with mock.patch.object(Idle, "allocate", wraps=Idle().allocate) as allocate:
        last_launch({**LARGE_GPU, "max_buffer": 1 << 30}, (256, 2048, 7168), 8192)
    assert max(call.args[0] for call in allocate.call_args_list) <= 1 << 30


def test_a_long_batch_from_the_host_gets_the_kernel_that_suits_each_of_its_launches():
    device, shape = Recording(Idle(), **LARGE_GPU), (512, 128, 256)
    planes = repack.pack(np.zeros((*shape[:2], 144), np.uint8), "trans4.q4_k")
    bank = device.opened().load(repack.Tensor("t", "q4_k", shape, "trans4.q4_k", planes))

    def products_for(tokens):
        device.launches.clear()
        bank.multiply(np.zeros((tokens, 256)), np.zeros((tokens, 8), int))
        return {launch.label for launch in device.launches if launch.label.startswith("mat")}

    assert products_for(8192) == products_for(512)


def test_the_first_product_in_bf16_writes_nothing_that_would_make_it_wait():
    with mock.patch.object(Idle, "write") as write:
        assert "bf16" in last_launch(LARGE_GPU, (1, 4096, 14336), 8).label
    write.assert_not_called()


def test_the_f32_product_serves_when_no_other_is_left():
    assert kernel_name(last_launch(PHONE, (1, 64, 256), 1, allowed={"matmul_f32"}).label) == "matmul_f32"
