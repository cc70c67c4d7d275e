"""The host's passes over a tensor's weights, on all cores: in C for the types that it knows, or else in NumPy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from repack.execution.threads import in_order, worker_count
from repack.formats.arrays import Array
from repack.kernels.spec import ceil_div
from repack.verification.on_host import c_reference
from repack.verification.on_host.precision import Magnitudes
from repack.verification.on_host.weights import Weights

T = TypeVar("T")
R = TypeVar("R")
# The weights of one piece of work. NumPy's stay in the cache. C holds only a row, and its are worth starting a thread.
_NUMPY_SLAB = 1 << 19
_C_SLAB = 1 << 21
_NUMPY_BYTES_A_WEIGHT = 64
_TURNS_A_WORKER = 4


class LeastStep(NamedTuple):
    """A code step can be told from rounding if it is over `share` of its weight's size plus `absolute`."""

    share: float
    absolute: float
    scale_underflow: float  # times what the weight's subnormal scale may lose, which comes on top


class Survey(NamedTuple):
    largest_size: float  # not finite if any weight or scale is not
    largest_weight: float
    zero_rows: int
    unresolved: int  # weights whose code step cannot be told from rounding


class Sums(NamedTuple):
    """Of some windows of activations with the rows of an expert: f32 [windows, M]."""

    expected: Array  # the products
    sizes: Array  # the same with the activations' magnitudes and the weights' sizes
    steps: Array  # the smallest code step in the window that can be told from rounding, or infinity


def _slabs(weights: Weights, rows: int, columns: int) -> list[range]:
    slab = _C_SLAB if c_reference.knows(weights.kind) else _NUMPY_SLAB
    length = max(1, slab // columns)
    return [range(start, min(start + length, rows)) for start in range(0, rows, length)]


def _on_all_cores(weights: Weights, work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Return the results in any order. A thread takes many items in one turn, since a turn costs time in Python."""
    bytes_each = 0 if c_reference.knows(weights.kind) else _NUMPY_BYTES_A_WEIGHT * _NUMPY_SLAB
    workers = min(worker_count(None, bytes_each), len(items))
    if workers <= 1:
        return [work(item) for item in items]
    length = ceil_div(len(items), _TURNS_A_WORKER * workers)
    turns = [items[start : start + length] for start in range(0, len(items), length)]
    return [result for turn in in_order(lambda turn: list(map(work, turn)), turns, workers) for result in turn]


def _row_format(weights: Weights, least: LeastStep) -> c_reference.RowFormat:
    """C leaves out `least.scale_underflow`. Of its types, only a scale under `least.absolute` loses anything."""
    name, columns = weights.kind.name, weights.dims.columns
    return c_reference.RowFormat(name, columns, weights.reach, weights.step, least.share, least.absolute)


def _shows(magnitudes: Magnitudes, least: LeastStep) -> Array:
    rounding = least.share * magnitudes.sizes + least.absolute + least.scale_underflow * magnitudes.scale_underflow
    shows: Array = magnitudes.steps > rounding
    return shows


def survey(weights: Weights, least: LeastStep) -> Survey:
    """Find what the design of the probes must know of all the weights."""
    columns, row_format = range(weights.dims.columns), _row_format(weights, least)

    @np.errstate(all="ignore")
    def of_slab(slab: range) -> Survey:
        rows = slice(slab.start, slab.stop)
        if c_reference.knows(weights.kind):
            return Survey(*c_reference.survey(row_format, weights.blocks[rows]))
        magnitudes, largest = weights.magnitudes(rows, columns), np.abs(weights.decode(rows, columns)).max(axis=1)
        hidden = np.count_nonzero(~_shows(magnitudes, least) & (magnitudes.steps > 0)) * weights.weights_per_scale
        return Survey(magnitudes.sizes.max(), largest.max(), int(np.count_nonzero(largest == 0)), int(hidden))

    found = _on_all_cores(weights, of_slab, _slabs(weights, weights.rows, len(columns)))
    sizes, largest, zero_rows, unresolved = zip(*found, strict=True)
    return Survey(float(np.max(sizes)), float(np.max(largest)), int(sum(zero_rows)), int(sum(unresolved)))


def multiply(weights: Weights, least: LeastStep, vectors: Array, windows: Array, experts: Array) -> Sums:
    """Multiply each window by its own expert. The experts must be in ascending order.

    `vectors` is f32 [V, K]. `windows` is i32 [windows, 3]: a vector, its first column and the column after its last.
    """
    rows_each, row_format = weights.dims.rows, _row_format(weights, least)
    sums = Sums(*np.empty((len(Sums._fields), len(windows), rows_each), np.float32))
    first_window = np.searchsorted(experts, np.arange(weights.dims.experts + 1)).tolist()

    def fill(item: tuple[int, range]) -> None:
        expert, slab = item
        own = slice(first_window[expert], first_window[expert + 1])
        rows = slice(expert * rows_each + slab.start, expert * rows_each + slab.stop)
        if c_reference.knows(weights.kind):
            own_sums = tuple(array[own] for array in sums)
            c_reference.multiply(row_format, weights.blocks[rows], vectors, windows[own], own_sums, slab.start)
            return
        for array, part in zip(sums, _in_numpy(weights, least, rows, vectors, windows[own]), strict=True):
            array[own, slab.start : slab.stop] = part

    slabs = _slabs(weights, rows_each, columns=int(windows[:, 2].max() - windows[:, 1].min()))
    _on_all_cores(weights, fill, [(expert, slab) for expert in np.unique(experts).tolist() for slab in slabs])
    return sums


def _in_numpy(weights: Weights, least: LeastStep, rows: slice, vectors: Array, windows: Array) -> Sums:
    vector_of, starts, stops = windows.T
    columns = weights.whole_blocks(int(starts.min()), int(stops.max()))
    decoded, magnitudes = weights.decode(rows, columns), weights.magnitudes(rows, columns)
    steps = np.where(_shows(magnitudes, least), magnitudes.steps, np.float32(np.inf))
    sums = Sums(*np.empty((len(Sums._fields), len(windows), len(decoded)), np.float32))
    for width in np.unique(stops - starts):
        chosen = np.flatnonzero(stops - starts == width)
        places = starts[chosen, None] + np.arange(width)
        x = vectors[vector_of[chosen, None], places]
        places -= columns.start
        if width == len(columns):
            sums.expected[chosen] = x @ decoded.T
            sums.sizes[chosen] = np.abs(x).reshape(len(x), steps.shape[1], -1).sum(axis=2) @ magnitudes.sizes.T
            sums.steps[chosen] = steps.min(axis=1)
        else:
            runs = places // weights.weights_per_scale
            sums.expected[chosen] = np.einsum("rwk,wk->wr", decoded[:, places], x)
            sums.sizes[chosen] = np.einsum("rwk,wk->wr", magnitudes.sizes[:, runs], np.abs(x))
            sums.steps[chosen] = steps[:, runs].min(axis=2).T
    return sums
