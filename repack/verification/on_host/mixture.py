"""Probes that may lie anywhere in a row. Each kind shows faults that windows of large codes cannot."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from repack.formats.arrays import Array
from repack.kernels.spec import BLOCK, ceil_div
from repack.verification.on_host.probes import draw_codes
from repack.verification.on_host.weights import Weights
from repack.verification.tracing import PEAK

UNEVEN_TERMS = 4
UNEVEN_REACH = 4  # their largest value, in units of PEAK and rounded up


class Sparse(NamedTuple):
    """One probe."""

    columns: Array
    codes: Array


class Mixture:
    def __init__(self, weights: Weights, rng: np.random.Generator) -> None:
        self._weights, self._rng = weights, rng
        self._columns = weights.dims.columns
        self._blocks = ceil_div(self._columns, BLOCK)

    def _window(self, width: int) -> Array:
        start = width * int(self._rng.integers(ceil_div(self._columns, width)))
        return np.arange(start, min(start + width, self._columns))

    def _signs(self, count: int) -> Array:
        return self._rng.choice([-1, 1], count)

    def any_codes(self, width: int) -> Sparse:
        """A window with all 8-bit values."""
        columns = self._window(width)
        return Sparse(columns, draw_codes(len(columns), width, large=False, rng=self._rng))

    def one_sign(self, width: int) -> Sparse:
        """The largest sum of activations, and of their products with unsigned codes."""
        columns = self._window(width)
        return Sparse(columns, np.full(len(columns), PEAK))

    def aligned(self, width: int) -> Sparse:
        """The largest sum of products with the signed codes of some row."""
        columns, row = self._window(width), int(self._rng.integers(self._weights.rows))
        weights = self._weights.decode(slice(row, row + 1), range(self._columns))[0]
        return Sparse(columns, np.where(weights[columns] < 0, -PEAK, PEAK))

    def uneven(self) -> Sparse:
        """Two neighbouring blocks and any two, each with its own scale. Exact in bf16, but not in 8 bits."""
        first = self._rng.integers(self._blocks)
        blocks = np.array([first, (first + 1) % self._blocks, *self._rng.integers(self._blocks, size=UNEVEN_TERMS - 2)])
        columns = np.unique(np.minimum(BLOCK * blocks + self._rng.integers(BLOCK, size=len(blocks)), self._columns - 1))
        sizes = 2 * self._rng.integers(ceil_div(PEAK, 2), UNEVEN_REACH * PEAK // 2, len(columns))
        return Sparse(columns, sizes * self._signs(len(columns)))
