"""Faults to plant, so that a failure can be seen. Both lie in the last row, and neither touches a file."""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

import repack
from llama_kernels.adapters import TILE_ROWS, Kernel, Matrix
from llama_kernels.device import Device


class _ScaleRead(NamedTuple):
    pattern: str  # where a family's kernels read a block's scale
    is_last_block: str  # their test for the last block of a row
    columns: int  # of such a block


_SCALE_READS = {
    "tiled": _ScaleRead(r"float dval +=", "row == {row} && sb == nb - 1", 256),
    "moe": _ScaleRead(r"float sc[01] +=", "expert_id == {expert} && row_idx == {row} && step == ne00 - 32", 32),
}


class Planted(NamedTuple):
    matrix: Matrix
    description: str
    expert: int
    row: int
    columns: range

    def is_at(self, failure: repack.Failure) -> bool:
        return (failure.expert, failure.row) == (self.expert, self.row) and failure.column in self.columns


def _last_row(tensor: repack.Tensor) -> tuple[int, int]:
    experts, rows, _columns = (1, *tensor.shape)[-3:]
    return experts - 1, rows - 1


def wrong_code(device: Device, kernel: Kernel, tensor: repack.Tensor) -> Planted:
    """The kernel gets a plane in which the lowest bit of one code is flipped.

    docs/reference/layouts.md explains the indices.
    """
    expert, row = _last_row(tensor)
    (weights,) = tensor.dequantize([expert * tensor.shape[-2] + row])
    column = int(np.abs(weights).argmax())  # whose scale is unlikely to be zero
    codes = tensor.planes["q"].copy()
    lowest_bit_of_nibble = np.uint32(1 << 4 * (column % 8))
    if tensor.layout.startswith("tiled."):
        super_block, granule, word = column // 256, column % 256 // 32, column % 32 // 8
        codes[row // TILE_ROWS, super_block, granule, row % TILE_ROWS, word] ^= lowest_bit_of_nibble
    elif codes.dtype == np.int8:
        codes[expert, row, column] ^= 1
    else:
        codes[expert, column // 8, row] ^= lowest_bit_of_nibble
    damaged = repack.Tensor(tensor.name, tensor.type, tensor.shape, tensor.layout, {**tensor.planes, "q": codes})
    return Planted(Matrix(device, kernel, damaged), "a code one step off", expert, row, range(column, column + 1))


def lost_scale(device: Device, kernel: Kernel, tensor: repack.Tensor) -> Planted:
    """The kernel's text is changed, so that it takes the scale of one block for zero."""
    expert, row = _last_row(tensor)
    read = _SCALE_READS[tensor.layout.partition(".")[0]]
    replacement = rf"\g<0> {read.is_last_block.format(expert=expert, row=row)} ? 0.0f :"
    source, count = re.subn(read.pattern, replacement, device.source(kernel.file))
    if not count:
        raise repack.InputError(f"{kernel.file} has no place for this fault; use the file of llama.cpp 1.0")
    last_block = range(tensor.shape[-1] - read.columns, tensor.shape[-1])
    return Planted(Matrix(device, kernel, tensor, source), "a lost scale", expert, row, last_block)


FAULTS = (wrong_code, lost_scale)
