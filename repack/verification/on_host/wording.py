"""Puts what the checker found into words."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from repack.verification.judging import Wrong
from repack.verification.reports import Failure, Sensitivity


class WrongToken(NamedTuple):
    token: int
    place: Wrong


def listed(numbers: Iterable[int]) -> str:
    """Such as "1 to 9, 64"."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)


def in_a_sentence(words: Sequence[str], conjunction: str = "and") -> str:
    """Such as "a, b and c"."""
    return f" {conjunction} ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def shown_batch(wrong: Mapping[int, WrongToken]) -> int:
    """Return the batch size that a failure tells of: the smallest with a wrong weight, or else the smallest."""
    return min(wrong, key=lambda tokens: (wrong[tokens].place.column is None, tokens))


def describe_failure(check: str, wrong: Mapping[int, WrongToken], right: Sequence[int]) -> Failure:
    """`wrong` has the first wrong result of each batch size that had one."""
    tokens = shown_batch(wrong)
    token, shown = wrong[tokens]
    message = f"wrong at N={listed(wrong)}"
    if right:
        message += f" and right at N={listed(right)}"
    what = "gets a wrong result" if shown.column is None else "meets a wrong weight"
    return Failure(
        check,
        f"{message}; token {token} of {tokens} {what}",
        expert=shown.expert,
        row=shown.row,
        column=shown.column,
        expected=shown.expected,
        actual=shown.actual,
        batches=tuple(sorted(wrong)),
    )


def with_place(failure: Failure) -> str:
    column = "" if failure.column is None else f", column {failure.column}"
    values = f"expected {failure.expected:.9g}, got {failure.actual:.9g}"
    return f"{failure.message}: expert {failure.expert}, row {failure.row}{column}: {values}"


def _percent(share: float) -> str:
    """Two digits, rounded up."""
    if not share:
        return "0%"
    decimals = max(0, 1 - math.floor(math.log10(100 * share)))
    return f"{math.ceil(100 * share * 10**decimals) / 10**decimals:.{decimals}f}%"


def describe_sensitivity(sensitivity: Sensitivity, batches: Iterable[int], has_codes: bool) -> str:
    text = f"The results are within the bounds of {sensitivity.precision} arithmetic"
    if has_codes:
        text += ". A weight that is off by one code step would have been found"
    if sensitivity.weights_unresolved:
        text += f", but for {sensitivity.weights_unresolved:,} whose step is too small for that arithmetic"
    text += f". An error of up to {_percent(sensitivity.unseen_error)} of a tensor's largest weight could have passed"
    text += f", or {_percent(sensitivity.unseen_error_at_other_batches)} if only some batch sizes have it"
    return f"{text}. That holds at N={listed(batches)}, for an error that all tokens of a call meet."
