"""Checks the rows that a backend looks up in a tensor which it has laid out for products."""

from __future__ import annotations

import math

import numpy as np

from repack.kernels.ggml.calls import Form, Operation
from repack.kernels.ggml.matrix import GgmlMatrix
from repack.kernels.spec import BLOCK
from repack.verification.on_host.routes import Trial, route_of
from repack.verification.on_host.weights import Weights
from repack.verification.reports import Failure

_ROWS = 64
# Of the largest weight of a block: eight roundings to f16, and half the finest code step that any type has.
_TOLERANCE = 2.0**-8
_UNDERFLOW = 2.0**-24


def check_lookup(matrix: GgmlMatrix, weights: Weights, seed: int) -> Trial | None:
    """Look up the first row, the last and some others. Return None if the backend declines, as it may."""
    count, columns = matrix.spec.dims.rows, matrix.spec.dims.columns
    rows = np.array([0, *np.random.default_rng(seed).integers(count, size=_ROWS - 2), count - 1])
    actual = matrix.look_up(rows)
    if actual is None:
        return None
    expected = np.concatenate([weights.decode(slice(row, row + 1), range(columns)) for row in rows])
    block = math.gcd(columns, BLOCK)
    largest = np.abs(expected).reshape(_ROWS, -1, block).max(axis=2).repeat(block, axis=1)
    is_right = np.abs(actual - expected) <= _TOLERANCE * largest + _UNDERFLOW
    trial = Trial(route_of(matrix, matrix.home.device, Form.PLAIN, Operation.GET_ROWS), frozenset([_ROWS]))
    if is_right.all():
        return trial
    at = np.unravel_index(is_right.argmin(), is_right.shape)
    failure = Failure(
        "kernels",
        "a row that is looked up is wrong",
        kernel=trial.route.label,
        expert=0,
        row=int(rows[at[0]]),
        column=int(at[1]),
        expected=float(expected[at]),
        actual=float(actual[at]),
        batches=(_ROWS,),
    )
    return trial._replace(failures=(failure,))
