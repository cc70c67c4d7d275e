"""What a kernel may lose to rounding.

Each bound is a worst case of the arithmetic, derived in docs/internals/checking-a-product.md.
"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from repack.formats.arrays import Array
from repack.formats.types import BlockType
from repack.formats.types.formula import LARGEST_HALF, Half

_F32_UNIT = 2.0**-23  # a whole unit in the last place, since some devices and all tensor cores round toward zero
_F32_ROUNDINGS = 16  # of a term, in the kernel and the reference together, with the quantiser's inexact division
# What flushing an f32 subnormal can cost, once that is multiplied by an integer dot product and a token's factor.
_F32_UNDERFLOW = 2.0**-126 * 2.0**32
_F16_UNIT = 2.0**-11
_BF16_UNIT = 2.0**-8
_F16_UNDERFLOW = 2.0**-25  # half the distance between subnormals
_LARGEST_ACTIVATION_CODE = 127
_NO_BOUND = 40.0  # the logarithm of a relative error that says nothing, and that f32 still holds

Number = TypeVar("Number", float, Array)


class Magnitudes(NamedTuple):
    """Of each run of weights that share a scale: f32 [rows, runs]."""

    sizes: Array  # the most that a weight's terms can add up to, to which rounding errors are proportional
    steps: Array  # the least by which another code changes a weight; 0 where none does
    scale_underflow: Array  # what a weight may lose because its scale is subnormal in f16


@dataclass(frozen=True)
class Precision:
    """A kernel's contract. Each kind may also round activations to eight bits, since the probes survive that."""

    name: str
    narrow_roundings: int  # how often one term may pass through the narrow format
    narrow_sums: bool
    largest: float  # that any value on the way may reach
    exponents: range  # each token is multiplied by one of these powers of two
    narrow_unit: float = _F16_UNIT
    weights_in_f16: bool = False  # whether a scale, a minimum or a weight may underflow there
    products_in_f16: bool = False  # the same for a product
    code_unit: float = 2.0**-7  # of the probes, where the range allows: activations are then just below 1
    scaled_code: float = 0.0  # the largest that meets a product of two scales in f16, if the kernel may form one

    def relative_error(self, terms: int) -> float:
        """Return the bound of a sum of that many terms, in any order, as a share of their sizes."""
        narrow = self.narrow_roundings + (terms - 1 if self.narrow_sums else 0)
        wide = _F32_ROUNDINGS + 2 * terms  # the reference adds in f32 too
        exponent = narrow * math.log1p(self.narrow_unit) + wide * math.log1p(_F32_UNIT)
        return math.expm1(min(exponent, _NO_BOUND))

    def underflow(self, terms: Number, activations: Number) -> Number:
        """Return what a sum may lose however small its weights are. `activations` is the sum of their magnitudes.

        What a subnormal scale loses depends on the scale, and comes on top of this.
        """
        of_product = _F32_UNDERFLOW
        if self.products_in_f16:
            of_product = (3 + self.scaled_code * _LARGEST_ACTIVATION_CODE) * _F16_UNDERFLOW
        of_weight = 2 * _F16_UNDERFLOW if self.weights_in_f16 else 0.0  # its minimum, and its own value
        return terms * of_product + activations * of_weight

    def quantiser_drift(self) -> float:
        """Return how far 8 bits may move an activation that they do not hold exactly, as a share of the largest.

        That is a whole step, however the quantiser rounds, and what its block's scale and its block's sum lose.
        """
        return (1 + 1 / _LARGEST_ACTIVATION_CODE) * (1 + self.narrow_unit) ** 2 - 1


F32 = Precision("f32", narrow_roundings=0, narrow_sums=False, largest=2.0**127, exponents=range(-6, 9))
# The scale, its product with the code, that less the minimum, times the activation, times its scale, and the result.
BF16 = dataclasses.replace(F32, name="bf16", narrow_roundings=6, narrow_sums=True, narrow_unit=_BF16_UNIT)
F16 = Precision(
    "f16",
    narrow_roundings=6,
    narrow_sums=True,
    largest=LARGEST_HALF,
    exponents=range(2),
    weights_in_f16=True,
    products_in_f16=True,
)
CONTRACT_NAMES = (F32.name, F16.name, BF16.name)  # from the strictest


def contracts(name: str, kind: BlockType, rounded_scales: bool = False) -> list[Precision]:
    """Return the contract of that name, after f32's if it is another, so that a report can say which was met.

    `rounded_scales` is for a layout that holds its scales in f16 already, whatever the kernel does.
    """
    strict = dataclasses.replace(F32, narrow_roundings=1, weights_in_f16=True) if rounded_scales else F32
    if name == F32.name:
        return [strict]
    if name == BF16.name:
        return [strict, dataclasses.replace(BF16, weights_in_f16=rounded_scales)]
    own_unit = 2.0**-kind.significant_bits if kind.significant_bits else 0.0  # a kernel may compute in bf16
    narrow = dataclasses.replace(F16, narrow_unit=max(_F16_UNIT, own_unit))
    if _is_shaped_like_q8_1(kind):
        # Larger activations keep that product clear of f16's subnormals, so that a code step still shows.
        narrow = dataclasses.replace(narrow, scaled_code=float(max(kind.values)), code_unit=1.0)
    return [strict, narrow]


def _is_shaped_like_q8_1(kind: BlockType) -> bool:
    """Whether a block has a pair of plain f16, which kernels multiply by q8_1's pair in one instruction."""
    return kind.is_described and all(
        isinstance(term, Half) and not term.factors for term in (kind.formula.scale, kind.formula.minimum)
    )


def scale_underflow(scales: Array) -> Array:
    """What rounding to a multiple of f16's smallest number takes from each scale. A stored f16 loses nothing."""
    spacing = np.float32(2 * _F16_UNDERFLOW)
    small = np.minimum(scales, np.float32(1))
    loss: Array = np.abs(small - np.rint(small / spacing) * spacing)
    return loss
