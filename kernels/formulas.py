"""Whole numbers that remember how they were worked out, so that ordinary code can yield formulas."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TypeAlias

Formula: TypeAlias = "int | str | tuple[str, Formula, Formula]"  # a number, a variable, or an operation on two

_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}
_NEUTRAL = {"+": 0, "-": 0, "*": 1, "/": 1}


def formula_of(number: int) -> Formula:
    return number.formula if isinstance(number, Traced) else int(number)


def _apply(sign: str, left: int, right: int) -> int:
    if not isinstance(left, int) or not isinstance(right, int):
        return NotImplemented
    first, second = formula_of(left), formula_of(right)
    if second == _NEUTRAL[sign]:
        return left
    if first == _NEUTRAL[sign] and sign in "+*":
        return right
    return Traced(_OPERATIONS[sign](int(left), int(right)), (sign, first, second))


def _methods(sign: str) -> tuple[Callable[[int, int], int], Callable[[int, int], int]]:
    return lambda self, other: _apply(sign, self, other), lambda self, other: _apply(sign, other, self)


class Traced(int):
    """Any operation but these four gives a plain number, and a comparison takes one branch.

    So a formula is known to hold only for those values of its variables with which the code was run.
    """

    formula: Formula

    def __new__(cls, value: int, formula: Formula) -> Traced:
        number = super().__new__(cls, value)
        number.formula = formula
        return number

    __add__, __radd__ = _methods("+")
    __sub__, __rsub__ = _methods("-")
    __mul__, __rmul__ = _methods("*")
    __floordiv__, __rfloordiv__ = _methods("/")
