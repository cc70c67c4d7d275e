"""`check`: the checker, turned on a caller's own function."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from repack.formats.arrays import Array
from repack.formats.errors import InputError, UsageError
from repack.formats.geometry import bank_dims
from repack.formats.layouts import LAYOUTS
from repack.formats.types import TYPES
from repack.model import Tensor, source_rows
from repack.verification.cases import Bank
from repack.verification.on_host.checker import BATCHES, Checker, worst_sensitivity
from repack.verification.on_host.design import Design, OutOfRangeError
from repack.verification.on_host.precision import CONTRACT_NAMES, contracts
from repack.verification.on_host.product import BlackBox
from repack.verification.on_host.weights import Weights, is_checkable
from repack.verification.on_host.wording import describe_sensitivity, listed, with_place
from repack.verification.reports import CheckReport, Failure, Sensitivity

_PICKS = (1, 2, 3, 4, 6, 8, 10, 16)
# Rounding touches weights all over a tensor, or none. A few wrong weights are a fault, whatever contract hides them.
_FEW_WEIGHTS = 0.01


def _counts(given: int | Iterable[int], argument: str, letter: str) -> list[int]:
    values = given.tolist() if isinstance(given, np.ndarray) else given
    counts: list[Any] = list(values) if isinstance(values, Iterable) else [values]
    if not counts or not all(isinstance(count, numbers.Integral) and int(count) > 0 for count in counts):
        advice = f"{argument} must list the values of {letter} that the kernel takes, such as [1, 8]"
        raise UsageError(f"{advice}, not {given!r}")
    return sorted({int(count) for count in counts})


def _weights_of(tensor: Tensor) -> Weights:
    if len(tensor.shape) not in (2, 3) or 0 in tensor.shape:
        raise UsageError(f"tensor {tensor.name!r} has the shape {list(tensor.shape)}; check takes a matrix or a bank")
    kind, dims = TYPES[tensor.type], bank_dims(tensor.shape)
    if not is_checkable(kind):
        raise UsageError(f"tensor {tensor.name!r} is {kind.name}, which has no reference product on the host")
    if not kind.has_whole_rows(tensor.shape):
        raise UsageError(
            f"tensor {tensor.name!r} has rows of {dims.columns} weights, which are no whole {kind.name} blocks"
        )
    return Weights(kind, dims, source_rows(tensor, np.arange(dims.experts * dims.rows)))


def _bank_of(tensor: Tensor, picks: int | Iterable[int] | None, row_per_pick: bool | None) -> Bank | None:
    """Return the calls with a row of activations for each token, or for each pick if the kernel takes only those."""
    if len(tensor.shape) == 2:
        if picks is not None or row_per_pick:
            raise UsageError(f"tensor {tensor.name!r} is a matrix, and picks and row_per_pick are about a bank")
        return None
    experts = tensor.shape[0]
    counts = sorted({min(count, experts) for count in _PICKS}) if picks is None else _counts(picks, "picks", "U")
    if counts[-1] > experts:
        raise UsageError(f"tensor {tensor.name!r} has {experts} experts, so a token cannot pick {counts[-1]}")
    return Bank(experts, counts, bool(row_per_pick))


def _guarded(multiply: Callable[..., Any], rows: int) -> Callable[..., Array]:
    """Return the caller's function as the checker needs it: it may write to its arguments, and return anything."""

    def call(x: Array, *experts: Array) -> Array:
        answer = multiply(x.copy(), *experts)
        shape = [experts[0].size if experts else len(x), rows]
        try:
            y = np.asarray(answer)
        except (TypeError, ValueError) as error:  # such as a pair of results, or an array that is still on the device
            got = f"a {type(answer).__name__} that NumPy cannot read ({error})"
        else:
            if list(y.shape) == shape and y.dtype.kind == "f":
                return y
            got = f"{y.dtype} {list(y.shape)}" if y.ndim else repr(answer)
        raise UsageError(f"multiply must return floats of the shape {shape} for this call, and returned {got}")

    return call


def _takes_a_row_per_pick(box: BlackBox, design: Design, batches: Sequence[int]) -> bool:
    """Try one such call. A kernel that knows only a row for each token raises, or reads only the first N rows."""
    assert box.bank
    tokens = next((size for size in batches if size > 1), 1)
    picks, probes = max(box.bank.picks), design.dense.probes
    routes = np.tile(np.arange(picks, dtype=np.int32), (tokens * picks, 1))  # enough, should it take N from x
    signs = np.where(np.arange(tokens * picks) < tokens, 1, -1).astype(np.float32)[:, None]
    x = probes.activations(np.zeros(tokens * picks, int))
    try:
        with_later_rows_negated = box.multiply(signs * x, routes[:tokens]).copy()
    except Exception:
        return False
    plain = box.multiply(x, routes[:tokens])
    return not np.abs(with_later_rows_negated - plain).max() <= np.abs(plain).max() / 8  # far more than any rounding


def _run_checks(box: BlackBox, design: Design, batches: Sequence[int]) -> Checker:
    checker = Checker(box, design, batches)
    checker.check_weights(each_to_a_step=True)
    checker.check_kernels()
    return checker


def _looser_contract_met(
    box: BlackBox, tensor: Tensor, design: Design, batches: Sequence[int], failure: Failure
) -> str | None:
    if failure.extent and 0 < failure.extent.share < _FEW_WEIGHTS:
        return None
    for name in CONTRACT_NAMES[CONTRACT_NAMES.index(design.declared.name) + 1 :]:
        try:
            looser = _design(tensor, design.weights, name)
        except InputError:
            continue
        if not any(_run_checks(box, looser, sizes).failures for sizes in (failure.batches[:1], batches)):
            return name
    return None


def _design(tensor: Tensor, weights: Weights, precision: str) -> Design:
    rounded_scales = tensor.layout in LAYOUTS and LAYOUTS[tensor.layout].rounds_scales
    try:
        return Design(weights, contracts(precision, weights.kind, rounded_scales))
    except OutOfRangeError as error:
        raise InputError(f"tensor {tensor.name!r} cannot be checked: {error}") from None


def _failed(checker: Checker, box: BlackBox, tensor: Tensor, design: Design, batches: list[int]) -> CheckReport:
    first, *others = checker.failures
    first = checker.with_extent(first)
    assert first.extent
    form = "With a row of activations for each pick, the" if box.bank and box.bank.row_per_pick else "The"
    conclusion = f"{form} product is {with_place(first)}."
    if met := _looser_contract_met(box, tensor, design, batches, first):
        conclusion += (
            f' It meets the looser contract {met}: if it is meant to round so, check it with precision="{met}".'
        )
    else:
        conclusion += f" {first.extent.description}."
    return CheckReport(False, (first, *others), tuple(batches), checker.sensitivity(), conclusion, met)


def _passed(sensitivity: Sensitivity, banks: Sequence[Bank], design: Design, batches: list[int]) -> CheckReport:
    conclusion = describe_sensitivity(sensitivity, batches, design.weights.has_codes)
    if banks:
        forms = " and ".join("for each pick" if bank.row_per_pick else "for each token" for bank in banks)
        conclusion += f" The calls had U={listed(banks[0].picks)}, and a row of activations {forms}."
    if zero_rows := design.survey.zero_rows:
        conclusion += f" {zero_rows:,} of the {design.weights.rows:,} rows are all zeros, and prove nothing."
    return CheckReport(True, (), tuple(batches), sensitivity, conclusion)


def check(
    tensor: Tensor,
    multiply: Callable[..., Any],
    *,
    precision: str = "f32",
    batches: int | Iterable[int] | None = None,
    picks: int | Iterable[int] | None = None,
    row_per_pick: bool | None = None,
) -> CheckReport:
    """Hold any kernel's products against the tensor's weights. A wrong result is no exception: look at `ok`.

    `multiply(x)` takes f32 [N, K] and gives [N, M]; for a bank, `multiply(x, experts)` also takes i32 [N, U] and gives
    [N·U, M]. `precision` is "f16" or "bf16" if scales, weights or sums pass through that format. `batches` and `picks`
    are the values of N and U to use. `row_per_pick` says whether a bank's x is [N·U, K]; by default x is first [N, K],
    and then [N·U, K] too if the kernel takes that.
    """
    if precision not in CONTRACT_NAMES:
        raise UsageError(f"there is no precision {precision!r}; use one of {', '.join(map(repr, CONTRACT_NAMES))}")
    if not isinstance(tensor, Tensor) or not callable(multiply):
        raise UsageError("check takes a repack.Tensor, such as one of repack.open(path).tensors, and then a function")
    sizes = list(BATCHES) if batches is None else _counts(batches, "batches", "N")
    weights = _weights_of(tensor)
    bank, design = _bank_of(tensor, picks, row_per_pick), _design(tensor, weights, precision)

    boxes, sensitivities = [BlackBox(_guarded(multiply, weights.dims.rows), bank)], []
    if bank and row_per_pick is None and _takes_a_row_per_pick(boxes[0], design, sizes):
        boxes.append(BlackBox(boxes[0].multiply, bank._replace(row_per_pick=True)))
    for box in boxes:
        checker = _run_checks(box, design, sizes)
        if checker.failures:
            return _failed(checker, box, tensor, design, sizes)
        sensitivities.append(checker.sensitivity())
    if not design.weights_shown:
        problem = "its weights are all zeros, so a kernel that computes nothing would pass"
        raise InputError(f"tensor {tensor.name!r} cannot be checked: {problem}")
    return _passed(worst_sensitivity(sensitivities), [box.bank for box in boxes if box.bank], design, sizes)
