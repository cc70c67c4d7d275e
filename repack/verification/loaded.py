"""A tensor as the library loads it, beside what its products must give."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from repack.formats.arrays import Array
from repack.formats.geometry import Dims
from repack.formats.layouts import Layout
from repack.kernels.matrix import DeviceMatrix, parts_of
from repack.kernels.spec import Arithmetic, Kernel, ceil_div
from repack.kernels.suite import Suite
from repack.model import Tensor, pack, source_rows
from repack.runtime import Device
from repack.verification import oracle
from repack.verification.bounds import Bound, bf16_bound, rounding_bound
from repack.verification.cases import Case
from repack.verification.probes import Bases, ProbeFactors
from repack.verification.reports import Failure

VALUES, SIZES, BF16_VALUES = 0, 1, 2  # along the first axis of `Loaded.sums`
_COMPARED_AT_ONCE = 1 << 15  # results; so many stay in the cache
_FEWEST_ROWS = 512


class WrongResult(NamedTuple):
    product: int  # its index among those compared
    position: int
    row: int  # counted through the experts
    actual: float


class _RightResults(NamedTuple):
    """Of some rows, in experts that have equally many positions."""

    experts: Array
    positions: Array  # [experts, count]
    rows: slice
    values: Array  # f64 [experts, count, rows]
    bounds: Array


@dataclass
class Loaded:
    suite: Suite
    tensor: Tensor
    matrix: DeviceMatrix
    bases: Bases
    # f32 [2 or 3, windows, 2 bases, rows]: the source's weights times the bases, the sums of those terms' magnitudes,
    # and if the suite has products in bf16, the first again with both rounded so. The check of the weights fills it in.
    sums: Array
    # A failure names the model's own tensor, of which this may be an excerpt: where each row lies there.
    model_rows: Array
    model_height: int

    @property
    def layout(self) -> Layout:
        return parts_of(self.matrix)[0].layout

    @property
    def row_count(self) -> int:
        """Through all experts."""
        return len(self.model_rows)

    @property
    def dims(self) -> Dims:
        height, columns = self.tensor.shape[-2:]
        return Dims(self.row_count // height, height, columns)

    @property
    def to_nearest(self) -> bool:
        return self.suite.driver.info.rounds_to_nearest

    def live_rows(self) -> Array:
        """Those that are not all zeros, of which any kernel gets the product right."""
        return np.flatnonzero(self.sums[SIZES].any(axis=(0, 1)))

    def factors(self, rng: np.random.Generator) -> ProbeFactors:
        largest_size = float(self.sums[SIZES].max()) * self.bases.windows
        return ProbeFactors(self.bases, largest_size, rng)

    def excerpt_dims(self, most: Dims) -> Dims:
        """The largest within those limits, but at least one window wide, and in whole bands of rows."""
        columns = max(1, most.columns // self.bases.window) * self.bases.window
        rows = self.layout.rows_from(min(self.dims.rows, most.rows))
        return Dims(min(self.dims.experts, most.experts), rows, min(self.dims.columns, columns))

    def excerpt(self, dims: Dims, rng: np.random.Generator) -> Loaded:
        """A smaller tensor of the same layout, made of the first columns of rows from all over this one."""
        experts, height, windows = dims.experts, dims.rows, ceil_div(dims.columns, self.bases.window)
        live = self.live_rows()
        candidates = live if len(live) else np.arange(self.row_count)
        rows = rng.choice(candidates, experts * height, replace=experts * height > len(candidates))
        bases = self.bases.first_windows(windows)
        blocks = source_rows(self.tensor, rows).reshape(experts, height, -1)
        planes = pack(blocks[:, :, : self.layout.type.row_bytes(bases.columns)], self.layout.id)
        shape = (experts, height, bases.columns)
        tensor = Tensor(self.tensor.name, self.tensor.type, shape, self.layout.id, planes)
        return Loaded(
            suite=self.suite,
            tensor=tensor,
            matrix=Device(self.suite).load(tensor),
            bases=bases,
            sums=np.ascontiguousarray(self.sums[:, :windows, :, rows]),
            model_rows=self.model_rows[rows],
            model_height=self.model_height,
        )

    def host_sums(self, bases: Bases, blocks: Array, weights: oracle.Expected) -> Array:
        """What `sums` must be for some rows, given as the source's bytes and decoded."""
        in_bf16 = oracle.bf16_weights(self.layout, blocks) if self.suite.has_bf16 else None
        return bases.sums(weights.weights, weights.sizes, in_bf16)

    def bound(self, arithmetic: Arithmetic, blocks: Array | int, largest_factor: Array | float) -> Bound:
        if arithmetic is Arithmetic.BF16:
            return bf16_bound(blocks, largest_factor)
        return rounding_bound(blocks, largest_factor, self.to_nearest)

    def failure(
        self, check: str, kernel: Kernel, message: str, *, row: int, column: int | None, expected: float, actual: float
    ) -> Failure:
        expert, row_in_expert = divmod(int(self.model_rows[row]), self.model_height)
        return Failure(
            check,
            message,
            kernel=kernel.label(self.layout),
            expert=expert,
            row=row_in_expert,
            column=column,
            expected=float(expected),
            actual=float(actual),
        )

    def first_wrong_result(self, case: Case, results: Sequence[Array], arithmetic: Arithmetic) -> WrongResult | None:
        """Holds the results of some products, each f32 [positions, M], against the sums."""
        # All are right if the lowest and the highest are. Both pass a NaN on.
        lowest, highest = functools.reduce(np.minimum, results), functools.reduce(np.maximum, results)
        found = []
        for experts, positions, rows, expected, bounds in self._right_results(case, arithmetic):
            none_too_low = (expected - lowest[positions, rows] <= bounds).all()
            if none_too_low and (highest[positions, rows] - expected <= bounds).all():
                continue
            for product, y in enumerate(results):
                for expert, index, offset in np.argwhere(~(np.abs(y[positions, rows] - expected) <= bounds))[:1]:
                    position, row = int(positions[expert, index]), rows.start + int(offset)
                    flat_row = int(experts[expert]) * self.dims.rows + row
                    found.append(WrongResult(product, position, flat_row, float(y[position, row])))
        return min(found, default=None)

    def _right_results(self, case: Case, arithmetic: Arithmetic) -> Iterator[_RightResults]:
        height, windows = self.dims.rows, self.bases.windows
        sums = self.sums.reshape(len(self.sums), 2 * windows, -1, height).swapaxes(1, 2)  # [kind, expert, term, row]
        values = BF16_VALUES if arithmetic is Arithmetic.BF16 else VALUES
        factors = case.factors.reshape(len(case.factors), 2 * windows)
        magnitudes = np.abs(factors)
        relative, underflow = self.bound(
            arithmetic, self.bases.blocks_reached(case.factors)[:, None], magnitudes.max(axis=1, keepdims=True)
        )
        magnitudes *= relative  # here, where there are far fewer numbers than results
        for experts, positions, rows in _portions(case.experts, height):
            probes = positions // case.picks
            expected = factors[probes] @ sums[values, experts, :, rows].astype(np.float64)
            bounds = magnitudes[probes] @ sums[SIZES, experts, :, rows].astype(np.float64)
            bounds += np.asarray(underflow)[probes]
            yield _RightResults(experts, positions, rows, expected, bounds)


def _portions(ids: Array, height: int) -> Iterator[tuple[Array, Array, slice]]:
    """Experts, their positions and rows. The rows are cut last, since NumPy is slow on short runs of them."""
    for experts, positions in _by_expert(ids):
        count = positions.shape[1]
        rows = min(height, max(_FEWEST_ROWS, _COMPARED_AT_ONCE // count))
        of_an_expert = min(count, _COMPARED_AT_ONCE // rows)
        together = _COMPARED_AT_ONCE // (of_an_expert * rows)
        cuts = _slices(len(experts), together), _slices(count, of_an_expert), _slices(height, rows)
        for some_experts, some_positions, some_rows in itertools.product(*cuts):
            yield experts[some_experts], positions[some_experts, some_positions], some_rows


def _slices(count: int, step: int) -> list[slice]:
    return [slice(first, first + step) for first in range(0, count, step)]


def _by_expert(ids: Array) -> Iterator[tuple[Array, Array]]:
    """Experts that have equally many positions, and those positions: [experts] and [experts, count]."""
    counts = np.bincount(ids)
    in_order, starts = np.argsort(ids, kind="stable"), np.cumsum(counts) - counts
    for count in np.unique(counts[counts > 0]):
        experts = np.flatnonzero(counts == count)
        yield experts, in_order[starts[experts, None] + np.arange(count)]


def disowned(check: str) -> Failure:
    return Failure(check, "the device's comparison finds a mismatch that the host does not", "compare_weights")
