"""The probes for one tensor: how large they may be, and their tables. Nothing here calls a product."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from repack.formats.arrays import Array
from repack.kernels.spec import BLOCK
from repack.verification.on_host import reference
from repack.verification.on_host.mixture import UNEVEN_REACH, UNEVEN_TERMS, Mixture, Sparse
from repack.verification.on_host.precision import Precision
from repack.verification.on_host.probes import Probes
from repack.verification.on_host.table import Table
from repack.verification.on_host.weights import Weights
from repack.verification.tracing import PEAK

_SMALLEST_UNIT = 2.0**-14  # an 8-bit quantiser's scale is this unit, and f16 must hold it
_TABLE_ENTRIES = 1 << 22
_NARROWING = 8  # a window is cut into this many
# Under large codes of one sign, two swapped weights all but cancel. Each vector halves the chance of that.
_DENSE_VECTORS = 2
_MIXED_VECTORS = 6


class OutOfRangeError(Exception):
    """The contract's arithmetic cannot hold these weights."""


def _power_of_two_below(width: int) -> int:
    return 1 << ((width - 1).bit_length() - 1)


def narrower(width: int) -> int:
    """Return the width of the windows into which those of that width are cut."""
    return max(1, 2 * _power_of_two_below(width) // _NARROWING)


class Design:
    """`contracts` ends with the kernel's own, within whose range all probes stay. Several checkers may share it."""

    def __init__(self, weights: Weights, contracts: Sequence[Precision], seed: int = 0) -> None:
        self.weights, self.contracts, self.declared, self.seed = weights, contracts, contracts[-1], seed
        self._columns, self._rng = weights.dims.columns, np.random.default_rng(seed)
        self._kept: dict[int, Table] = {}  # by their widths

        self.least_step = self._least_step(self.declared.code_unit)
        self.survey = reference.survey(weights, self.least_step)
        self._room = self._room_for(self.survey.largest_size)
        if self.code_unit(1) < self.declared.code_unit:
            self.least_step = self._least_step(self.code_unit(1))
            self.survey = reference.survey(weights, self.least_step)
        self.dense = self._whole_table(self._draw(self._widest(self._columns), _DENSE_VECTORS))

    @property
    def weights_shown(self) -> int:
        """The weights outside rows of zeros. A product that computes nothing gets those rows right too."""
        return (self.weights.rows - self.survey.zero_rows) * self._columns

    @property
    def is_typical(self) -> bool:
        """Whether enough rows are not zeros for the tensor to stand for others of its kind."""
        return 2 * self.survey.zero_rows < self.weights.rows

    def _least_step(self, code_unit: float) -> reference.LeastStep:
        """Return twice the bound of one column, since a kernel's own rounding may hide one bound of an error."""
        declared, peak = self.declared, PEAK * code_unit
        return reference.LeastStep(
            share=2 * declared.relative_error(1),
            absolute=2 * declared.underflow(1.0, peak) / peak,
            scale_underflow=2.0 * declared.weights_in_f16,
        )

    def _room_for(self, largest_size: float) -> float:
        """Return how much activation can meet the largest weight, or code, before a sum could pass half the range."""
        declared = self.declared
        if not np.isfinite(largest_size):
            raise OutOfRangeError("it has weights or scales that are not finite")
        room: float = declared.largest / 2 / 2.0 ** declared.exponents[-1]
        room /= max(largest_size, declared.scaled_code, 1.0)
        if largest_size > declared.largest or room < PEAK * _SMALLEST_UNIT:
            raise OutOfRangeError(f"its weights may reach {largest_size:.3g}, too much for {declared.name} arithmetic")
        return room

    def code_unit(self, peaks: int) -> float:
        """Return the power of two at which a sum of that many of the largest code stays in range."""
        unit = self.declared.code_unit
        while peaks * PEAK * unit > self._room:
            unit /= 2
        return unit

    def _widest(self, width: int) -> int:
        """Return that width, or the next power of two below it whose sums stay in range."""
        while self.code_unit(width) < _SMALLEST_UNIT:
            width = _power_of_two_below(width)
        return width

    def _draw(self, width: int, vectors: int) -> Probes:
        return Probes.draw(self._columns, width, vectors, self.code_unit(width), self._rng)

    def _whole_table(self, probes: Probes) -> Table:
        return Table(self.weights, self.least_step, probes, np.ones((len(probes), self.weights.dims.experts), bool))

    def tables(self, width: int, wanted: Array) -> Iterator[Table]:
        """Yield tables of bounded size for the windows of that width that are wanted, which is bool [windows, E]."""
        pairs_a_table = max(1, _TABLE_ENTRIES // self.weights.dims.rows)
        if wanted.all() and wanted.size <= 2 * pairs_a_table:  # every batch size may ask for the same
            if width not in self._kept:
                self._kept[width] = self._whole_table(self._draw(width, vectors=1))
            yield self._kept[width]
            return
        probes, counts = self._draw(width, vectors=1), wanted.sum(axis=1)
        table_of_window = (np.cumsum(counts) - counts) // pairs_a_table
        for number in np.unique(table_of_window[counts > 0]):
            yield Table(self.weights, self.least_step, probes, wanted & (table_of_window == number)[:, None])

    @cached_property
    def mixed(self) -> Table:
        """Covering probes as wide as `dense` has, and after them those that try the handling of activations."""
        mixture = Mixture(self.weights, self._rng)
        dense, block, short = (self._widest(width) for width in (self._columns, BLOCK, 8))
        exact = [
            *(mixture.any_codes(dense) for _ in range(2)),  # as a model's activations are
            *(mixture.any_codes(short) for _ in range(8)),  # since the bound of a dense probe may say little
            *(mixture.one_sign(block) for _ in range(2)),
            *(mixture.aligned(block) for _ in range(2)),
            Sparse(columns=np.zeros(0, int), codes=np.zeros(0)),  # as padding is
        ]
        rows = [self._row(probe, len(probe.columns)) for probe in exact]
        if self.code_unit(UNEVEN_TERMS * UNEVEN_REACH) >= _SMALLEST_UNIT:
            rows += [self._row(mixture.uneven(), UNEVEN_TERMS * UNEVEN_REACH) for _ in range(8)]
        is_uneven = np.arange(len(rows)) >= len(exact)
        return self._whole_table(self._draw(dense, _MIXED_VECTORS).followed_by(np.array(rows), is_uneven))

    def _row(self, probe: Sparse, peaks: int) -> Array:
        row = np.zeros(self._columns, np.float32)
        row[probe.columns] = probe.codes * self.code_unit(peaks)
        return row
