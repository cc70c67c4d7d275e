"""The host's view of a tensor: its weights from the reference decoder, and how finely its codes divide them."""

from __future__ import annotations

import numpy as np

from repack.formats.arrays import Array
from repack.formats.decoding import can_decode, dequantize
from repack.formats.geometry import Dims
from repack.formats.types import BlockType
from repack.formats.types.scales import group_scales
from repack.verification.on_host import c_reference
from repack.verification.on_host.precision import Magnitudes, scale_underflow

_BYTE_VALUES = 256


def is_checkable(kind: BlockType) -> bool:
    return can_decode(kind) and (kind.is_described or kind.significant_bits is not None)


def _reach(values: Array) -> float:
    """The most that a weight's terms can add up to, in units of its scale.

    A kernel may hold evenly spaced values of under eight bits unsigned, and take their offset away as a minimum.
    """
    may_be_unsigned = len(np.unique(np.diff(values))) == 1 and len(values) < _BYTE_VALUES
    if may_be_unsigned and values[0] < 0:
        return float((values[-1] - values[0]) - values[0])
    return float(np.abs(values).max())


class Weights:
    """Rows are counted through all experts. A range of columns is always whole blocks."""

    def __init__(self, kind: BlockType, dims: Dims, blocks: Array) -> None:
        self.kind, self.dims = kind, dims
        self.rows = dims.experts * dims.rows
        self.blocks = np.ascontiguousarray(blocks).reshape(self.rows, -1).view(np.uint8)
        self.has_codes = kind.is_described
        self.weights_per_scale = kind.weights_per_scale if self.has_codes else 1
        # In units of a scale: the least distance between two codes' values, and the size of a weight less its minimum.
        self.step = self.reach = 0.0
        if self.has_codes:
            values = np.unique(np.asarray(kind.values, np.float64))
            self.step, self.reach = float(np.diff(values).min()), _reach(values)

    def whole_blocks(self, start: int, stop: int) -> range:
        """Return the columns of the blocks that hold those from `start` up to `stop`."""
        block = self.kind.weights
        return range(start - start % block, stop + -stop % block)

    def _cut(self, rows: slice, columns: range) -> Array:
        row_bytes = self.kind.row_bytes
        return np.ascontiguousarray(self.blocks[rows, row_bytes(columns.start) : row_bytes(columns.stop)])

    def decode(self, rows: slice, columns: range) -> Array:
        """Return f32 [rows, columns]."""
        blocks = self._cut(rows, columns)
        if c_reference.knows(self.kind):
            return c_reference.decode(self.kind, blocks, len(columns))
        return dequantize(self.kind, blocks).reshape(-1, len(columns))

    def magnitudes(self, rows: slice, columns: range) -> Magnitudes:
        if not self.has_codes:
            sizes = np.abs(self.decode(rows, columns))
            zeros = np.broadcast_to(np.float32(0), sizes.shape)
            return Magnitudes(sizes, steps=zeros, scale_underflow=zeros)
        blocks = self._cut(rows, columns).reshape(-1, self.kind.nbytes)
        runs = len(columns) // self.weights_per_scale
        with np.errstate(all="ignore"):
            scales, minimums = (np.abs(part).reshape(-1, runs) for part in group_scales(self.kind, blocks))
            return Magnitudes(
                sizes=scales * self.reach + minimums,
                steps=scales * self.step,
                scale_underflow=scale_underflow(scales) * self.reach,
            )
