"""Runs one product on one case, through the library's own `multiply`, and traces a wrong result to its column."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from repack.formats.arrays import Array
from repack.kernels.matrix import default_of
from repack.kernels.spec import BLOCK, Activations, Product, ceil_div
from repack.model import source_rows
from repack.verification import oracle
from repack.verification.bounds import rounding_bound
from repack.verification.cases import Case
from repack.verification.loaded import Loaded, WrongResult, disowned
from repack.verification.reports import Failure

Multiply = Callable[[Array], Array]  # from x to f32 [positions, M]


def library_multiply(loaded: Loaded, product: Product, case: Case) -> Multiply:
    """It names the kernel only where the library would choose another."""
    is_default = default_of(loaded.matrix, case.positions, routed=case.ids is not None) is product
    return lambda x: loaded.matrix.multiply(x, case.ids, kernel=None if is_default else product.name)


class Trial:
    def __init__(
        self, loaded: Loaded, product: Product, case: Case, multiply: Multiply, x: Array | None = None
    ) -> None:
        """`x` may be that of another trial of the case, whose product takes the same form of activations."""
        self.loaded, self.product, self.case = loaded, product, case
        self._multiply = multiply
        for_rounding = product.activations is Activations.Q8_1
        self.x = loaded.bases.probes(case.factors, for_rounding) if x is None else x

    def run(self) -> Array:
        return self._multiply(self.x)

    def trace(self, wrong: WrongResult) -> Failure:
        """Runs the same product on less and less of the probe, with the gguf package as the judge."""
        loaded, x_row = self.loaded, wrong.position // self.case.picks
        expected = oracle.expected(loaded.layout, source_rows(loaded.tensor, np.array([wrong.row])))
        weights, sizes = expected.weights[0].astype(np.float64), expected.sizes[0].astype(np.float64)

        def right_result(probe: Array) -> tuple[float, float]:
            blocks = np.count_nonzero(probe.reshape(-1, BLOCK).any(axis=1))
            bound = rounding_bound(int(blocks), sizes @ np.abs(probe), np.abs(probe).max(), loaded.to_nearest)
            return float(weights @ probe), float(bound)

        def result_if_wrong(given: Array, exact: Array) -> float | None:
            x = self.x.copy()
            x[x_row] = given
            result = float(self._multiply(x)[wrong.position, wrong.row % loaded.dims.rows])
            right, bound = right_result(exact)
            return None if abs(result - right) <= bound else result

        probe = loaded.bases.probes(self.case.factors[[x_row]])[0]
        columns = np.arange(len(probe))
        right, bound = right_result(probe)
        if abs(wrong.actual - right) <= bound / 2:  # the device's sums take their part of the bound
            return disowned("kernels")

        reached = np.flatnonzero(probe)
        first, end = int(reached[0]) // BLOCK, ceil_div(int(reached[-1]) + 1, BLOCK)
        while end - first > 1:
            middle = (first + end) // 2
            lower_half = (columns >= BLOCK * first) & (columns < BLOCK * middle)
            if result_if_wrong(self.x[x_row] * lower_half, probe * lower_half) is None:
                first = middle
            else:
                end = middle
        for column in range(BLOCK * first, BLOCK * end):
            unit = (columns == column).astype(np.float32)
            result = result_if_wrong(unit, unit)
            if result is not None:
                message = "the kernel multiplies by a wrong weight" + self._batch_note()
                return loaded.failure(
                    "kernels",
                    self.product,
                    message,
                    row=wrong.row,
                    column=column,
                    expected=weights[column],
                    actual=result,
                )
        message = f"the kernel gives a wrong result at position {wrong.position} of {self.case.positions}"
        return loaded.failure(
            "kernels", self.product, message, row=wrong.row, column=None, expected=right, actual=wrong.actual
        )

    def _batch_note(self) -> str:
        return f" in a batch of {self.case.positions} positions" if self.case.tokens > 1 else ""


def library_trials(loaded: Loaded, products: Sequence[Product], case: Case) -> list[Trial]:
    trials = []
    x_by_form: dict[Activations, Array] = {}
    for product in products:
        multiply = library_multiply(loaded, product, case)
        trials.append(Trial(loaded, product, case, multiply, x_by_form.get(product.activations)))
        x_by_form[product.activations] = trials[-1].x
    return trials


def first_failure(trials: Sequence[Trial]) -> Failure | None:
    """Of trials that share their tensor and their case."""
    wrong = trials[0].loaded.first_wrong_result(trials[0].case, [trial.run() for trial in trials])
    return trials[wrong.product].trace(wrong) if wrong else None
