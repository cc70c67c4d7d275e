"""Sums up what ran on a runtime. Nothing here is claimed beyond the trials that were made."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from repack.kernels.ggml.calls import Operation
from repack.verification.on_host.ggml_examiner import Examined
from repack.verification.on_host.wording import listed
from repack.verification.reports import Calls, Overflow, Sensitivity

_MOST_NAMES = 3
_MOST_RUNS = 4  # of successive numbers


def _with_and(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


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
        description += f", and one of each kind {batch_sizes(of_kinds)}"
    if variants:
        description += f". Some also met calls with {_with_and(variants)}"
    backends = tuple(dict.fromkeys(route.backend for route in routes))
    return Calls(backends, tuple(of_all), tuple(of_kinds), variants, description + ".")


def what_would_show(sensitivity: Sensitivity, has_codes: bool) -> str:
    if not has_codes:
        percent = math.ceil(1e4 * sensitivity.unseen_error) / 100
        return f"A weight that is off by over {percent:g}% of its tensor's largest would have been found."
    unresolved = sensitivity.weights_unresolved
    exception = f", but for {unresolved:,} whose step is too small to show" if unresolved else ""
    return f"A weight that is off by one code step would have been found{exception}."


def overflow_warnings(overflows: Sequence[Overflow]) -> Iterator[str]:
    """Yield a warning for each backend, which names the products that overflow first."""
    by_backend = defaultdict(list)
    for overflow in sorted(overflows, key=lambda overflow: overflow.activation):
        by_backend[overflow.backend].append(overflow)
    for backend, found in by_backend.items():
        least: dict[str, Overflow] = {}
        for overflow in found:
            least.setdefault(overflow.tensor, overflow)
        named = [f"{name} from {one.activation:,g}" for name, one in least.items()]
        rest = f", and {len(named) - _MOST_NAMES:,} more" if len(named) > _MOST_NAMES else ""
        yield (
            f"on {backend}, at N={listed({one.tokens for one in found})}, products overflow with activations of this"
            f" size: {', '.join(named[:_MOST_NAMES])}{rest}. Models reach thousands, so if this one writes garbage,"
            " try it on another backend"
        )
