"""Cases: the batches with which verify calls a product, as probes and the experts that they pick."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from repack.formats.arrays import Array
from repack.kernels.spec import Arithmetic
from repack.verification.probes import LARGE_CODES, ProbeFactors


class Case(NamedTuple):
    factors: Array  # of each row of x
    ids: Array | None  # [N, U]; x has N rows or N·U. None for a plain product

    @property
    def positions(self) -> int:
        return len(self.factors) if self.ids is None else self.ids.size

    @property
    def tokens(self) -> int:
        return len(self.factors if self.ids is None else self.ids)

    @property
    def picks(self) -> int:
        """The positions that share a row of x."""
        return self.positions // len(self.factors)

    @property
    def experts(self) -> Array:
        """Of each position."""
        return np.zeros(self.positions, np.int64) if self.ids is None else self.ids.reshape(-1)

    def in_parts(self, count: int) -> Iterator[Case]:
        """Each is zero but in every count-th window."""
        windows = np.arange(self.factors.shape[1])
        for part in windows[:count]:
            yield self._replace(factors=self.factors * (windows % count == part)[:, None])

    def suited_to(self, arithmetic: Arithmetic) -> Case:
        """For bf16, with each factor cut to a power of two."""
        if arithmetic is not Arithmetic.BF16:
            return self
        return self._replace(factors=np.ldexp(np.sign(self.factors), np.frexp(self.factors)[1] - 1))


class Cases(NamedTuple):
    """Draws cases for one matrix, or if `routed` for a bank of `experts`."""

    factors: ProbeFactors
    experts: int
    routed: bool

    def through_every_expert(self, factors: Array) -> Case:
        if not self.routed:
            return Case(factors, None)
        everyone = np.tile(np.arange(self.experts), (len(factors), 1))
        return Case(factors, self.factors.rng.permuted(everyone, axis=1))

    def one_token(self) -> Case:
        """Every weight counts in it."""
        return self.through_every_expert(self.factors.dense(1, LARGE_CODES))

    def window_by_window(self) -> Case:
        return self.through_every_expert(self.factors.sparse())

    def scattered(self, positions: int) -> Case:
        """A probe for each position, and any expert."""
        ids = self.factors.rng.integers(0, self.experts, (positions, 1)) if self.routed else None
        return Case(self.factors.dense(positions), ids)

    def crowded(self, positions: int) -> Case:
        """One expert gets that many positions: in turn the first, the last and any. A few others may get one."""
        if not self.routed:
            return self.scattered(positions)
        rng = self.factors.rng
        in_turn = [0, self.experts - 1, int(rng.integers(self.experts))]
        crowded = in_turn[positions % len(in_turn)]
        others = rng.permutation(np.delete(np.arange(self.experts), crowded))[: rng.integers(3)]
        ids = rng.permutation(np.concatenate([np.full(positions, crowded), others]))
        return Case(self.factors.dense(len(ids)), ids[:, None])

    def as_a_model_picks(self, tokens: int, picks: int) -> Iterator[Case]:
        """Some experts are popular. x has a row for each token, and then one for each pick."""
        rng = self.factors.rng
        if not self.routed:
            yield self.scattered(tokens * picks)
            return
        popularity = 1 / rng.permutation(np.arange(1, self.experts + 1))
        ids = rng.choice(self.experts, (tokens, picks), p=popularity / popularity.sum())
        yield Case(self.factors.dense(tokens), ids)
        if picks > 1:
            yield Case(self.factors.dense(ids.size), ids)
