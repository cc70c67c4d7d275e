"""The probes for a product that repack did not write.

A probe is a window of a random vector of activations, with zeros around it. Its values are whole numbers up to 127
times one power of two, with a 127 in every block of 32 that it reaches. So f16 and bf16 hold them exactly, and so does
any 8-bit quantiser whose blocks are a multiple of 32, sums included. Only the uneven probes are not of that form.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from repack.formats.arrays import Array
from repack.kernels.spec import BLOCK, ceil_div
from repack.verification.tracing import PEAK

_LARGEST_EXACT_SUM = 2048  # of a block's codes, which q8_1 keeps in f16


def smallest_large_code(width: int) -> int:
    return PEAK + 1 - min(width, BLOCK)


def _with_signs(sizes: Array, rng: np.random.Generator) -> Array:
    codes: Array = sizes * rng.choice([-1, 1], sizes.shape)
    while (lopsided := np.abs(codes.sum(axis=1)) > _LARGEST_EXACT_SUM).any():
        codes[lopsided] *= rng.choice([-1, 1], codes[lopsided].shape)
    return codes


def draw_codes(columns: int, width: int, large: bool, rng: np.random.Generator) -> Array:
    """Large codes all differ within a block, so that swapping two weights changes the result."""
    run = min(width, BLOCK)
    ranks = rng.permuted(np.tile(np.arange(run), (ceil_div(columns, run), 1)), axis=1)
    sizes = PEAK - ranks if large else np.where(ranks, rng.integers(0, PEAK, ranks.shape), PEAK)
    if rest := columns % run:
        sizes[-1, 0], sizes[-1, rest:] = PEAK, 0
    return _with_signs(sizes, rng).reshape(-1)[:columns]


@dataclass(frozen=True)
class Probes:
    """The first `covering` of them are windows of large codes, in which every weight counts, and all of one width."""

    vectors: Array  # f32 [V, K]
    windows: Array  # i32 [probes, 3]: the vector, its first column and the column after its last
    is_uneven: Array  # [probes]: whether an 8-bit quantiser moves its values
    covering: int
    width: int  # of the covering probes: a power of two, or all the columns
    smallest: float  # of their values

    @classmethod
    def draw(cls, columns: int, width: int, vectors: int, code_unit: float, rng: np.random.Generator) -> Probes:
        """Draw that many vectors, and cut each into covering probes. They are in the order of their columns."""
        codes = np.array([draw_codes(columns, width, large=True, rng=rng) for _ in range(vectors)])
        starts = np.arange(0, columns, width).repeat(vectors)
        windows = np.stack([np.arange(len(starts)) % vectors, starts, np.minimum(starts + width, columns)], axis=1)
        return cls(
            vectors=(codes * code_unit).astype(np.float32),
            windows=windows.astype(np.int32),
            is_uneven=np.zeros(len(windows), bool),
            covering=len(windows),
            width=width,
            smallest=smallest_large_code(width) * code_unit,
        )

    def __len__(self) -> int:
        return len(self.windows)

    def followed_by(self, rows: Array, is_uneven: Array) -> Probes:
        """Return these and some others, which are given as f32 [probes, K]."""
        is_set = rows != 0
        starts, stops = is_set.argmax(axis=1), rows.shape[1] - is_set[:, ::-1].argmax(axis=1)
        windows = np.stack([len(self.vectors) + np.arange(len(rows)), starts, stops], axis=1).astype(np.int32)
        return dataclasses.replace(
            self,
            vectors=np.concatenate([self.vectors, rows]),
            windows=np.concatenate([self.windows, windows]),
            is_uneven=np.concatenate([self.is_uneven, is_uneven]),
        )

    def _sums(self, values: Array) -> Array:
        """Return each probe's sum of some values, [V, K]."""
        running = np.zeros((len(values), values.shape[1] + 1))
        np.cumsum(values, axis=1, dtype=np.float64, out=running[:, 1:])
        vectors, starts, stops = self.windows.T
        sums: Array = running[vectors, stops] - running[vectors, starts]
        return sums

    @cached_property
    def terms(self) -> Array:
        """How many of each probe's values are not zero, and at least 1."""
        return np.maximum(self._sums(self.vectors != 0), 1).astype(np.int64)

    @cached_property
    def totals(self) -> Array:
        """The sum of each probe's magnitudes."""
        return self._sums(np.abs(self.vectors))

    def activations(self, chosen: Array) -> Array:
        """Return a new array with the rows of some probes, f32 [chosen, K]."""
        vectors, starts, stops = self.windows[chosen].T
        columns = self.vectors.shape[1]
        widest = int((stops - starts).max())
        if widest > columns // 2:  # copying whole vectors is then quicker
            x: Array = self.vectors[vectors]
            for row in np.flatnonzero(stops - starts < columns):
                x[row, : starts[row]] = x[row, stops[row] :] = 0
            return x
        places = np.minimum(starts[:, None] + np.arange(widest), stops[:, None] - 1)
        x = np.zeros((len(chosen), columns), np.float32)
        x[np.arange(len(chosen))[:, None], places] = self.vectors[vectors[:, None], places]
        return x
