"""Sums up what ran on a runtime. Nothing here is claimed beyond the trials that were made."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Sequence

from repack.kernels.ggml.calls import Operation
from repack.verification.on_host.ggml_examiner import Examined, without_numbers
from repack.verification.on_host.wording import in_a_sentence, listed
from repack.verification.reports import Calls, Overflow, Sensitivity

_MOST_RUNS = 4  # of successive numbers


def batch_sizes(batches: Collection[int]) -> str:
    """Name them all if that is short, and otherwise only their number and range."""
    if listed(batches).count(",") < _MOST_RUNS:
        return f"N={listed(batches)}" if batches else "no common batch size"
    return f"{len(batches)} batch sizes from {min(batches)} to {max(batches)}"


def _batches_met(examined: Examined) -> set[int]:
    """Return the values of N that it met in its usual calls."""
    usual = examined.trials[0].route
    products = (trial for trial in examined.trials if trial.route.operation is not Operation.GET_ROWS)
    return {tokens for trial in products if trial.route.variants == usual.variants for tokens in trial.batches}


def calls_made(examined: Collection[Examined]) -> Calls:
    routes = [trial.route for one in examined for trial in one.trials]
    swept = [one for one in examined if one.is_swept] or examined
    lookups = ["looked-up rows" for route in routes if route.operation is Operation.GET_ROWS]
    of_all, of_kinds = (sorted(set.intersection(*map(_batches_met, some))) for some in (examined, swept))
    variants = tuple(dict.fromkeys([*(variant for route in routes for variant in route.variants), *lookups]))

    description = f"Every tensor that was checked met {batch_sizes(of_all)}"
    if of_kinds != of_all:
        description += f", and the first of each kind met {batch_sizes(of_kinds)}"
    if variants:
        description += f". Some also met calls with {in_a_sentence(variants)}"
    backends = tuple(dict.fromkeys(route.backend for route in routes))
    return Calls(backends, tuple(of_all), tuple(of_kinds), variants, description + ".")


def what_would_show(sensitivity: Sensitivity, has_codes: bool) -> str:
    if not has_codes:
        percent = math.ceil(1e4 * sensitivity.unseen_error) / 100
        return f"A weight that is off by over {percent:g}% of its tensor's largest would have been found."
    unresolved = sensitivity.weights_unresolved
    exception = f", but for {unresolved:,} whose step is too small to show" if unresolved else ""
    return f"A weight that is off by one code step would have been found{exception}."


def _worst_of_each_role(overflows: Sequence[Overflow]) -> str:
    """Such as "from 2,032 in blk.3.ffn_down.weight; from 8,128 in blk.0.attn_q.weight and output.weight"."""
    worst: dict[str, Overflow] = {}
    for overflow in sorted(overflows, key=lambda overflow: overflow.activation):
        worst.setdefault(without_numbers(overflow.tensor), overflow)
    by_size = itertools.groupby(worst.values(), lambda overflow: overflow.activation)
    text = "; ".join(f"from {size:,g} in {in_a_sentence([one.tensor for one in alike])}" for size, alike in by_size)
    others = len({overflow.tensor for overflow in overflows}) - len(worst)
    return f"{text}; and from no smaller size in {others:,} more" if others else text


def overflow_warnings(overflows: Sequence[Overflow]) -> Iterator[str]:
    """Yield a warning for each backend."""
    for backend in dict.fromkeys(overflow.backend for overflow in overflows):
        found = [overflow for overflow in overflows if overflow.backend == backend]
        yield (
            f"on {backend}, at N={listed({one.tokens for one in found})}, large activations overflow:"
            f" {_worst_of_each_role(found)}. Models reach thousands, so if this one writes garbage, run it under"
            " `repack run --check`"
        )
