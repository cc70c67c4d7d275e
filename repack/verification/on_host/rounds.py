"""Runs probes through a product, and narrows them where its rounding could hide what is sought.

Only a contract's worst-case bound ever fails a product. The rounding that a product is seen to have decides only
where to look closer. docs/internals/checking-a-product.md gives the reasoning.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from repack.formats.arrays import Array
from repack.kernels.spec import ceil_div
from repack.verification.cases import Case, CaseMaker, joined_cases
from repack.verification.judging import Wrong
from repack.verification.on_host.design import Design, narrower
from repack.verification.on_host.precision import Precision
from repack.verification.on_host.product import BlackBox, Sighting
from repack.verification.on_host.reduction import Reduction
from repack.verification.on_host.table import Results, Table

# An error shows if it is over this many times the largest that was seen. To hide it, the rounding of its own result
# would have to be twice that of any other.
_MARGIN = 3
_FEWEST_RESULTS = 64  # from which the largest error says anything about rounding
NEGLIGIBLE = 2.0**-11  # of one weight's size: an error below this is looked into only if a code step is as small
_VALUES_AT_ONCE = 1 << 19  # activations and results of the calls that are made and judged together
_CHANGED_BY = 16  # how many times smaller all errors of a repeated call must be for its first result to be a fault

Goal = Callable[[Table, Precision], Array | float]  # the relative error that must show, for each of a table's pairs


class WrongResultError(Exception):
    def __init__(self, sighting: Sighting) -> None:
        self.sighting = sighting


@dataclass
class Round:
    """What the covering probes of one width have shown at one batch size."""

    tokens: int
    width: int
    tried: Array  # bool [windows, E]
    goals: Array  # [windows, E]: the relative error that must show in each
    results: int = 0
    noise: float = 0.0  # the largest relative error
    worst: Sighting | None = None  # the result that has it
    worst_could_be_a_step: bool = False
    largest_size: float = 0.0  # of a result's terms together, over the smallest activation
    unseen_error: float = 0.0  # the largest in one weight that rounding could have hidden

    @property
    def unresolved(self) -> Array:
        """Where rounding could hide the goal: bool [windows, E]. For a single column, the contract's bound decides."""
        if self.width == 1:
            return np.zeros_like(self.tried)
        if self.results < _FEWEST_RESULTS:
            return self.tried
        hidden: Array = self.tried & (self.goals <= _MARGIN * self.noise)
        return hidden


class Rounds:
    """The methods raise WrongResultError for a result outside the bound of the kernel's contract."""

    def __init__(self, box: BlackBox, design: Design, cases: CaseMaker) -> None:
        self._box, self._design, self._cases = box, design, cases
        self.met = design.contracts[0]  # the strictest contract that holds so far
        self._explained: dict[int, float] = {}  # for each width, the largest noise that proved to be rounding

    def first(self, table: Table, tokens: int, cases: Iterable[Case], goal: Goal) -> Round:
        """Run cases in which the table's covering probes meet every expert."""
        width = table.probes.width
        everywhere = np.ones((ceil_div(self._design.weights.dims.columns, width), table.wanted.shape[1]), bool)
        return self._round(tokens, width, everywhere, [(table, cases)], goal)

    def narrow(self, last: Round, goal: Goal) -> float:
        """Go on with narrower probes until the goal shows everywhere. Return the error that could still hide."""
        unseen_error = last.unseen_error
        while last.unresolved.any():
            width = narrower(last.width)
            parents = np.arange(0, self._design.weights.dims.columns, width) // last.width
            wanted, tokens = last.unresolved[parents], last.tokens
            tables = self._design.tables(width, wanted)
            work = ((table, self._cases.every_pair(table.wanted, tokens)) for table in tables)
            last = self._round(tokens, width, wanted, work, goal)
            if wanted.all():
                unseen_error = last.unseen_error
        return unseen_error

    def _round(
        self, tokens: int, width: int, tried: Array, work: Iterable[tuple[Table, Iterable[Case]]], goal: Goal
    ) -> Round:
        found, worst_table = Round(tokens, width, tried, goals=np.full(tried.shape, np.inf)), None
        for table, cases in work:
            noise_before = found.noise
            for group in self._groups(cases):
                self._run_group(table, group, found)
            self._note_goals(table, goal, found)
            if found.noise > noise_before:
                worst_table = table
        explained = self._explained.get(width, 0.0)
        matters = found.noise * width > NEGLIGIBLE or found.worst_could_be_a_step
        if found.worst and worst_table and matters and found.noise > 2 * explained:
            self._require_that_it_repeats(worst_table, found.worst, found.noise)
            self._reduce(found.worst)
            explained = self._explained[width] = min(found.noise, self._design.declared.narrow_unit)
        looked_into = max(NEGLIGIBLE / width, 2 * explained, found.noise)
        found.unseen_error = (looked_into + found.noise) * found.largest_size
        return found

    def _note_goals(self, table: Table, goal: Goal, found: Round) -> None:
        pairs = np.flatnonzero(table.probe_of < table.probes.covering)
        windows = table.probes.windows[table.probe_of[pairs], 1] // found.width
        goals = np.broadcast_to(goal(table, self.met), len(table.probe_of))
        np.minimum.at(found.goals, (windows, table.expert_of[pairs]), goals[pairs])
        found.results += len(pairs) * self._design.weights.dims.rows
        found.largest_size = max(found.largest_size, table.largest_size(self.met) / table.probes.smallest)

    def _groups(self, cases: Iterable[Case]) -> Iterator[list[Case]]:
        """Yield runs of cases of one shape, which are made and judged at once because each is small."""
        dims = self._design.weights.dims
        for (rows_of_x, positions), alike in itertools.groupby(cases, lambda case: (len(case.probes), case.positions)):
            length = max(1, _VALUES_AT_ONCE // (rows_of_x * dims.columns + positions * dims.rows))
            while group := list(itertools.islice(alike, length)):
                yield group

    def _run_group(self, table: Table, cases: list[Case], found: Round) -> None:
        xs = table.probes.activations(np.concatenate([case.probes for case in cases]))
        xs *= np.concatenate([case.factors for case in cases])[:, None]
        xs = xs.reshape(len(cases), -1, xs.shape[1])
        results = table.results(joined_cases(cases), self._box.run_each(cases, xs))

        def sighting(place: Wrong) -> Sighting:
            call, position = divmod(place.position, cases[0].positions)
            return Sighting(cases[call], xs[call], place._replace(position=position))

        errors = table.worst_errors(results, self.met)
        doubtful = results.only(~(errors <= self.met.relative_error(1)))  # no sum has a smaller bound than one term
        while wrong := table.first_outside(doubtful, self.met):
            self._loosen(sighting(wrong))
            errors = table.worst_errors(results, self.met)

        errors[table.probe_of[results.pairs] >= table.probes.covering] = 0
        if errors.max(initial=0) > found.noise:
            worst = results.only(errors.argmax(axis=0, keepdims=True))
            row = int(table.relative_errors(worst, self.met).argmax())
            step = table.sums.steps[worst.pairs[0], row] * table.probes.smallest
            found.noise, found.worst = float(errors.max()), sighting(table.describe(worst, 0, row))
            found.worst_could_be_a_step = bool(2 * table.errors(worst)[0, row] > step)

    def _loosen(self, outside: Sighting) -> None:
        """Go on to the next contract, since that result is outside the one that was met so far."""
        contracts = self._design.contracts
        if self.met == contracts[-1]:
            raise WrongResultError(outside)
        self.met = contracts[contracts.index(self.met) + 1]

    def _reduce(self, worst: Sighting) -> None:
        reduction = Reduction(self._box, self._design.weights, worst)
        for attempt in reduction.attempts():
            while not reduction.holds(attempt, self.met):
                self._loosen(attempt.sighting)

    def _require_that_it_repeats(self, table: Table, worst: Sighting, noise: float) -> None:
        """Fail a large error that the same call does not have again, as after a race. No reduction could follow it.

        Another order of the sum changes a result too. But it does not act as if every term were rounded the same way
        twice, while the first order has all its results many times closer.
        """
        if noise > 2 * self._design.declared.narrow_unit:
            again: Results = table.results(worst.case, self._box.run(worst.case, worst.x))
            covering = again.only(table.probe_of[again.pairs] < table.probes.covering)
            if table.worst_errors(covering, self.met).max() * _CHANGED_BY < noise:
                raise WrongResultError(worst)
