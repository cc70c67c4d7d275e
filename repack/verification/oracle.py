"""The host's opinion of the weights. It comes from formats/decoding.py, which shares no code with the kernels."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from repack.formats.arrays import Array
from repack.formats.decoding import can_decode, dequantize
from repack.formats.layouts import Layout
from repack.formats.types import BlockType
from repack.formats.types.formula import Half, ZeroCode
from repack.formats.types.numbers import write_half, write_numbers

_MOST_SUSPECTS = 4096  # blocks that are decoded to find a difference


def _minimums(kind: BlockType, blocks: Array) -> Array:
    """The min of each weight, which is all that is left of it when scale·code is zero."""
    formula = kind.formula
    if formula.minimum is None:
        return np.zeros((len(blocks), kind.weights), np.float32)
    changed = blocks.copy()
    if isinstance(formula.minimum, ZeroCode):
        for field in kind.code_fields:
            changed[:, field.where] = 0
    else:
        write_half(kind, formula.halves[0], changed, 0)
    return -dequantize(kind, changed)


def _with_rounded_scales(kind: BlockType, blocks: Array) -> Array:
    """scale·code, once each scale has been merged with its factor, and rounded to f16."""
    scale, minimum = kind.formula.scale, kind.formula.minimum
    assert isinstance(scale, Half) and scale.factors, "only a scale with factors is rounded"
    changed = blocks.copy()
    if isinstance(minimum, Half):
        write_half(kind, minimum, changed, 0)
    unrounded = dequantize(kind, changed)
    write_half(kind, scale, changed, 1)
    write_numbers(kind, scale.factors.pieces, changed, scale.factors.values.index(1))
    codes = dequantize(kind, changed)
    scales = unrounded / np.where(codes, codes, np.float32(1))  # exact
    scaled: Array = scales.astype(np.float16) * codes
    return scaled


class Expected(NamedTuple):
    weights: Array  # as the layout's kernels must see them
    sizes: Array  # |scale·code| + |min|, to which rounding errors are proportional


def expected(layout: Layout, rows: Array) -> Expected:
    """For rows of source bytes. Scales, mins and codes are told apart by decoding with some fields replaced."""
    kind = layout.type
    blocks = rows.reshape(-1, kind.nbytes)
    with np.errstate(all="ignore"):
        minimums = _minimums(kind, blocks)
        if layout.rounds_scales:
            minimums = minimums.astype(np.float16).astype(np.float32)
            weights = _with_rounded_scales(kind, blocks) - minimums
        else:
            weights = dequantize(kind, blocks)
        sizes = np.abs(weights + minimums) + np.abs(minimums)
    return Expected(weights.reshape(len(rows), -1), sizes.reshape(len(rows), -1))


class Difference(NamedTuple):
    weight: int  # its index
    expected: float
    actual: float


def first_difference(kind: BlockType, right: Array, other: Array) -> Difference | None:
    """The first weight that differs between two runs of blocks."""
    if not can_decode(kind):
        return None
    right, other = right.reshape(-1, kind.nbytes), other.reshape(-1, kind.nbytes)
    suspects = np.flatnonzero((right != other).any(axis=1))[:_MOST_SUSPECTS]
    wanted, found = dequantize(kind, right[suspects]), dequantize(kind, other[suspects])
    both_nan = np.isnan(wanted) & np.isnan(found)
    places = np.argwhere((wanted != found) & ~both_nan)
    if not len(places):
        return None
    block, index = places[0]
    return Difference(
        weight=int(suspects[block] * kind.weights + index),
        expected=float(wanted[block, index]),
        actual=float(found[block, index]),
    )
