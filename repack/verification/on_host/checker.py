"""Takes one product through the checks `weights` and `kernels`."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from repack.formats.arrays import Array
from repack.verification.cases import CaseMaker
from repack.verification.on_host.design import Design
from repack.verification.on_host.extent import find_extent
from repack.verification.on_host.precision import CONTRACT_NAMES, Precision
from repack.verification.on_host.product import BlackBox, Sighting
from repack.verification.on_host.reduction import Reduction
from repack.verification.on_host.rounds import Round, Rounds, WrongResultError
from repack.verification.on_host.table import Table
from repack.verification.on_host.wording import WrongToken, describe_failure, shown_batch
from repack.verification.reports import Failure, Sensitivity

# Kernels change at small sizes and at the edges of their tiles. ggml's CUDA backend chooses among tiles of up to 128
# tokens, and these sizes meet each of them. 512 is llama.cpp's default.
BATCHES = (*range(1, 10), 15, 16, 17, 31, 32, 33, 48, 63, 64, 65, 96, 128, 129, 512, 513)
_EFFICIENT_BATCH = 32
# Shares of one weight's size that must show. The first is for every batch size, and a block that is dropped or misread
# stands far above it. The second stands for a code step in the types that have none, and is that of eight bits.
_COARSE = 1 / 8
_FINE = 1 / 128
_ABOUT_AS_PRECISE = 4  # times the least noise
_MOST_PLACED = 3  # batch sizes of one check at which a wrong weight is sought


@dataclass
class _Findings:
    """Of one check."""

    batches: list[int]
    met: list[Precision] = field(default_factory=list)
    unseen_errors: dict[int, float] = field(default_factory=dict)  # by batch size, as are the next two
    sightings: dict[int, Sighting] = field(default_factory=dict)
    wrong: dict[int, WrongToken] = field(default_factory=dict)


def _coarse_goal(table: Table, precision: Precision) -> float:
    return _COARSE / table.probes.width


class Checker:
    def __init__(self, box: BlackBox, design: Design, batches: Sequence[int] = BATCHES) -> None:
        self._box, self._design, self._batches = box, design, sorted(set(batches))
        self._cases = CaseMaker(box.bank, design.declared.exponents, np.random.default_rng([design.seed, 1]))
        self._findings: dict[str, _Findings] = {}

    @property
    def checks(self) -> tuple[str, ...]:
        return tuple(self._findings)

    @property
    def batches_run(self) -> dict[str, list[int]]:
        return {check: findings.batches for check, findings in self._findings.items()}

    @property
    def failures(self) -> list[Failure]:
        """The first of each check. None of them calls a batch size right at which another check found a fault."""
        wrong = {tokens for findings in self._findings.values() for tokens in findings.wrong}
        return [
            describe_failure(check, findings.wrong, right=sorted(set(findings.batches) - wrong))
            for check, findings in self._findings.items()
            if findings.wrong
        ]

    def check_weights(self, batches: Sequence[int] | None = None, each_to_a_step: bool = False) -> None:
        """Meet every weight at those batch sizes, by default the smallest and the one nearest to 32.

        One of them goes on until a code step shows in every weight, or with `each_to_a_step` all do. That costs little
        where a product rounds in f32, and many calls where it rounds in f16.
        """
        efficient = min(self._batches, key=lambda tokens: abs(tokens - _EFFICIENT_BATCH))
        findings = self._findings["weights"] = _Findings(sorted(set(batches or [self._batches[0], efficient])))
        table, firsts = self._design.dense, {}
        rounds = {tokens: Rounds(self._box, self._design, self._cases) for tokens in findings.batches}
        for tokens in findings.batches:
            with self._noting_faults(findings, tokens):
                cases = self._cases.every_pair(table.wanted, tokens)
                firsts[tokens] = rounds[tokens].first(table, tokens, cases, self._fine_goal)
        chosen = _best_for_code_steps(list(firsts.values())) if firsts else None
        for tokens, first in firsts.items():
            with self._noting_faults(findings, tokens):
                if each_to_a_step or first is chosen:
                    findings.unseen_errors[tokens] = rounds[tokens].narrow(first, self._fine_goal)
                else:
                    first.goals[:] = _coarse_goal(table, self._design.declared)
                    findings.unseen_errors[tokens] = rounds[tokens].narrow(first, _coarse_goal)
        findings.met = [one.met for one in rounds.values()]

    def check_kernels(self) -> None:
        """Meet every weight, and activations as a model has them, at every batch size."""
        findings = self._findings["kernels"] = _Findings(self._batches)
        table, rounds = self._design.mixed, Rounds(self._box, self._design, self._cases)
        for tokens in self._batches:
            with self._noting_faults(findings, tokens):
                cases = self._cases.mixed(table.probes.covering, len(table.probes), tokens)
                first = rounds.first(table, tokens, cases, _coarse_goal)
                findings.unseen_errors[tokens] = rounds.narrow(first, _coarse_goal)
        findings.met = [rounds.met]

    def sensitivity(self) -> Sensitivity:
        """Say what could have passed. It means little after a failure."""
        design, survey = self._design, self._design.survey
        unseen = [error for findings in self._findings.values() for error in findings.unseen_errors.values()]
        met = [precision for findings in self._findings.values() for precision in findings.met]
        within_the_bound = design.least_step.share * survey.largest_size + design.least_step.absolute

        def share(error: float) -> float:
            return max(error, within_the_bound) / survey.largest_weight if survey.largest_weight else 0.0

        return Sensitivity(
            precision=max(met, key=design.contracts.index).name,
            unseen_error=share(min(unseen, default=0.0)),
            unseen_error_at_other_batches=share(max(unseen, default=0.0)),
            weights_unresolved=survey.unresolved,
        )

    def with_extent(self, failure: Failure) -> Failure:
        """Return one of `failures` with the share and the pattern of the wrong weights. It may take some seconds."""
        findings = self._findings[failure.check]
        sighting = findings.sightings[shown_batch(findings.wrong)]
        return dataclasses.replace(failure, extent=find_extent(self._box, self._design, sighting))

    def _fine_goal(self, table: Table, precision: Precision) -> Array | float:
        if self._design.weights.has_codes:
            return table.relative_steps(precision)
        return max(_FINE, self._design.least_step.share) / table.probes.width

    @contextlib.contextmanager
    def _noting_faults(self, findings: _Findings, tokens: int) -> Iterator[None]:
        try:
            yield
        except WrongResultError as error:
            sighting, place = error.sighting, error.sighting.place
            has_a_weight = any(wrong.place.column is not None for wrong in findings.wrong.values())
            if not has_a_weight and len(findings.wrong) < _MOST_PLACED:
                sighting, place = Reduction(self._box, self._design.weights, sighting).place(self._design.declared)
            findings.sightings[tokens], findings.wrong[tokens] = sighting, WrongToken(sighting.token, place)


def _best_for_code_steps(firsts: Sequence[Round]) -> Round:
    """Return a round that is done, or else the largest batch of the most precise, as it needs the fewest calls."""
    least_noise = min(first.noise for first in firsts)
    precise = [first for first in firsts if first.noise <= _ABOUT_AS_PRECISE * least_noise]
    done = [first for first in firsts if not first.unresolved.any()]
    return max(done or precise, key=lambda first: first.tokens)


def worst_sensitivity(
    sensitivities: Sequence[Sensitivity], unresolved: Callable[[list[int]], int] = max
) -> Sensitivity:
    """Join those of several checkers. `unresolved` is `sum` if they had different tensors."""
    return Sensitivity(
        precision=max((one.precision for one in sensitivities), key=CONTRACT_NAMES.index),
        unseen_error=max(one.unseen_error for one in sensitivities),
        unseen_error_at_other_batches=max(one.unseen_error_at_other_batches for one in sensitivities),
        weights_unresolved=unresolved([one.weights_unresolved for one in sensitivities]),
    )
