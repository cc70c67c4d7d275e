"""Random calls of the library, with their right answers from f64 NumPy. It uses none of the verifier's probes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import repack
from repack.formats.arrays import Array
from repack.kernels.spec import Arithmetic

_BLOCK = 32
_ROUNDING = 2.0**-24  # of one operation in f32
_FLUSHED = 2.0**-110  # a device may take f32 subnormals for zero
_MOST_WORK = 12_000_000  # multiply-adds of a case
_MOST_ACTIVATIONS = 1_200_000
_BATCH_RANGES = [(1, 1), (2, 8), (9, 31), (32, 70), (71, 300), (301, 1500)]
_ROUND_BATCHES = [16, 32, 64, 128, 256, 512, 1024]
_HUGE_BATCHES = (2000, 4600)


class Weights(NamedTuple):
    exact: Array
    in_bf16: Array


@dataclass(frozen=True)
class Case:
    """A call of one of a DeviceMatrix's methods."""

    tensor: str
    description: str
    method: str
    arguments: Mapping[str, Any]
    expected: Array
    tolerance: Array  # for each element

    def error(self, matrix: repack.DeviceMatrix) -> str | None:
        actual = getattr(matrix, self.method)(**self.arguments)
        with np.errstate(all="ignore"):
            wrong = ~(np.abs(actual - self.expected) <= self.tolerance)  # so that a NaN is wrong
        if not wrong.any():
            return None
        at = tuple(int(index) for index in np.unravel_index(wrong.argmax(), wrong.shape))
        return (
            f"{self.tensor} {list(matrix.shape)}, {self.description}: {wrong.sum()} of {wrong.size} wrong;"
            f" {list(at)} is {actual[at]:.8g}, not {self.expected[at]:.8g} ± {self.tolerance[at]:.2g}"
        )


def _in_blocks(values: Array) -> Array:
    return values.reshape(*values.shape[:-1], -1, _BLOCK)


def _in_steps(x: Array) -> tuple[Array, Array]:
    """Each value in units of its block's q8_1 scale, and those scales."""
    blocks = _in_blocks(x.astype(np.float64))
    scales = np.abs(blocks).max(axis=-1, keepdims=True) / 127
    return blocks / np.where(scales > 0, scales, 1), scales


def _activations(rng: np.random.Generator, rows: int, columns: int) -> tuple[Array, Array]:
    """f32 rows, each of its own distribution and size; and the same as q8_1 holds them."""
    x = rng.standard_normal((rows, columns), np.float32)
    chance = rng.random(x.shape, np.float32)
    styles = [
        lambda x, chance: x,
        lambda x, chance: 2 * chance - 1,
        lambda x, chance: np.maximum(x, 0),
        lambda x, chance: -np.abs(x) - 2,
        lambda x, chance: np.where(chance < 0.02, 60 * x, x),  # outliers
        lambda x, chance: np.where(chance < 0.03, x, 0),  # many blocks are all zero
        lambda x, chance: x**5,
        lambda x, chance: np.sign(x),
    ]
    style_of_row = rng.integers(len(styles), size=rows)
    for index, style in enumerate(styles):
        these = style_of_row == index
        x[these] = style(x[these], chance[these])
    decades = np.where(rng.random(rows) < 0.6, rng.uniform(-2, 2, rows), rng.uniform(-12, 8, rows))
    x *= 10.0 ** decades[:, None]
    x[1:][rng.random(rows - 1) < 0.02] = 0

    # A device's division may be a little off, so a value near a tie has no one right code. It is moved onto a code.
    steps, scales = _in_steps(x)
    codes = np.rint(steps)
    rounded = (codes * scales).reshape(x.shape)
    near_tie = (np.abs(steps - codes) > 0.499).reshape(x.shape)
    x[near_tie] = rounded[near_tie]
    return x, rounded


def _in_bf16(x: Array) -> Array:
    bits = x.view(np.uint32)
    rounded: Array = ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
    return rounded


def _expert_ids(rng: np.random.Generator, experts: int, tokens: int, picks: int) -> Array:
    """A token's picks differ. Experts are about as popular as each other, or a few take nearly all."""
    popularity = rng.choice([0, 1, 6]) * rng.standard_normal(experts)
    return np.argsort(popularity + rng.gumbel(size=(tokens, experts)), axis=1)[:, -picks:]


def _product(weights: Array, x: Array, ids: Array, in_tensor_cores: bool) -> tuple[Array, Array]:
    """Row p of x times expert ids[p], and the error that f32 arithmetic may have in each element."""
    bank = weights.reshape(-1, *weights.shape[-2:])
    result, size = np.empty((2, len(x), bank.shape[1]))
    x_sizes = np.abs(_in_blocks(x)).sum(axis=-1, dtype=np.float64)
    for expert in np.unique(ids):
        these, matrix = ids == expert, bank[expert].astype(np.float64)
        result[these] = x[these] @ matrix.T
        # By a block's largest weight, since a kernel may add scale·code and the minimum apart, and they can cancel.
        size[these] = x_sizes[these] @ np.abs(_in_blocks(matrix)).max(axis=-1).T
    roundings = 16 + 4 * math.sqrt(x_sizes.shape[1])
    if in_tensor_cores:  # two mma to a block, which round toward zero, so that their errors do not cancel
        roundings = 16 + 4 * x_sizes.shape[1]
    return result, roundings * _ROUNDING * size + _FLUSHED * (1 + x_sizes.sum(axis=1, keepdims=True))


def _batch_sizes(rng: np.random.Generator, weights: Array) -> list[int]:
    rows, columns = weights.shape[-2:]
    most = min(_MOST_WORK // (rows * columns), _MOST_ACTIVATIONS // columns)
    sizes = [int(rng.integers(low, min(high, most) + 1)) for low, high in _BATCH_RANGES if low <= most]
    sizes.append(int(rng.choice([size for size in _ROUND_BATCHES if size <= most])))
    if most >= _HUGE_BATCHES[0]:
        sizes.append(int(rng.integers(*_HUGE_BATCHES)))
    return sizes


def _product_cases(
    rng: np.random.Generator, name: str, weights: Weights, positions: int, kernels: Mapping[str, Arithmetic]
) -> Iterator[Case]:
    bank = weights.exact.reshape(-1, *weights.exact.shape[-2:])
    if weights.exact.ndim == 2:
        ids, rows_of_x, description = None, positions, f"N={positions}"
    else:
        picks = int(rng.integers(1, min(8, len(bank), positions) + 1))
        ids = _expert_ids(rng, len(bank), positions // picks, picks)
        positions, rows_of_x = ids.size, int(rng.choice([len(ids), ids.size]))
        description = f"N={len(ids)}, U={picks}, {rows_of_x} rows of x"
    x, rounded = _activations(rng, rows_of_x, bank.shape[-1])
    flat_ids = np.zeros(positions, int) if ids is None else ids.reshape(-1)
    operands = {
        Arithmetic.F32: (bank, x),
        Arithmetic.Q8_1: (bank, rounded),
        Arithmetic.BF16: (weights.in_bf16, _in_bf16(x)),
    }
    answers = {
        arithmetic: _product(
            w, np.repeat(rows, positions // rows_of_x, axis=0), flat_ids, arithmetic is Arithmetic.BF16
        )
        for arithmetic, (w, rows) in operands.items()
        if arithmetic in kernels.values()
    }
    for kernel, arithmetic in kernels.items():
        arguments = {"x": x, "experts": ids, "kernel": kernel}
        yield Case(name, f"{kernel}, {description}", "multiply", arguments, *answers[arithmetic])


def _dequantize_cases(rng: np.random.Generator, name: str, weights: Array) -> Iterator[Case]:
    flat = weights.reshape(-1, weights.shape[-1])
    largest = np.abs(_in_blocks(flat)).max(axis=-1)
    tolerance = 4 * _ROUNDING * np.repeat(largest, _BLOCK, axis=1) + _FLUSHED
    counts = [1, int(rng.integers(2, 40)), int(rng.integers(1, _MOST_ACTIVATIONS // 2 // flat.shape[1]))]
    for rows in [*(rng.integers(len(flat), size=count) for count in counts), np.arange(len(flat))]:
        yield Case(name, f"dequantize, {len(rows)} rows", "dequantize", {"rows": rows}, flat[rows], tolerance[rows])


def draw_cases(
    rng: np.random.Generator, tensors: Mapping[str, Weights], kernels: Mapping[str, Mapping[str, Arithmetic]]
) -> list[Case]:
    """Small ones come first, since most mutants fail at once. `kernels` is by tensor."""
    cases: list[Case] = []
    for name, weights in tensors.items():
        cases += _dequantize_cases(rng, name, weights.exact)
        sizes = _batch_sizes(rng, weights.exact)
        if name == "twin":  # so that plain matrices meet thousands of tokens too
            sizes.append(int(rng.integers(*_HUGE_BATCHES)))
        for positions in sizes:
            cases += _product_cases(rng, name, weights, positions, kernels[name])
    return sorted(cases, key=lambda case: case.expected.size * tensors[case.tensor].exact.shape[-1])
