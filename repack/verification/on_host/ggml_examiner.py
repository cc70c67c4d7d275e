"""Takes a tensor through the checker, on every route that llama.cpp would send it along with one device."""

from __future__ import annotations

import dataclasses
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from repack.kernels.ggml.calls import Form, LeastPrecision, TensorSpec, Where
from repack.kernels.ggml.device import DeclinedError, GgmlDevice
from repack.kernels.ggml.matrix import GgmlMatrix
from repack.verification.cases import Bank
from repack.verification.on_host.checker import BATCHES, Checker
from repack.verification.on_host.design import Design
from repack.verification.on_host.lookups import check_lookup
from repack.verification.on_host.model_file import Contents
from repack.verification.on_host.overflow import find_overflow
from repack.verification.on_host.precision import BF16, F16, Precision, contracts
from repack.verification.on_host.product import BlackBox
from repack.verification.on_host.routes import Route, Trial, route_of
from repack.verification.on_host.weights import Weights
from repack.verification.on_host.wording import listed
from repack.verification.reports import Failure, Overflow, Sensitivity

_PROMPT = 32  # tokens; from here on, backends turn to their kernels for prompts


def kind_of(spec: TensorSpec) -> Hashable:
    """Backends choose by all that a spec holds, but for the number of a layer."""
    return spec._replace(name=re.sub(r"\d+", "", spec.name))


class Specimen(NamedTuple):
    """A tensor, with all of the host's work on it that needs no backend."""

    spec: TensorSpec
    contents: Contents
    design: Design


def _contracts(spec: TensorSpec) -> list[Precision]:
    """A backend may compute in f16, and where the graph asks for bf16's range, also with bf16's few digits."""
    usual = contracts(F16.name, spec.type)
    if spec.accumulator is not LeastPrecision.BF16:
        return usual
    return [*usual, dataclasses.replace(usual[-1], name=BF16.name, narrow_unit=BF16.narrow_unit)]


def prepare_specimen(spec: TensorSpec, contents: Contents, seed: int = 0) -> Specimen:
    weights = Weights(spec.type, spec.dims, contents.blocks)
    return Specimen(spec, contents, Design(weights, _contracts(spec), seed))


@dataclass
class Examined:
    buffer_type: str
    took_planes: bool
    is_swept: bool  # it has stood for its kind, at every batch size
    checks: set[str] = field(default_factory=set)
    trials: list[Trial] = field(default_factory=list)
    sensitivities: list[Sensitivity] = field(default_factory=list)
    overflows: list[Overflow] = field(default_factory=list)

    @property
    def failures(self) -> list[Failure]:
        return [failure for trial in self.trials for failure in trial.failures]


def _black_box(matrix: GgmlMatrix, form: Form) -> BlackBox:
    spec, bank = matrix.spec, None
    if spec.picks or spec.is_stack:
        bank = Bank(spec.dims.experts, [spec.results_per_token], spec.row_per_pick or spec.is_stack)
    return BlackBox(partial(matrix.multiply, form=form), bank, partial(matrix.multiply_each, form=form))


def _overrun(matrix: GgmlMatrix, form: Form, batches: Sequence[int]) -> Failure | None:
    overruns = {tokens: nbytes for tokens in batches if (nbytes := matrix.overruns.get((form, tokens)))}
    if not overruns:
        return None
    message = f"at N={listed(overruns)} it writes up to {max(overruns.values()):,} bytes past the end of its result"
    return Failure("kernels", message, batches=tuple(overruns))


class GgmlExaminer:
    """Every tensor has its weights checked on each backend. The first of a kind also meets all other calls.

    Unless it `diagnoses`, it looks neither for the extent of a fault nor for overflows.
    """

    def __init__(self, device: GgmlDevice, batches: Sequence[int] = (), diagnoses: bool = False) -> None:
        self._device, self._batches, self._diagnoses = device, sorted(set(batches or BATCHES)), diagnoses
        self._swept: set[Hashable] = set()
        self._backends: dict[Hashable, dict[str, list[int]]] = {}
        self._overflowing: dict[Hashable, list[int]] = {}
        self._explained: set[Route] = set()
        self.warnings: dict[str, None] = {}

    def examine(self, specimen: Specimen, where: Where = Where.ON_DEVICE) -> Examined:
        spec, kind = specimen.spec, kind_of(specimen.spec)
        matrix = self._load(specimen, where)
        usual_form, *other_forms = spec.forms
        if not self._batches_by_backend(matrix, usual_form):
            raise DeclinedError(f"the backend declines this product at N={listed(self._batches)}")
        examined = Examined(matrix.home.buffer_type, matrix.took_planes, is_swept=kind not in self._swept)
        self._try_form(matrix, specimen, usual_form, examined)
        if self._diagnoses and not examined.failures:
            examined.overflows += self._find_overflows(matrix, specimen, examined.is_swept)
        if not examined.is_swept:
            return examined
        if specimen.design.is_typical:
            self._swept.add(kind)
        if spec.is_looked_up and (lookup := check_lookup(matrix, specimen.design.weights, specimen.design.seed)):
            examined.trials.append(lookup)
        for form in other_forms:
            if not examined.failures:  # or they would only show the same fault again
                self._try_form(matrix, specimen, form, examined)
        if where is Where.ON_DEVICE and not examined.failures:
            self._try_offloading(specimen, examined)
        return examined

    def _load(self, specimen: Specimen, where: Where) -> GgmlMatrix:
        return self._device.load(specimen.spec, specimen.contents.blocks, stored=specimen.contents.stored, where=where)

    def _try_offloading(self, specimen: Specimen, examined: Examined) -> None:
        """A layer that stays on the host is copied to the device for each prompt, from the GGUF's blocks."""
        try:
            matrix = self._device.load(specimen.spec, specimen.contents.blocks, where=Where.COPIED_FOR_A_CALL)
        except DeclinedError:
            return
        self._try_form(matrix, specimen, specimen.spec.forms[0], examined)

    def _batches_by_backend(self, matrix: GgmlMatrix, form: Form) -> dict[str, list[int]]:
        key = kind_of(matrix.spec), matrix.where, form
        if key not in self._backends:
            by_backend = defaultdict(list)
            for tokens in filter(form.sequences, self._batches):
                by_backend[matrix.backend_for(tokens, form)].append(tokens)
            declined = by_backend.pop(None, [])
            if declined and matrix.where is not Where.COPIED_FOR_A_CALL:
                calls = f"N={listed(declined)}" + (f" with {form.value}" if form.value else "")
                self.warnings[f"{matrix.label} was not checked at {calls}, which the backend declines"] = None
            self._backends[key] = {backend: batches for backend, batches in by_backend.items() if backend}
        return self._backends[key]

    def _try_form(self, matrix: GgmlMatrix, specimen: Specimen, form: Form, examined: Examined) -> None:
        for backend, batches in self._batches_by_backend(matrix, form).items():
            route, checker = (
                route_of(matrix, backend, form),
                Checker(_black_box(matrix, form), specimen.design, batches),
            )
            checker.check_weights()
            if examined.is_swept:
                checker.check_kernels()
            failures = list(checker.failures)
            if failures and self._diagnoses and route not in self._explained:
                self._explained.add(route)
                failures[0] = checker.with_extent(failures[0])
            failures += filter(None, [_overrun(matrix, form, batches)])
            ran = frozenset(tokens for of_check in checker.batches_run.values() for tokens in of_check)
            named = (dataclasses.replace(failure, kernel=route.label) for failure in failures)
            examined.trials.append(Trial(route, ran, tuple(named)))
            examined.checks.update(checker.checks)
            examined.sensitivities.append(checker.sensitivity())

    def _find_overflows(self, matrix: GgmlMatrix, specimen: Specimen, is_swept: bool) -> list[Overflow]:
        """Try a kind's first tensor with one token, a prompt and the most; and the others where that overflowed."""
        form, kind = specimen.spec.forms[0], kind_of(specimen.spec)
        by_backend = self._batches_by_backend(matrix, form)
        backend_at = {tokens: backend for backend, batches in by_backend.items() for tokens in batches}
        prompt = min(backend_at, key=lambda tokens: abs(tokens - _PROMPT))
        tried = sorted({min(backend_at), prompt, max(backend_at)}) if is_swept else self._overflowing[kind] or [prompt]
        found = []
        for tokens in tried:
            if limit := find_overflow(_black_box(matrix, form), specimen.design, tokens):
                found.append(Overflow(specimen.spec.name, backend_at[tokens], tokens, limit.activation, limit.result))
        if is_swept:
            self._overflowing[kind] = [overflow.tokens for overflow in found]
        return found
