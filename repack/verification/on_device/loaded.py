"""A tensor on the device, loaded as the library loads it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np

from repack.device import Device
from repack.formats.arrays import Array
from repack.formats.geometry import Dims, bank_dims
from repack.formats.layouts import Layout
from repack.kernels.device import DeviceInfo, is_discrete_gpu
from repack.kernels.matrix import offered_for, parts_of
from repack.kernels.spec import Kernel, Product
from repack.kernels.suite import Suite
from repack.model import Tensor, pack
from repack.verification.judging import Wrong
from repack.verification.reports import Failure

Checks = Iterator[Failure | None]  # lazily, so that the caller can stop at the first failure


def first_failure(checks: Checks) -> Failure | None:
    return next(filter(None, checks), None)


def disowned(check: str) -> Failure:
    return Failure(check, "the device's comparison finds a mismatch that the host does not", "compare_weights")


def is_brief(info: DeviceInfo) -> bool:
    """Whether the device gets only a few cases. A simulator would take hours over them all."""
    return info.simulated


def brevity_warnings(info: DeviceInfo) -> Iterator[str]:
    if info.simulated:
        yield f"{info.name!r} is a simulator, and slow, so its kernels met only a few batch sizes"


def most_work(info: DeviceInfo) -> int:
    """Return the multiply-adds of the largest case that is worth its time on this device."""
    if is_discrete_gpu(info):
        return 1 << 37
    return 1 << 28 if info.type == "cpu" else 1 << 30


@contextlib.contextmanager
def altered(suite: Suite, **settings: object) -> Iterator[None]:
    """Give some of the suite's attributes other values for a while."""
    before = {name: getattr(suite, name) for name in settings}
    vars(suite).update(settings)
    try:
        yield
    finally:
        vars(suite).update(before)


def tensor_of_blocks(name: str, layout: Layout, dims: Dims, blocks: Array) -> Tensor:
    planes = pack(blocks.reshape(dims.experts, dims.rows, -1), layout.id)
    return Tensor(name, layout.type.name, dims, layout.id, planes)


class Loaded:
    """It may be an excerpt of a model's tensor, whose experts have `model_height` rows. `model_rows` says which."""

    def __init__(self, suite: Suite, tensor: Tensor, model_rows: Array | None = None, model_height: int = 0) -> None:
        self.suite, self.info, self.tensor = suite, suite.driver.info, tensor
        suite.announce("uploading weights")
        self.matrix = Device(suite).load(tensor)
        self.parts = parts_of(self.matrix)
        self.layout, self.dims = self.parts[0].layout, bank_dims(tensor.shape)
        self.row_count = self.dims.experts * self.dims.rows
        self.model_rows = np.arange(self.row_count) if model_rows is None else model_rows
        self.model_height = model_height or self.dims.rows
        self.is_bank = self.dims.experts > 1
        self.products = offered_for(self.matrix, routed=self.is_bank)
        self.to_nearest = self.info.rounds_to_nearest
        self.is_brief = is_brief(self.info)

    def built_products(self) -> Iterator[Product]:
        """Yield the products, less the optional ones that do not compile, which the library does without too."""
        return (product for product in self.products if self.suite.builds(product, self.layout))

    def flat_row(self, wrong: Wrong) -> int:
        return wrong.expert * self.dims.rows + wrong.row

    def failure(self, check: str, kernel: Kernel, message: str, wrong: Wrong) -> Failure:
        """Make a failure that names the place in the model's own tensor."""
        expert, row = divmod(int(self.model_rows[self.flat_row(wrong)]), self.model_height)
        return Failure(
            check, message, kernel.label(self.layout), expert, row, wrong.column, wrong.expected, wrong.actual
        )
