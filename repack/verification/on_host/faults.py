"""Groups a runtime's failures by their cause, and says how llama.cpp can keep running in spite of each."""

from __future__ import annotations

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from repack.kernels.ggml.calls import Form, Operation, TensorSpec, Where
from repack.kernels.ggml.matrix import Memory
from repack.verification.on_host.ggml_examiner import Examined, kind_of
from repack.verification.on_host.routes import Route, Trial
from repack.verification.on_host.verdict import batch_sizes
from repack.verification.on_host.wording import in_a_sentence, listed
from repack.verification.reports import Extent, Failure, Fault

_LEAST_OFFLOADED = 32  # tokens, from which a GPU takes the products of the host's weights
_IN_A_LAYER = re.compile(r"blk\.(\d+)\.(.*)")


def _where_it_starts(extent: Extent) -> list[int | None]:
    """Along each axis that kernels cut into tiles. After a race, only that much of a pattern repeats."""
    axes = extent.tokens, extent.rows, extent.columns
    return [indices.runs[0][0] if indices and indices.runs else None for indices in axes]


def _may_be_one_pattern(first: Extent | None, second: Extent | None) -> bool:
    """An extent without wrong weights, as a race may leave, contradicts no other."""
    if not (first and second):
        return False
    return not (first.share and second.share) or _where_it_starts(first) == _where_it_starts(second)


def _how_much_it_says(failure: Failure) -> tuple[bool, ...]:
    extent = failure.extent
    return extent is not None, bool(extent and extent.share), failure.column is not None


@dataclass
class Cause:
    """The trials that failed alike, with no N that is wrong in one and right in another."""

    route: Route  # of the first. Those of the others differ at most in their types
    trials: dict[str, Trial] = field(default_factory=dict)  # by tensor

    @property
    def types(self) -> list[str]:
        return list(dict.fromkeys(trial.route.type for trial in self.trials.values()))

    @property
    def wrong(self) -> set[int]:
        return {tokens for trial in self.trials.values() for tokens in trial.wrong}

    @property
    def right(self) -> set[int]:
        return {tokens for trial in self.trials.values() for tokens in trial.right}

    def explains(self, trial: Trial) -> bool:
        return trial.route == self.route and not (trial.wrong & self.right or trial.right & self.wrong)

    def is_like(self, other: Cause) -> bool:
        """Whether the other is the same fault in another type, as when one template makes the kernels of both."""
        has_same_calls = other.route._replace(type=self.route.type) == self.route and other.wrong == self.wrong
        return has_same_calls and _may_be_one_pattern(self.example()[1].extent, other.example()[1].extent)

    def example(self) -> tuple[str, Failure]:
        """Return the tensor and the failure that say the most."""
        failures = [(name, failure) for name, trial in self.trials.items() for failure in trial.failures]
        return max(failures, key=lambda pair: _how_much_it_says(pair[1]))


def _causes_in_each_type(examined: Mapping[str, Examined]) -> list[Cause]:
    causes: list[Cause] = []
    for name, found in examined.items():
        for trial in (trial for trial in found.trials if trial.failures):
            cause = next((cause for cause in causes if cause.explains(trial)), None)
            if not cause:
                cause = Cause(trial.route)
                causes.append(cause)
            cause.trials[name] = trial
    return causes


def causes_of(examined: Mapping[str, Examined]) -> list[Cause]:
    causes: list[Cause] = []
    for cause in _causes_in_each_type(examined):
        if alike := next(filter(cause.is_like, causes), None):
            alike.trials |= cause.trials
        else:
            causes.append(cause)
    return causes


def _suspects(cause: Cause, examined: Mapping[str, Examined], specs: Mapping[str, TensorSpec]) -> list[str]:
    """Return the tensors of the same kinds that did not meet all the calls which fail, and so may fail as well."""
    kinds, wrong = {kind_of(specs[name]) for name in cause.trials}, cause.wrong
    routes = {trial.route for trial in cause.trials.values()}

    def is_cleared(name: str) -> bool:
        trials = examined[name].trials if name in examined else []
        return any(trial.route in routes and wrong <= trial.right for trial in trials)

    others = (name for name, spec in specs.items() if name not in cause.trials and kind_of(spec) in kinds)
    return [name for name in others if not is_cleared(name)]


def _layers_by_role(names: Iterable[str]) -> dict[str, list[str]]:
    layers = defaultdict(list)
    for found in filter(None, map(_IN_A_LAYER.fullmatch, names)):
        layers[found[2]].append(found[1])
    return layers


def pattern_for(names: Sequence[str], all_names: Iterable[str]) -> str:
    """Return a short regular expression that matches these tensors of a model, and no others."""
    all_layers, roles_by_layers = _layers_by_role(all_names), defaultdict(list)
    for role, layers in _layers_by_role(names).items():
        is_in_all = len(layers) == len(all_layers[role]) > 1
        roles_by_layers[r"\d+" if is_in_all else _any_of(sorted(layers, key=int))].append(re.escape(role))
    patterns = [rf"blk\.{layers}\.{_any_of(roles)}" for layers, roles in roles_by_layers.items()]
    patterns += [re.escape(name) for name in names if not _IN_A_LAYER.fullmatch(name)]
    return f"^{_any_of(patterns)}$"


def _any_of(patterns: Sequence[str]) -> str:
    return patterns[0] if len(patterns) == 1 else f"({'|'.join(patterns)})"


def way_around(route: Route, names: Sequence[str], all_names: Iterable[str], most_tokens: int) -> str | None:
    """Say how llama.cpp can keep those tensors off a route, unless that is the CPU's plain one."""
    if route.where is Where.COPIED_FOR_A_CALL:
        return "run llama.cpp with --no-op-offload, or with all layers on the device"
    if route.home.memory is Memory.DEVICE:
        stays_there = " --no-op-offload" if most_tokens >= _LEAST_OFFLOADED else ""
        return f"run llama.cpp with -ot {shlex.quote(pattern_for(names, all_names) + '=CPU')}{stays_there}"
    if route.home.memory is Memory.REPACKED:  # -ot would choose this buffer type again
        return "run llama.cpp with --no-repack"
    return None


def _remedy_on_the_host(cause: Cause, examined: Mapping[str, Examined]) -> str:
    """A smaller batch must also avoid the other faults of these tensors."""
    route = cause.route
    least_wrong = min(tokens for name in cause.trials for trial in examined[name].trials for tokens in trial.wrong)
    if route.form in (Form.THREE_AXES, Form.FOUR_AXES):
        return "run llama.cpp with one sequence, as -np 1 does"
    if least_wrong > 1 and route.operation is not Operation.GET_ROWS:
        below = [tokens for tokens in cause.right if tokens < least_wrong]
        if below or route.is_helper:
            return f"run llama.cpp with -ub {max(below, default=least_wrong - 1)}"
    return f"use another build, or a quantisation in which these tensors are not {in_a_sentence(cause.types, 'or')}"


def _description(cause: Cause) -> str:
    route, wrong, right = cause.route, cause.wrong, cause.right
    variants = f" with {' and '.join(route.variants)}" if route.variants else ""
    product = f"{route.operation.name} of {in_a_sentence(cause.types)} in {route.home.buffer_type}"
    text = f"{route.backend} gets {product} wrong{variants}"
    if route.operation is Operation.GET_ROWS:
        return text
    if not right and len(wrong) > 1:
        text += f" at every N that it was given, from {min(wrong)} to {max(wrong)}"
    else:
        text += f" at N={listed(wrong)}" + (f", and right at {batch_sizes(right)}" if right else "")
    overruns = any(trial.overruns for trial in cause.trials.values())
    return f"{text}. It writes past the end of its result" if overruns else text


def describe_cause(cause: Cause, examined: Mapping[str, Examined], specs: Mapping[str, TensorSpec]) -> Fault:
    """`specs` has all tensors that the model multiplies by."""
    route, suspects = cause.route, _suspects(cause, examined, specs)
    example_tensor, example = cause.example()
    remedy = way_around(route, [*cause.trials, *suspects], specs, max(cause.wrong))
    return Fault(
        backend=route.backend,
        buffer_type=route.home.buffer_type,
        types=tuple(cause.types),
        operation=route.operation.name,
        variants=route.variants,
        batches=tuple(sorted(cause.wrong)),
        right_batches=tuple(sorted(cause.right)),
        tensors=(example_tensor, *(name for name in cause.trials if name != example_tensor)),
        suspects=tuple(suspects),
        example=example,
        description=_description(cause),
        remedy=remedy or _remedy_on_the_host(cause, examined),
    )
