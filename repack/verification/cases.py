"""A case is one call of a product, as data. Both checkers make theirs here.

A checker has some probes, which are rows of activations whose right results it knows. Each row of a case's x is one of
them, times a sign and a power of two. Those tell the tokens apart, and change no rounding.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from repack.formats.arrays import Array
from repack.kernels.spec import ceil_div

_TOKENS_A_PROBE = 4  # from so many on, one call has room for all probes
_SMALLEST_TILE = 8  # tokens


class Case(NamedTuple):
    probes: Array  # for each row of x, the index of its probe
    factors: Array  # f32, for each row of x; NaN for a token that is there only to disturb the others
    ids: Array | None  # the experts that the tokens pick, [N, U]; x has N rows or N·U. None for a plain product

    @property
    def tokens(self) -> int:
        return len(self.probes if self.ids is None else self.ids)

    @property
    def positions(self) -> int:
        """The rows of the result."""
        return len(self.probes) if self.ids is None else self.ids.size

    @property
    def picks(self) -> int:
        """The positions that share a row of x."""
        return self.positions // len(self.probes)

    @property
    def experts(self) -> Array:
        """The expert of each position."""
        return np.zeros(self.positions, np.int64) if self.ids is None else self.ids.reshape(-1)

    @property
    def is_sound(self) -> Array:
        """Mark the results that count, as bool [positions, 1]: all but those of a token whose factor is NaN."""
        return ~np.isnan(self.factors).repeat(self.picks)[:, None]

    def activations(self, rows_of: Callable[[Array], Array]) -> Array:
        """Return x. `rows_of` gives a new f32 array with the rows of some probes."""
        x = rows_of(self.probes)
        x *= self.factors[:, None]
        return x

    def first(self, tokens: int) -> Case:
        """Return the case of its first tokens, whose x and ids are the start of its own."""
        rows = tokens * len(self.probes) // self.tokens
        return Case(self.probes[:rows], self.factors[:rows], None if self.ids is None else self.ids[:tokens])


def joined_cases(cases: Sequence[Case]) -> Case:
    """Return one case with the positions of all, in order, to judge their results at once."""
    picks = np.repeat([case.picks for case in cases], [len(case.probes) for case in cases])
    probes = np.concatenate([case.probes for case in cases]).repeat(picks)
    factors = np.concatenate([case.factors for case in cases]).repeat(picks)
    return Case(probes, factors, np.concatenate([case.experts for case in cases])[:, None])


class Bank(NamedTuple):
    """The calls that the product of a bank of experts takes."""

    experts: int
    picks: Sequence[int] = (1,)  # how many experts a token may meet
    row_per_pick: bool = False  # whether x has a row for each pick, and not one for each token


class CaseMaker:
    """Makes cases for a bank, or without one for a plain matrix. `exponents` are those of the factors."""

    def __init__(self, bank: Bank | None, exponents: Sequence[int], rng: np.random.Generator) -> None:
        self._is_routed, self._bank, self._rng = bank is not None, bank or Bank(experts=1), rng
        self._factors = np.outer([-1, 1], 2.0 ** np.array(exponents)).astype(np.float32).reshape(-1)

    def case(self, probes: Array, ids: Array) -> Case:
        """Give each token of `ids` its probe. A plain matrix ignores the ids."""
        if self._bank.row_per_pick:
            probes = probes.repeat(ids.shape[1])
        factors = self._factors[self._rng.integers(len(self._factors), size=len(probes))]
        return Case(probes, factors, ids if self._is_routed else None)

    def _in_turn(self, probes: Sequence[int] | Array, count: int) -> Array:
        """Return that many of the probes, so that equal ones lie as far apart as they can."""
        return np.resize(self._rng.permutation(probes), count)

    def _shuffled_experts(self, tokens: int) -> Array:
        return self._rng.permuted(np.tile(np.arange(self._bank.experts), (tokens, 1)), axis=1)

    def through_every_expert(self, probes: Sequence[int]) -> Case:
        """Each probe is one token, which picks all experts."""
        return self.case(np.array(probes), self._shuffled_experts(len(probes)))

    def scattered(self, probes: Sequence[int], tokens: int) -> Case:
        """Each token picks any one expert."""
        return self.case(self._in_turn(probes, tokens), self._rng.integers(self._bank.experts, size=(tokens, 1)))

    def crowded(self, probes: Sequence[int], tokens: int, expert: int, others: int = 0) -> Case:
        """That many tokens pick one expert. Before them come up to `others` tokens that each pick another."""
        other_experts = self._rng.permutation(np.delete(np.arange(self._bank.experts), expert))[:others]
        ids = np.concatenate([other_experts, np.full(tokens, expert)])
        return self.case(self._in_turn(probes, len(ids)), ids[:, None])

    def like_a_model(self, probes: Sequence[int], tokens: int, picks: int) -> Iterator[Case]:
        """Some experts are popular. x has a row for each token, and then one for each pick."""
        if not self._is_routed:
            yield self.scattered(probes, tokens * picks)
            return
        popularity = 1 / self._rng.permutation(np.arange(1, self._bank.experts + 1))
        ids = self._rng.choice(self._bank.experts, (tokens, picks), p=popularity / popularity.sum())
        yield self.case(self._in_turn(probes, tokens), ids)
        if picks > 1:
            yield self.case(self._in_turn(probes, ids.size), ids.reshape(-1, 1))._replace(ids=ids)

    def every_pair(self, wanted: Array, tokens: int) -> Iterator[Case]:
        """Cases of that many tokens, in which each probe meets the experts that `wanted` marks: bool [probes, E]."""
        experts, picks = self._bank.experts, max(self._bank.picks)
        probes = np.flatnonzero(wanted.any(axis=1))
        wanted_first = np.argsort(self._rng.random((len(probes), experts)) - wanted[probes], axis=1)
        # Each probe takes as many tokens as its experts need, and each of those the next few of its ranking.
        counts = -(-wanted[probes].sum(axis=1) // picks)
        owners = np.arange(len(probes)).repeat(counts)
        turn_of_owner = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
        routes = wanted_first[owners[:, None], (picks * turn_of_owner[:, None] + np.arange(picks)) % experts]
        for chosen in self._in_turn(np.arange(len(routes)), ceil_div(len(routes), tokens) * tokens).reshape(-1, tokens):
            yield self.case(probes[owners[chosen]], routes[chosen])

    def _skewed_routes(self, tokens: int, picks: int, all_pick_one: bool) -> Array:
        """A few experts take most tokens, and some none."""
        popularity = self._rng.permutation(self._bank.experts).astype(np.float64)
        if all_pick_one:
            popularity[popularity.argmin()] = -np.inf
        routes = np.argsort(popularity + self._rng.exponential(picks, (tokens, len(popularity))), axis=1)[:, :picks]
        return self._rng.permuted(routes, axis=1)

    def mixed(self, covering: int, probes: int, tokens: int) -> Iterator[Case]:
        """Cases with every probe and every number of picks. The first `covering` probes meet every token and expert.

        A large batch is dear, so one call has the covering probes at the edges of all tiles and the others in between.
        """
        all_picks, everywhere = self._bank.picks, np.ones((covering, self._bank.experts), bool)
        is_large = tokens >= _TOKENS_A_PROBE * probes
        if self._is_routed or not is_large:
            yield from self.every_pair(everywhere, tokens)
        if is_large:
            inner = np.flatnonzero(np.isin(np.arange(tokens - 1) % _SMALLEST_TILE, range(1, _SMALLEST_TILE - 1)))
            for turn, picks in enumerate(reversed(all_picks)):
                chosen = np.empty(tokens, np.int64)
                has_other = np.isin(np.arange(tokens), self._rng.choice(inner, probes - covering, replace=False))
                chosen[has_other] = np.arange(covering, probes)
                chosen[~has_other] = self._in_turn(range(covering), tokens - (probes - covering))
                yield self.case(chosen, self._skewed_routes(tokens, picks, all_pick_one=turn == 0))
            return
        if self._is_routed:
            crowded = self._skewed_routes(tokens, max(all_picks), all_pick_one=True)
            yield self.case(self._in_turn(range(covering), tokens), crowded)
        calls = max(len(all_picks), ceil_div(probes - covering, tokens))
        turns = self._in_turn(range(covering, probes), calls * tokens).reshape(calls, tokens)
        for chosen, picks in zip(turns, itertools.cycle(all_picks)):
            yield self.case(chosen, self._skewed_routes(tokens, picks, all_pick_one=False))
