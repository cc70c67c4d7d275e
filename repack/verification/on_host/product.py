"""A product that repack did not write."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from repack.formats.arrays import Array
from repack.verification.cases import Bank, Case
from repack.verification.judging import Wrong


@dataclass(frozen=True)
class BlackBox:
    """The functions must leave their arguments as they are. Their results need last only until the next call."""

    multiply: Callable[..., Array]  # as DeviceMatrix's
    bank: Bank | None = None
    # The same for several calls of one shape, whose arguments and results are stacked. It may save round trips.
    multiply_each: Callable[[Array, Array | None], Array] | None = None

    def run(self, case: Case, x: Array) -> Array:
        """Return the results, [positions, M]."""
        return self.multiply(x) if case.ids is None else self.multiply(x, case.ids.astype(np.int32))

    def run_each(self, cases: Sequence[Case], xs: Array) -> Array:
        """Return the results of cases of one shape, one after another: [cases·positions, M]."""
        if len(cases) == 1:
            return self.run(cases[0], xs[0])
        if not self.multiply_each:
            return np.concatenate([self.run(case, x).copy() for case, x in zip(cases, xs, strict=True)])
        ids = np.array([case.ids for case in cases], np.int32) if self.bank else None
        y = self.multiply_each(xs, ids)
        return y.reshape(-1, y.shape[-1])


class Sighting(NamedTuple):
    """One result of a call that is wrong, or may be."""

    case: Case
    x: Array
    place: Wrong

    @property
    def token(self) -> int:
        return self.place.position * self.case.tokens // self.case.positions

    @property
    def row_of_x(self) -> int:
        return self.place.position // self.case.picks
