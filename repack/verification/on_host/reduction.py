"""Repeats a call with fewer and fewer of one token's columns, to tell a fault from rounding and to place it.

The bound of a long sum is far above what sound kernels lose, so a fault can stand out and yet lie within it. As the
columns go, the bound shrinks and the fault stays.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from repack.formats.arrays import Array
from repack.kernels.spec import BLOCK, ceil_div
from repack.verification.judging import Wrong
from repack.verification.on_host.precision import Precision
from repack.verification.on_host.product import BlackBox, Sighting
from repack.verification.on_host.weights import Weights
from repack.verification.tracing import RightRow, exact_peak, trace

# If an error is a sum over the columns, one of two halves keeps at least half of it. This leaves room for rounding.
_KEPT_BY_A_HALF = 0.45


class Attempt(NamedTuple):
    sighting: Sighting
    columns: Array
    error: float  # infinite for NaN


class Reduction:
    def __init__(self, box: BlackBox, weights: Weights, sighting: Sighting) -> None:
        self._box, self._first, self._weights_per_scale = box, sighting, weights.weights_per_scale
        flat_row = sighting.place.expert * weights.dims.rows + sighting.place.row
        row = slice(flat_row, flat_row + 1), range(weights.dims.columns)
        self._weights, self._magnitudes = weights.decode(*row)[0].astype(np.float64), weights.magnitudes(*row)
        self._factor = abs(float(sighting.case.factors[sighting.row_of_x]))
        x = sighting.x[sighting.row_of_x]
        self._peaks = np.sign(x).astype(np.float64) * exact_peak(float(np.abs(x).max()))  # any of them are a probe

    def _bound(self, precision: Precision, columns: Array, values: Array) -> float:
        runs, x = columns // self._weights_per_scale, np.abs(values)
        bound = precision.relative_error(len(columns)) * float(self._magnitudes.sizes[0, runs] @ x)
        if precision.weights_in_f16:
            bound += float(self._magnitudes.scale_underflow[0, runs] @ x)
        return bound + precision.underflow(self._factor * len(columns), float(x.sum()))

    def first_bound(self, precision: Precision) -> float:
        """Return the bound of the result that the reduction starts from."""
        first = self._first
        x = first.x[first.row_of_x].astype(np.float64)
        columns = np.flatnonzero(x)
        bound = self._bound(precision, columns, x[columns])
        if len(columns) and np.abs(x).max() != np.abs(self._peaks).max():  # an uneven probe
            sizes = self._magnitudes.sizes[0, columns // self._weights_per_scale]
            bound += precision.quantiser_drift() * float(np.abs(x).max() * sizes.sum())
        return bound

    def holds(self, attempt: Attempt, precision: Precision) -> bool:
        return attempt.error <= self._bound(precision, attempt.columns, self._peaks[attempt.columns])

    def _attempt(self, columns: Array) -> Attempt:
        case, x, place = self._first
        x = x.copy()
        x[self._first.row_of_x] = 0
        x[self._first.row_of_x, columns] = self._peaks[columns]
        actual = float(self._box.run(case, x)[place.position, place.row])
        expected = float(self._weights[columns] @ self._peaks[columns])
        error = math.inf if math.isnan(actual) else abs(actual - expected)
        return Attempt(Sighting(case, x, place._replace(expected=expected, actual=actual)), columns, error)

    def attempts(self) -> Iterator[Attempt]:
        """Yield calls with ever fewer columns. Each step goes on with the half that has the larger error."""
        columns, error = np.flatnonzero(self._peaks), abs(self._first.place.actual - self._first.place.expected)
        while len(columns) > 1:
            tried = []
            for part in _halves(columns):
                tried.append(self._attempt(part))
                yield tried[-1]
                if tried[-1].error >= 2 * _KEPT_BY_A_HALF * error:
                    break
                if len(tried) == 2 and max(attempt.error for attempt in tried) >= _KEPT_BY_A_HALF * error:
                    break
            _, columns, error = max(tried, key=lambda attempt: attempt.error)

    def place(self, precision: Precision) -> tuple[Sighting, Wrong]:
        """Return the call with the fewest columns that is still wrong, and the wrong weight if one is to blame."""
        smallest = self._first
        for attempt in self.attempts():
            if not self.holds(attempt, precision):
                smallest = attempt.sighting
        right = RightRow(self._weights, partial(self._bound, precision), precision.relative_error(1))
        case, x, wrong = smallest
        traced = trace(partial(self._box.run, case), x, case, wrong, right)
        return smallest, self._first.place if traced.column is None else traced


def _halves(columns: Array) -> Iterator[Array]:
    """Yield the first and the second half, and then every other column, for a fault that needs some of both."""
    middle = BLOCK * ceil_div(len(columns), 2 * BLOCK) if len(columns) > BLOCK else len(columns) // 2
    yield from (columns[:middle], columns[middle:])
    if len(columns) > 2:
        yield from (columns[0::2], columns[1::2])
