"""Traces a wrong result to the weight that causes it, by repeating its call with fewer and fewer columns."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from repack.formats.arrays import Array
from repack.kernels.spec import BLOCK, ceil_div
from repack.verification.cases import Case
from repack.verification.judging import Wrong

PEAK = 127  # the largest code of an 8-bit activation

Multiply = Callable[[Array], Array]  # from the x of one case to its results, [positions, M]


class RightRow(NamedTuple):
    """The host's opinion of the row that has the wrong result."""

    weights: Array  # f64 [K]
    bound: Callable[[Array, Array], float]  # of its product with activations in those columns, of those values
    relative_error: float  # of a single term


def exact_peak(largest: float) -> float:
    """Return the largest code times a power of two, no more than `largest`. Every arithmetic holds that exactly."""
    return math.ldexp(PEAK, math.floor(math.log2(largest / PEAK))) if largest else 0.0


def trace(multiply: Multiply, x: Array, case: Case, wrong: Wrong, right: RightRow) -> Wrong:
    """Return the wrong weight, or `wrong` itself where no one weight is to blame."""
    x, row_of_x = x.copy(), wrong.position // case.picks
    peak = exact_peak(float(np.abs(x[row_of_x]).max()))
    peaks = np.sign(x[row_of_x]).astype(np.float64) * peak

    def result_for(columns: Array, values: Array) -> float:
        x[row_of_x] = 0
        x[row_of_x, columns] = values
        return float(multiply(x)[wrong.position, wrong.row])

    def is_always_zero() -> bool:
        """So is a result that is never written, in an array that starts as zeros."""
        return wrong.actual == 0 and result_for(np.arange(len(peaks)), np.sign(right.weights) * peak) == 0

    def as_weight(part: Array, result: float) -> Wrong | None:
        """A wrong weight gives the opposite result for the opposite activation. Another token's data does not."""
        rounding = 2 * (right.bound(part, peaks[part]) + right.relative_error * abs(result))
        if not (math.isfinite(result) and abs(result_for(part, -peaks[part]) + result) <= rounding):
            return None
        column = int(part[0])
        actual = result / float(peaks[column]) or 0.0  # not -0, whose sign is only the probe's
        return wrong._replace(column=column, expected=float(right.weights[column]), actual=actual)

    def search(columns: Array) -> Wrong | None:
        length = 1 if len(columns) <= BLOCK else BLOCK * ceil_div(len(columns), BLOCK * BLOCK)
        for start in range(0, len(columns), length):
            part = columns[start : start + length]
            result = result_for(part, peaks[part])
            if not abs(result - right.weights[part] @ peaks[part]) <= right.bound(part, peaks[part]):
                return search(part) if length > 1 else as_weight(part, result)
        return None

    return wrong if is_always_zero() else search(np.flatnonzero(peaks)) or wrong
