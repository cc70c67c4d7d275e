"""Finds how large activations may be before a product overflows, as one that adds in f16 does at 65,504."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from repack.formats.types.formula import LARGEST_HALF
from repack.verification.cases import CaseMaker
from repack.verification.on_host.design import Design
from repack.verification.on_host.product import BlackBox

# A result that is clamped has lost far more than this many times the rounding of one that is not.
_OVER_ROUNDING = 8


class Overflow(NamedTuple):
    activation: float  # the size of a token's largest values, at which the product first went wrong. Half that is safe
    result: float  # the largest of that call's right results


def find_overflow(box: BlackBox, design: Design, tokens: int) -> Overflow | None:
    """Scale dense probes of random signs by powers of two, until a result is infinite, NaN or clamped.

    Returns None if the product holds the largest activations that f16 does. It must have passed the check `weights`.
    """
    table, declared = design.dense, design.declared
    case = next(CaseMaker(box.bank, [0], np.random.default_rng(design.seed)).every_pair(table.wanted, tokens))
    peak = float(np.abs(table.probes.vectors).max())

    def worst_error(exponent: int) -> float:
        scaled = case._replace(factors=np.ldexp(case.factors, exponent))
        y = box.run(scaled, scaled.activations(table.probes.activations))
        return float(table.worst_errors(table.results(scaled, y), declared).max())

    safe, failing = 0, math.floor(math.log2(LARGEST_HALF / peak))
    at_largest = worst_error(failing)
    if at_largest <= declared.narrow_unit:  # which settles it in one call
        return None
    allowed = _OVER_ROUNDING * worst_error(0) + declared.narrow_unit
    if at_largest <= allowed:
        return None
    while failing - safe > 1:
        middle = (safe + failing) // 2
        safe, failing = (middle, failing) if worst_error(middle) <= allowed else (safe, middle)
    pairs = table.results(case, np.empty((case.positions, 0))).pairs
    largest_result = float(np.abs(table.sums.expected[pairs]).max())
    return Overflow(math.ldexp(peak, failing), math.ldexp(largest_result, failing))
