"""Corrects the cost rule by timing, on the device itself, the products that it does not find hopeless."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from repack.kernels.launch_limits import most_positions
from repack.kernels.spec import Operands, Part, Product
from repack.kernels.suite import Suite

_HOPELESS = 8  # times the least estimate
_SECONDS_A_ROUND, _MOST_REPEATS, _ROUNDS = 0.0007, 40, 2
_LONG_ENOUGH = 0.02  # seconds, for one timing to do
_ACTIVATION = 0x3F000000  # 0.5, since a kernel may skip zeros


def brief_seconds(suite: Suite, enqueue: Callable[[], object]) -> float:
    """Time a product in a few milliseconds. Each round tells how many products the next one needs."""

    def enqueue_many(repeats: int) -> None:
        for _ in range(repeats):
            enqueue()

    enqueue()  # some drivers compile only now
    seconds = suite.driver.wall_seconds(enqueue)
    for _ in range(_ROUNDS):
        if seconds < _LONG_ENOUGH:
            repeats = min(_MOST_REPEATS, 1 + int(_SECONDS_A_ROUND / seconds))
            seconds = suite.driver.elapsed(functools.partial(enqueue_many, repeats), few_launches=True) / repeats
    return seconds


def _seconds(suite: Suite, product: Product, part: Part, positions: int, routed: bool) -> float:
    experts, rows, columns = part.dims
    operands = Operands(
        x=suite.scratch("x", 4 * positions * columns),
        ids=suite.put("ids", np.arange(positions, dtype=np.uint32) % experts) if routed else None,
        y=suite.scratch("y", 4 * positions * rows),
        positions=positions,
        picks=1,
        y_stride=rows,
    )
    suite.fill(operands.x, positions * columns, _ACTIVATION)
    return brief_seconds(suite, lambda: product.enqueue(suite, [part], operands))


def _corrections(
    suite: Suite, offered: Sequence[Product], part: Part, positions: int, routed: bool
) -> dict[str, float]:
    """By the name of each rival, its time over its estimate."""
    estimates = {product: product.cost(suite, part, positions, routed) for product in offered}
    least = min(estimates.values())
    rivals = [product for product in offered if estimates[product] < _HOPELESS * least]
    if len(rivals) < 2:
        return {}
    return {rival.name: _seconds(suite, rival, part, positions, routed) / estimates[rival] for rival in rivals}


def quickest(suite: Suite, offered: Sequence[Product], part: Part, positions: int, routed: bool) -> Product:
    """Choose by corrected estimates. Tensors of one shape share the timings, as do batches between powers of two.

    `part` is a tensor's first.
    """
    timed = min(1 << (positions - 1).bit_length(), most_positions(suite.driver.info, part.dims))
    key = (part.layout.id, part.dims, timed, routed)
    if key not in suite.corrections:
        suite.corrections[key] = _corrections(suite, offered, part, timed, routed)
    corrections = suite.corrections[key]

    def corrected(product: Product) -> tuple[float, float]:
        estimate = product.cost(suite, part, positions, routed)
        return estimate * corrections.get(product.name, math.inf), estimate

    return min(offered, key=corrected)
