"""Probes: the test vectors with which verify runs the products.

Two random rows of activations, the bases, are cut into windows of columns. A probe takes each window from one base or
the other, times a factor of its own. So one pass over the weights, which multiplies each window by both bases, gives
the right result of any number of probes.

Every probe is held exactly by q8_1: whole numbers up to 127 times a scale, with a 127 in each block. The reference
therefore owes nothing to the device's quantiser. For a product in bf16 the factors are powers of two, so that it must
round a probe just as the reference rounds the bases.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from repack.formats.arrays import Array
from repack.kernels.spec import BLOCK, Arithmetic, ceil_div
from repack.verification.bf16 import to_bf16

LARGE_CODES, ALL_CODES = 0, 1  # the bases: in the first every weight counts, and the second has small codes and zeros
_WINDOW = 256  # columns; a multiple of every type's block
_MOST_WINDOWS = 64
# A code, a block's scale and a factor have 24 bits between them, so f32 holds their product. f16 holds no scale.
_CODE_BITS, _SCALE_BITS, _FACTOR_BITS = 7, 9, 8
# Powers of two. Half of the probes are as large as a model's activations, and the others anywhere in the wider range.
_ORDINARY, _EXTREME = (-6, 16), (-80, 60)
_LARGEST_SUM = 100


def _odd_numbers(bits: int, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    return rng.integers(1 << (bits - 1), 1 << bits, shape) | 1


def _signs(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    return 2 * rng.integers(0, 2, shape) - 1


def short_window(columns: int) -> int:
    """Short enough that one wrong weight stands out from the rounding errors of its window."""
    return _WINDOW * ceil_div(columns, _WINDOW * _MOST_WINDOWS)


@dataclass(frozen=True)
class Bases:
    rows: Array  # f32 [2, K], below 2^exponent
    unrounded_rows: Array  # other values, which q8_1 rounds to those
    window: int  # columns; the last window may be shorter
    exponent: int

    @classmethod
    def draw(cls, columns: int, window: int, largest_weight: float, rng: np.random.Generator) -> Bases:
        blocks = columns // BLOCK
        codes = np.empty((2, blocks, BLOCK), np.int64)
        codes[LARGE_CODES] = rng.integers(32, 127, (blocks, BLOCK)) * _signs((blocks, BLOCK), rng)
        codes[ALL_CODES] = np.resize(rng.permutation(np.arange(-126, 127)), (blocks, BLOCK))
        peaks = np.resize(rng.permutation(BLOCK), (2, blocks, 1))  # each place in a block has its turn
        np.put_along_axis(codes, peaks, 127 * _signs(peaks.shape, rng), axis=2)
        return cls.of_codes(codes, window, -31 if largest_weight > 2.0**64 else 0, rng)  # so that no sum overflows

    @classmethod
    def of_codes(cls, codes: Array, window: int, exponent: int, rng: np.random.Generator) -> Bases:
        """From [2, blocks, 32] codes, with a 127 or a -127 in each block."""
        shape = (*codes.shape[:2], 1)
        shifts = exponent - _CODE_BITS - _SCALE_BITS - rng.integers(0, 3, shape)
        rows = (codes * _odd_numbers(_SCALE_BITS, shape, rng) * 2.0**shifts).reshape(2, -1).astype(np.float32)
        return cls(rows, unrounded(rows, rng), window, exponent)

    @property
    def columns(self) -> int:
        return int(self.rows.shape[1])

    @property
    def windows(self) -> int:
        return ceil_div(self.columns, self.window)

    def first_windows(self, count: int) -> Bases:
        columns = count * self.window
        return Bases(self.rows[:, :columns], self.unrounded_rows[:, :columns], self.window, self.exponent)

    def by_windows(self, values: Array) -> Array:
        """[..., K] as [..., windows, columns in a window], filled up with zeros."""
        padded = np.zeros((*values.shape[:-1], self.windows * self.window), values.dtype)
        padded[..., : self.columns] = values
        return padded.reshape(*values.shape[:-1], self.windows, self.window)

    def sums(self, weights: Array, sizes: Array, bf16_weights: Array | None = None) -> Array:
        """Of f32 [rows, K] on the host, as f64 [2 or 3, windows, 2 bases, rows], in the order of the arguments."""
        terms = [(self.rows, weights), (np.abs(self.rows), sizes)]
        if bf16_weights is not None:
            terms.append((to_bf16(self.rows), bf16_weights))
        return np.stack([self._window_sums(bases, matrix) for bases, matrix in terms])

    def _window_sums(self, bases: Array, matrix: Array) -> Array:
        windows = self.by_windows(bases.astype(np.float64)).transpose(1, 0, 2)
        sums: Array = windows @ self.by_windows(matrix).transpose(1, 2, 0)
        return sums

    def blocks_reached(self, factors: Array) -> Array:
        """For each probe, the blocks in which it is not zero."""
        window_columns = np.minimum(self.window, self.columns - self.window * np.arange(self.windows))
        reached: Array = factors.any(axis=2) @ window_columns // BLOCK
        return reached

    def given(self, factors: Array, arithmetic: Arithmetic) -> Array:
        """The x of a product: f32 [N, K], from factors [N, windows, 2]."""
        return self._scaled(self.unrounded_rows if arithmetic is Arithmetic.Q8_1 else self.rows, factors)

    def probes(self, factors: Array, arithmetic: Arithmetic) -> Array:
        """What the product must round that x to."""
        return self._scaled(to_bf16(self.rows) if arithmetic is Arithmetic.BF16 else self.rows, factors)

    def _scaled(self, bases: Array, factors: Array) -> Array:
        rows = self.by_windows(bases)
        windows = rows[factors.astype(bool).argmax(axis=2), np.arange(self.windows)]
        windows *= factors.sum(axis=2, keepdims=True).astype(np.float32)
        return np.ascontiguousarray(windows.reshape(len(factors), -1)[:, : self.columns])


@dataclass(frozen=True)
class ProbeFactors:
    """Draws the factors of probes: f64 [N, windows, 2], with at most one base to a window."""

    bases: Bases
    largest_size: float  # that any row's terms add up to with either base
    rng: np.random.Generator

    def _values(self, count: int, windows: int) -> Array:
        rng = self.rng
        exponents = rng.integers(*_ORDINARY, count)
        exponents[1::2] = rng.integers(*_EXTREME, count // 2)
        most = _LARGEST_SUM - int(np.frexp(max(self.largest_size, 1.0))[1])
        exponents = np.minimum(rng.permutation(exponents) - self.bases.exponent, most)
        shifts = exponents[:, None] - _FACTOR_BITS - rng.integers(0, 2, (count, windows))
        values: Array = _signs(shifts.shape, rng) * _odd_numbers(_FACTOR_BITS, shifts.shape, rng) * 2.0**shifts
        return values

    def dense(self, count: int, base: int | None = None) -> Array:
        """Probes that reach every column; from both bases, unless one is named."""
        shape = (count, self.bases.windows)
        chosen = self.rng.integers(0, 2, shape) if base is None else np.full(shape, base)
        return np.asarray(self._values(*shape)[:, :, None] * (chosen[:, :, None] == [LARGE_CODES, ALL_CODES]))

    def sparse(self) -> Array:
        """A probe for each window, zero outside it. A long product's rounding bound could hide a dropped block."""
        windows = self.bases.windows
        factors = np.zeros((windows, windows, 2))
        factors[np.arange(windows), np.arange(windows), LARGE_CODES] = self._values(windows, 1)[:, 0]
        return factors


def unrounded(x: Array, rng: np.random.Generator) -> Array:
    """Other activations that q8_1 must round to the same probes, so that a product's own rounding is tested too."""
    blocks = x.reshape(-1, BLOCK)
    sizes = np.abs(blocks)
    largest = sizes.max(axis=1, keepdims=True)
    noise = rng.random(blocks.shape, np.float32) - np.float32(0.5)
    noise *= largest * np.float32(0.9 / 127)
    noise[sizes == largest] = 0
    noise.reshape(-1, 4)[~blocks.reshape(-1, 4).any(axis=1)] = 0  # a stretch of zeros stays exact, as after a ReLU
    return np.asarray(blocks + noise).reshape(x.shape)
