"""Holds the results of a case against the right ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from repack.formats.arrays import Array
from repack.verification.cases import Case

_COMPARED_AT_ONCE = 1 << 16  # results; so many stay in the cache


class Answers(NamedTuple):
    """The right result of each probe in each row, and how far a result may lie from it: f32 [probes, E, M]."""

    expected: Array
    bounds: Array
    # What underflow adds to the bound, from probes and the sizes of their factors. Unlike the rest, it does not scale.
    underflow: Callable[[Array, Array], Array] | None = None


class Wrong(NamedTuple):
    """With a column the values are weights, and without one results."""

    position: int
    expert: int
    row: int
    column: int | None
    expected: float
    actual: float


@np.errstate(all="ignore")
def first_wrong(answers: Answers, case: Case, results: Array, among: Array | None = None) -> Wrong | None:
    """Find the first of the results, [positions, M], that lies outside its bound, as NaN always does.

    `among` may mark the only results that count.
    """
    probes, factors, experts = case.probes.repeat(case.picks), case.factors.repeat(case.picks), case.experts
    underflow = answers.underflow(probes, np.abs(factors)).astype(np.float32) if answers.underflow else None
    step = max(1, _COMPARED_AT_ONCE // results.shape[1])
    for first in range(0, len(results), step):
        some = slice(first, first + step)
        errors, bounds = answers.expected[probes[some], experts[some]], answers.bounds[probes[some], experts[some]]
        errors *= factors[some, None]
        errors -= results[some]
        bounds *= np.abs(factors[some, None])
        if underflow is not None:
            bounds += underflow[some, None]
        is_right = np.abs(errors, out=errors) <= bounds
        if among is not None:
            is_right |= ~among[some]
        if not is_right.all():
            offset, row = divmod(int(is_right.argmin()), results.shape[1])
            position = first + offset
            expected = float(answers.expected[probes[position], experts[position], row]) * float(factors[position])
            return Wrong(position, int(experts[position]), row, None, expected, float(results[position, row]))
    return None
