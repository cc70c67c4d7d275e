"""Cuts tensors into pieces: the format's fixed ones, over which digests are taken, and any others."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from repack.formats.blocks import BlockType
from repack.formats.layouts import TILE, Dims, Layout, Plane, matrix_dims, whole_tiles
from repack.formats.limits import MIB

PIECE_BYTES = 4 * MIB
# A run of rows is strided in some planes, and short runs are slow to write: so cut an expert late and coarsely.
EXPERT_BYTES = 16 * MIB


class Region(NamedTuple):
    """Whole experts, or rows of one expert that start on a tile."""

    experts: range
    rows: range

    def dims(self, whole: Dims) -> Dims:
        return Dims(len(self.experts), len(self.rows), whole.columns)

    def within(self, outer: Region) -> Region:
        """The same region, counted from the start of one that contains it."""
        experts, rows = (
            range(inner.start - origin.start, inner.stop - origin.start)
            for inner, origin in zip(self, outer, strict=True)
        )
        return Region(experts, rows)

    def source_range(self, kind: BlockType, whole: Dims) -> range:
        row_bytes = kind.row_bytes(whole.columns)
        start = (self.experts.start * whole.rows + self.rows.start) * row_bytes
        return range(start, start + len(self.experts) * len(self.rows) * row_bytes)


@dataclass(frozen=True)
class Grid:
    """Regions of at most `experts` by `rows` that cover a bank. More than one expert means all their rows."""

    whole: Dims
    experts: int
    rows: int

    def __len__(self) -> int:
        return -(-self.whole.experts // self.experts) * -(-self.whole.rows // self.rows)

    def __iter__(self) -> Iterator[Region]:
        for expert in range(0, self.whole.experts, self.experts):
            for row in range(0, self.whole.rows, self.rows):
                yield Region(
                    range(expert, min(expert + self.experts, self.whole.experts)),
                    range(row, min(row + self.rows, self.whole.rows)),
                )


def grid(whole: Dims, row_bytes: int, expert_limit: int, group_limit: int) -> Grid:
    """Cut experts of more than `expert_limit` bytes by rows, and group smaller ones up to `group_limit`."""
    expert_bytes = whole_tiles(whole.rows) * row_bytes
    if expert_bytes <= expert_limit:
        return Grid(whole, max(1, group_limit // expert_bytes), whole.rows)
    return Grid(whole, 1, max(1, expert_limit // (TILE * row_bytes)) * TILE)


class Piece(NamedTuple):
    source: range  # bytes, from the start of the tensor
    region: Region | None  # for a matrix


@dataclass(frozen=True)
class Pieces:
    """The format's pieces of one tensor."""

    kind: BlockType
    shape: tuple[int, ...]

    def _grid(self) -> Grid | None:
        dims = matrix_dims(self.kind, self.shape)
        return grid(dims, self.kind.row_bytes(dims.columns), EXPERT_BYTES, PIECE_BYTES) if dims else None

    def __len__(self) -> int:
        return len(self._grid() or range(0, self.kind.tensor_bytes(self.shape), PIECE_BYTES))

    def __iter__(self) -> Iterator[Piece]:
        if regions := self._grid():
            return (Piece(region.source_range(self.kind, regions.whole), region) for region in regions)
        size = self.kind.tensor_bytes(self.shape)
        return (Piece(range(at, min(at + PIECE_BYTES, size)), None) for at in range(0, size, PIECE_BYTES))


def plane_runs(layout: Layout, plane: Plane, whole: Dims, region: Region) -> tuple[range, int]:
    """Where a region lies in a plane: the offsets of its runs of bytes, and the length of each."""
    padded, part = layout.padded(whole), layout.padded(region.dims(whole))
    group, unit = plane.interleaving(padded)
    row_bytes = plane.nbytes(padded) // (padded.experts * padded.rows)
    start = region.experts.start * padded.rows * row_bytes
    if group == padded.rows != part.rows:
        return range(start + region.rows.start * unit, start + group * row_bytes, group * unit), part.rows * unit
    start += region.rows.start * row_bytes
    return range(start, start + 1), plane.nbytes(part)
