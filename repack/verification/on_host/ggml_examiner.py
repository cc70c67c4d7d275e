"""Takes a tensor through the checker, on every route that llama.cpp would send it along with one device."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

from repack.kernels.ggml.calls import Form, LeastPrecision, TensorSpec, Where
from repack.kernels.ggml.device import DeclinedError, GgmlDevice
from repack.kernels.ggml.matrix import GgmlMatrix, Home, Memory
from repack.verification.cases import Bank
from repack.verification.on_host.checker import BATCHES, Checker
from repack.verification.on_host.design import Design
from repack.verification.on_host.lookups import check_lookup
from repack.verification.on_host.model_file import Contents
from repack.verification.on_host.overflow import find_overflow
from repack.verification.on_host.precision import BF16, F16, contracts
from repack.verification.on_host.product import BlackBox
from repack.verification.on_host.routes import Route, Symptom, Trial, route_of
from repack.verification.on_host.weights import Weights
from repack.verification.on_host.wording import listed
from repack.verification.reports import Failure, Overflow, Sensitivity

# Numbers of tokens: the most that backends give to their kernels for vectors, and two for which they have others.
_MOST_VECTORS, _PROMPT, _LONG_PROMPT = 8, 32, 128


def without_numbers(name: str) -> str:
    return re.sub(r"\d+", "", name)


def kind_of(spec: TensorSpec) -> Hashable:
    """Backends choose by all that a spec holds, but for the number of a layer."""
    return spec._replace(name=without_numbers(spec.name))


@dataclass(frozen=True)
class Specimen:
    """A tensor, with the host's work on it that needs no backend."""

    spec: TensorSpec
    contents: Contents
    design: Design

    @cached_property
    def design_for_bf16(self) -> Design:
        """For a product that may have f16's range and bf16's few digits."""
        design = self.design
        loosest = dataclasses.replace(design.declared, name=BF16.name, narrow_unit=BF16.narrow_unit)
        return Design(design.weights, [*design.contracts, loosest], design.seed)

    def design_for(self, home: Home, tokens: int) -> Design:
        """Where a graph asks for bf16's range, a GPU's kernels for prompts may compute in it, as CUDA's do."""
        may_use_bf16 = self.spec.accumulator is LeastPrecision.BF16 and home.memory is Memory.DEVICE
        return self.design_for_bf16 if may_use_bf16 and tokens > _MOST_VECTORS else self.design


def prepare_specimen(spec: TensorSpec, contents: Contents, seed: int = 0) -> Specimen:
    weights = Weights(spec.type, spec.dims, contents.blocks)
    return Specimen(spec, contents, Design(weights, contracts(F16.name, spec.type), seed))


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


def _nearest(batches: Iterable[int], wanted: int) -> int:
    return min(batches, key=lambda tokens: abs(tokens - wanted))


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
        self._matrix: GgmlMatrix | None = None
        self.warnings: dict[str, None] = {}

    @property
    def fatal_symptom(self) -> Symptom | None:
        """The product in which the runner crashed or hung, if it did."""
        if not (self._matrix and self._matrix.fatal_call):
            return None
        form, tokens = self._matrix.fatal_call
        return Symptom(self._matrix.spec, route_of(self._matrix, self._matrix.home.device, form), tokens, is_fatal=True)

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
        """The scheduler copies the GGUF's blocks, and a loader may hand over a container's planes."""
        stored = None if where is Where.COPIED_FOR_A_CALL else specimen.contents.stored
        self._matrix = self._device.load(specimen.spec, specimen.contents.blocks, stored=stored, where=where)
        return self._matrix

    def _try_offloading(self, specimen: Specimen, examined: Examined) -> None:
        """A layer that stays on the host is copied to the device for each prompt."""
        try:
            matrix = self._load(specimen, Where.COPIED_FOR_A_CALL)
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
            route, failures, ran = route_of(matrix, backend, form), [], set[int]()
            for design, alike in itertools.groupby(batches, partial(specimen.design_for, matrix.home)):
                checker = Checker(_black_box(matrix, form), design, list(alike))
                failures += self._check(checker, route, examined)
                ran.update(*checker.batches_run.values())
            if overrun := _overrun(matrix, form, batches):
                failures.append(overrun)
            named = (dataclasses.replace(failure, kernel=route.label) for failure in failures)
            examined.trials.append(Trial(route, frozenset(ran), tuple(named), overruns=bool(overrun)))

    def _check(self, checker: Checker, route: Route, examined: Examined) -> list[Failure]:
        checker.check_weights()
        if examined.is_swept:
            checker.check_kernels()
        examined.checks.update(checker.checks)
        examined.sensitivities.append(checker.sensitivity())
        failures = checker.failures
        if failures and self._diagnoses and route not in self._explained:
            self._explained.add(route)
            failures[0] = checker.with_extent(failures[0])
        return failures

    def _find_overflows(self, matrix: GgmlMatrix, specimen: Specimen, is_swept: bool) -> list[Overflow]:
        """Try a kind's first tensor with one token and two prompts, and the others where that overflowed."""
        form, kind = specimen.spec.forms[0], kind_of(specimen.spec)
        by_backend = self._batches_by_backend(matrix, form)
        backend_at = {tokens: backend for backend, batches in by_backend.items() for tokens in batches}
        wanted = [1, _PROMPT, _LONG_PROMPT] if is_swept else self._overflowing.get(kind) or [_PROMPT]
        found = []
        for tokens in sorted({_nearest(backend_at, tokens) for tokens in wanted}):
            if limit := find_overflow(_black_box(matrix, form), specimen.design_for(matrix.home, tokens), tokens):
                found.append(Overflow(specimen.spec.name, backend_at[tokens], tokens, limit.activation, limit.result))
        if is_swept:
            self._overflowing[kind] = [overflow.tokens for overflow in found]
        return found
