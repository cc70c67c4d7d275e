"""`time_kernel`: a caller's own function, timed beside repack's product and a plain copy on the same device."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from repack.benchmark import method
from repack.benchmark.choices import chosen_tokens
from repack.benchmark.reports import KernelTiming
from repack.benchmark.timing import call_seconds, copy_bandwidth
from repack.device import Device, layout_on, open_suite
from repack.formats.arrays import Array
from repack.formats.errors import UsageError
from repack.formats.types import TYPES
from repack.kernels.matrix import DeviceMatrix, default_of
from repack.kernels.suite import Suite
from repack.model import Tensor


def _arguments(tensor: Tensor, tokens: int) -> list[Array]:
    """Those that `check` would pass: x, and for a bank the ids."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((tokens, tensor.shape[-1]), np.float32)
    return [x, method.even_picks(tensor.shape[0], tokens, rng).astype(np.int32)] if len(tensor.shape) == 3 else [x]


def _difference(suite: Suite, result: Any, own: Any) -> float:
    theirs, ours = (np.asarray(y.get() if suite.driver.interop(y) else y) for y in (result, own))
    if theirs.shape != ours.shape or theirs.dtype.kind != "f":
        got = f"{theirs.dtype} {list(theirs.shape)}" if theirs.ndim else repr(result)
        raise UsageError(f"multiply must return floats of the shape {list(ours.shape)} here, and returned {got}")
    return float(np.linalg.norm(theirs - ours) / (np.linalg.norm(ours) or 1.0))


class _Comparison:
    def __init__(self, suite: Suite, tensor: Tensor, multiply: Callable[..., Any], on_device: bool) -> None:
        self._suite, self._tensor, self._multiply = suite, tensor, multiply
        self._arrays = suite.driver.arrays if on_device else None
        self._matrix: DeviceMatrix = Device(suite).load(tensor)
        self._copy_rate = copy_bandwidth(suite)

    def timing(self, tokens: int) -> KernelTiming:
        suite, matrix, tensor = self._suite, self._matrix, self._tensor
        arguments = _arguments(tensor, tokens)
        ids = arguments[1] if len(arguments) > 1 else None
        share_of_experts = 1.0 if ids is None else len(np.unique(ids)) / tensor.shape[0]
        if self._arrays:
            arguments = list(map(self._arrays.to_device, arguments))
        out = matrix.multiply(*arguments)
        own_seconds = call_seconds(suite, lambda turn: matrix.multiply(*arguments, out=out))
        difference = _difference(suite, self._multiply(*arguments), out)
        seconds = call_seconds(suite, lambda turn: self._multiply(*arguments))
        rate = 1e-9 * share_of_experts * TYPES[tensor.type].tensor_bytes(tensor.shape) / seconds
        return KernelTiming(
            tokens=tokens,
            seconds=seconds,
            gb_per_second=rate,
            copy_gb_per_second=self._copy_rate,
            repack_kernel=default_of(matrix, tokens if ids is None else ids.size, routed=ids is not None).name,
            repack_seconds=own_seconds,
            difference=difference,
        )


def time_kernel(
    tensor: Tensor,
    multiply: Callable[..., Any],
    *,
    tokens: int | Iterable[int] = (1, 16, 512),
    queue: Any = None,
    device: int | str | None = None,
    portable: bool = False,
) -> tuple[KernelTiming, ...]:
    """Time a function like those that `check` takes, and `DeviceMatrix.multiply` on the same tensor and arguments.

    Both are timed as whole calls. With `queue` they get pyopencl arrays, and the function must work on that queue.
    """
    if not isinstance(tensor, Tensor) or not callable(multiply):
        raise UsageError("time_kernel takes a repack.Tensor, such as one from random_tensor, and then a function")
    batches = chosen_tokens(tokens)
    api = "opencl" if queue is not None or not tensor.apis else tensor.apis[0]
    layout_on(tensor, api)  # first, so that a tensor without kernels opens no device
    suite = open_suite(device, api=api, queue=queue, portable=portable)
    with contextlib.closing(suite.driver):
        comparison = _Comparison(suite, tensor, multiply, on_device=queue is not None)
        return tuple(map(comparison.timing, batches))
