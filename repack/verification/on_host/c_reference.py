"""Calls the reference in C, which is optional and knows the common types. reference.py defines its answers."""

from __future__ import annotations

from types import ModuleType
from typing import NamedTuple

import numpy as np

from repack.formats.arrays import Array
from repack.formats.types import BlockType

# These two are as in _reference.c.
_INTERFACE = 2
_COMPARISON = np.dtype([("position", "i4"), ("pair", "i4"), ("factor", "f4"), ("underflow", "f4")])


class RowFormat(NamedTuple):
    """As `Rows` in c/rows.h."""

    type_name: str
    columns: int
    reach: float = 0.0
    step: float = 0.0
    least_share: float = 0.0
    least_step: float = 0.0


def _load_extension() -> ModuleType | None:
    try:
        from repack.verification.on_host import _reference
    except ImportError:
        return None
    # A checkout can hold an extension that was built from older sources.
    return _reference if getattr(_reference, "INTERFACE", None) == _INTERFACE else None


extension = _load_extension()


def knows(kind: BlockType) -> bool:
    return extension is not None and bool(extension.knows(kind.name))


def decode(kind: BlockType, blocks: Array, columns: int) -> Array:
    assert extension
    weights = np.empty((len(blocks), columns), np.float32)
    extension.decode(RowFormat(kind.name, columns), blocks, weights)
    return weights


def survey(row_format: RowFormat, blocks: Array) -> tuple[float, float, int, int]:
    assert extension
    found: tuple[float, float, int, int] = extension.survey(row_format, blocks)
    return found


def multiply(
    row_format: RowFormat, blocks: Array, vectors: Array, windows: Array, sums: tuple[Array, ...], first_row: int
) -> None:
    """Fill in the sums, which are f32 [windows, M], for the rows that start at `first_row` of M."""
    assert extension
    extension.multiply(row_format, blocks, vectors, windows, sums, first_row, sums[0].shape[1])


def worst_errors(y: Array, expected: Array, sizes: Array, **comparisons: Array) -> Array:
    """As `Table.worst_errors`. `comparisons` has an array for each field of _COMPARISON."""
    assert extension
    records = np.empty(len(comparisons["pair"]), _COMPARISON)
    for field, values in comparisons.items():
        records[field] = values
    worst = np.empty(len(records), np.float32)
    with np.errstate(over="ignore"):
        extension.worst_errors(y.shape[1], np.require(y, np.float32, ["C", "A"]), expected, sizes, records, worst)
    return worst
