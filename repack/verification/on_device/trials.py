"""Runs a case on a loaded tensor, judges its results, and explains a wrong one."""

from __future__ import annotations

import functools

import numpy as np

from repack.formats.arrays import Array
from repack.kernels import launch_limits, matrix
from repack.kernels.spec import BLOCK, Arithmetic, Product
from repack.kernels.suite import is_poison
from repack.model import source_rows
from repack.verification.cases import Bank, Case, CaseMaker
from repack.verification.judging import Wrong, first_wrong
from repack.verification.on_device.loaded import Loaded, disowned
from repack.verification.on_device.stages import check_quantizer, check_router
from repack.verification.on_device.table import BF16_VALUES, SIZES, VALUES, Table, host_terms
from repack.verification.reports import Failure
from repack.verification.tracing import Multiply, RightRow, trace


class Trials:
    """`with_ids` gives a plain matrix the calls of a bank."""

    def __init__(self, loaded: Loaded, table: Table, rng: np.random.Generator, with_ids: bool = False) -> None:
        self.loaded, self.table, self.kinds, self.rng = loaded, table, table.kinds, rng
        bank = Bank(loaded.dims.experts) if loaded.is_bank or with_ids else None
        self.cases = CaseMaker(bank, table.exponents(with_extremes=True), rng)
        # For a probe that runs only once: underflow could hide its fault from an extreme factor.
        self.ordinary_cases = CaseMaker(bank, table.exponents(with_extremes=False), rng)

    @functools.cached_property
    def live_experts(self) -> Array:
        """Those that are not all zeros, or all if none is."""
        live = np.unique(self.table.live_rows() // self.loaded.dims.rows)
        return live if len(live) else np.arange(self.loaded.dims.experts)

    def crowded(self, tokens: int, turn: int = 0) -> Case:
        """Make a case in which one live expert gets that many tokens: by turn the last, the first or any."""
        expert = [self.live_experts[-1], self.live_experts[0], self.rng.choice(self.live_experts)][turn % 3]
        return self.cases.crowded(self.kinds.dense, tokens, int(expert), others=(turn + 1) % 3)

    def activations(self, product: Product, case: Case) -> Array:
        return case.activations(self.table.probes.given_to(product.arithmetic).__getitem__)

    def through_the_library(self, product: Product, case: Case) -> Multiply:
        """Call `multiply` as a program would, naming the kernel only where the library would choose another."""
        loaded = self.loaded.matrix
        is_default = matrix.default_of(loaded, case.positions, routed=case.ids is not None) is product
        return lambda x: loaded.multiply(x, case.ids, kernel=None if is_default else product.name)

    def check(self, product: Product, case: Case, multiply: Multiply | None = None) -> Failure | None:
        multiply = multiply or self.through_the_library(product, case)
        return self.judge(product, case, multiply(self.activations(product, case)), multiply)

    def judge(
        self, product: Product, case: Case, results: Array, multiply: Multiply, among: Array | None = None
    ) -> Failure | None:
        """Hold a case's results against the right ones.

        `multiply` repeats the call, to trace a wrong result. `among` may mark the only results that count.
        """
        wrong = first_wrong(self.table.answers(product.arithmetic), case, results, among)
        if not wrong:
            return None
        # The stages before the product are the ones to name.
        if product.arithmetic is Arithmetic.Q8_1 and (failure := check_quantizer(self.loaded.suite, self.rng)):
            return failure
        return self.check_routing(product, case) or self._explain(product, case, wrong, multiply)

    def check_routing(self, product: Product, case: Case) -> Failure | None:
        if case.ids is None:
            return None
        return check_router(self.loaded.suite, self.loaded.parts, case.experts[: launch_limits.MAX_POSITIONS], product)

    def _right_row(self, arithmetic: Arithmetic, wrong: Wrong, factor: float) -> RightRow:
        loaded, in_bf16 = self.loaded, arithmetic is Arithmetic.BF16
        terms = host_terms(loaded.layout, source_rows(loaded.tensor, np.array([loaded.flat_row(wrong)])), in_bf16)
        weights, sizes = (terms[kind][0].astype(np.float64) for kind in (BF16_VALUES if in_bf16 else VALUES, SIZES))

        def bound(columns: Array, values: Array) -> float:
            blocks = len(np.unique(columns // BLOCK))
            return float(self.table.bound(arithmetic, blocks, abs(factor)).of(sizes[columns] @ np.abs(values)))

        return RightRow(weights, bound, float(self.table.bound(arithmetic, 1, 1.0).relative))

    def _explain(self, product: Product, case: Case, wrong: Wrong, multiply: Multiply) -> Failure:
        """Describe a wrong result. The host's decoder is the judge here, since the table may come from the device."""
        row_of_x = wrong.position // case.picks
        factor = float(case.factors[row_of_x])
        right = self._right_row(product.arithmetic, wrong, factor)
        probe = factor * self.table.probes.rounded_by(product.arithmetic)[case.probes[row_of_x]].astype(np.float64)
        reached = np.flatnonzero(probe)
        wrong = wrong._replace(expected=float(right.weights @ probe))
        # The device's sums take their half of the bound.
        if abs(wrong.actual - wrong.expected) <= right.bound(reached, probe[reached]) / 2:
            return disowned("kernels")

        place = f"at position {wrong.position} of {case.positions}"
        if is_poison(wrong.actual):
            return self.loaded.failure("kernels", product, f"the kernel never writes its result {place}", wrong)
        wrong = trace(multiply, self.activations(product, case), case, wrong, right)
        if wrong.column is None:
            return self.loaded.failure("kernels", product, f"the kernel gives a wrong result {place}", wrong)
        batch = f" in a batch of {case.positions} positions" if case.tokens > 1 else ""
        return self.loaded.failure("kernels", product, "the kernel multiplies by a wrong weight" + batch, wrong)
