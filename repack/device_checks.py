"""The two checks that run on the device, for one part of a tensor.

The device compares everything, against source blocks that it decodes itself, and returns only a verdict. Three
things keep it honest: outputs start poisoned; the host checks sampled rows against the gguf package; and in one of
those rows the host plants a mismatch, which every comparison must report.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from repack import oracle, probes
from repack.formats.layouts import Layout
from repack.formats.streams import Array
from repack.kernels.device import Buffer
from repack.kernels.suite import POISON, Job, Part, Suite, ceil_div, whole_words
from repack.probes import Case, rounding_bound
from repack.reports import Failure
from repack.stage_checks import check_quantizer, check_router

_NONE_WRONG = 0xFFFFFFFF
_RANDOM_SAMPLES = 2
_SAMPLED_RESULTS = 16


class Subject:
    """A part on the device, beside its source blocks. Failures count from `origin`, an expert and a row."""

    def __init__(self, suite: Suite, part: Part, blocks: Array, origin: tuple[int, int], rng: np.random.Generator):
        self.suite, self.part, self.origin, self.rng = suite, part, origin, rng
        self.layout: Layout = part.layout
        self.dims = part.dims
        self._bytes = whole_words(blocks)
        self._rows = blocks.reshape(self.dims.experts * self.dims.rows, -1)
        self._source = suite.put("source", self._bytes)
        last = len(self._rows) - 1
        self._samples = np.unique([0, last, *rng.integers(0, last + 1, _RANDOM_SAMPLES)])
        self._expected = oracle.expected(self.layout, self._rows[self._samples])

    def _failure(
        self, check: str, kernel: str, what: str, row: int, column: int | None, expected: float, actual: float
    ) -> Failure:
        expert, row = divmod(int(row), self.dims.rows)
        place = self.origin[0] + expert, self.origin[1] + row, None if column is None else int(column)
        return Failure(check, what, f"{kernel}[{self.layout.id}]", *place, float(expected), float(actual))

    def _verdict(self, check: str, kernel: str, launch: Callable[[Buffer], int]) -> tuple[int, Failure | None]:
        """The lowest wrong index; and a failure if the comparison cannot be trusted to have found all."""
        verdict = self.suite.put("verdict", np.array([_NONE_WRONG, 0, 0], np.uint32))
        launched = launch(verdict)
        wrong, planted, groups = self.suite.device.read(verdict, 12).view(np.uint32).tolist()
        if planted and groups == launched:
            return wrong, None
        what = "missed the mismatch planted for it" if groups == launched else f"ran {groups} of {launched} work-groups"
        return wrong, Failure(check, f"the device's comparison {what}, so it proves nothing", kernel)

    def _disowned(self, check: str, kernel: str) -> Failure:
        return Failure(check, "the device's comparison finds a mismatch that the host does not", kernel)

    # The weights

    def _write_block(self, index: int, block: Array) -> None:
        start = index * len(block)
        window = range(start // 4 * 4, ceil_div(start + len(block), 4) * 4)
        data = self._bytes[window.start : window.stop].copy()
        data[start - window.start :][: len(block)] = block
        self.suite.device.write(self._source, data, window.start)

    def _forged(self, block: Array) -> Array:
        """The block with one code bit flipped or, where a scale of zero hides that, another block altogether."""
        flipped, field = block.copy(), self.layout.type.fields["q"]
        flipped[field.offset + self.rng.integers(field.size)] ^= 1
        candidates = np.stack([block, flipped, np.full_like(block, 0x3C), np.full_like(block, 0x3D)])
        weights = oracle.expected(self.layout, candidates).weights
        differs = (np.abs(weights - weights[0]) > 2.0**-100).any(axis=1)
        return candidates[differs.argmax()]  # type: ignore[no-any-return]

    def _wrong_weight(self, rows: Array, expected: Array) -> Failure | None:
        actual = self.suite.dequantize(self.part, rows)
        for index, column in np.argwhere(actual != expected)[:1]:
            values = expected[index, column], actual[index, column]
            return self._failure(
                "weights", "dequantize", "the device decodes a wrong weight", rows[index], column, *values
            )
        return None

    def check_weights(self) -> Failure | None:
        kind, (_, rows, columns) = self.layout.type, self.dims
        row_blocks = columns // kind.weights
        planted = int(self.rng.choice(self._samples) * row_blocks + self.rng.integers(row_blocks))
        block = self._rows.reshape(-1, kind.nbytes)[planted]
        self._write_block(planted, self._forged(block))

        def launch(verdict: Buffer) -> int:
            items = ceil_div(len(self._rows), 64) * 64 * ceil_div(columns, 256)
            arguments = self._source, verdict, rows, columns, len(self._rows), planted
            return self.suite.run_flat("compare_weights", self.layout, items, *self.part.planes, *arguments)

        wrong, distrust = self._verdict("weights", "compare_weights", launch)
        self._write_block(planted, block)
        if wrong == _NONE_WRONG:
            return self._wrong_weight(self._samples, self._expected.weights) or distrust
        suspects = np.unique([*self._samples, min(wrong // (columns // 32), len(self._rows) - 1)])
        expected = oracle.expected(self.layout, self._rows[suspects]).weights
        return self._wrong_weight(suspects, expected) or self._disowned("weights", "compare_weights")

    # The products

    def _run(self, product: str, case: Case, routed: bool) -> Job:
        suite, positions = self.suite, len(case.ids)
        ids, y = suite.put("ids", case.ids), suite.scratch("y", 4 * positions * self.dims.rows)
        suite.fill(y, positions * self.dims.rows, POISON)
        x = probes.unrounded(case.x, self.rng) if suite.quantizes(product) else case.x
        job = Job(suite.put("x", x), ids if routed else None, y, positions, case.picks, self.dims.rows)
        suite.multiply(product, [self.part], job)
        return job

    def _result(self, job: Job, index: int) -> float:
        return float(self.suite.device.read(job.y, 4, 4 * index).view(np.float32)[0])

    def _locate(self, product: str, case: Case, routed: bool, index: int, actual: float) -> Failure:
        """Find the column behind a wrong result, by running the same product on less and less of the probe."""
        position, row = divmod(index, self.dims.rows)
        row += int(case.ids[position]) * self.dims.rows
        weights, sizes = (array[0] for array in oracle.expected(self.layout, self._rows[row : row + 1]))
        probe, (first, end) = case.x[position // case.picks], case.windows[position // case.picks].tolist()
        expected, bound = _product(weights, sizes, probe, end - first)
        if abs(actual - expected) <= bound / 2:  # the device's reference takes part of the bound
            return self._disowned("kernels", "check_products")

        def wrong_result(columns: slice, values: Array | float) -> float | None:
            x = case.x.copy()
            x[position // case.picks] = 0
            x[position // case.picks, columns] = values
            result = self._result(self._run(product, case._replace(x=x), routed), index)
            right, bound = _product(
                weights, sizes, x[position // case.picks], ceil_div(columns.stop - columns.start, 32)
            )
            return None if abs(result - right) <= bound else result

        while end - first > 1:
            middle = (first + end) // 2
            lower = slice(32 * first, 32 * middle)
            first, end = (middle, end) if wrong_result(lower, probe[lower]) is None else (first, middle)
        for column in range(32 * first, 32 * end):
            if (result := wrong_result(slice(column, column + 1), 1.0)) is not None:
                what = "the kernel multiplies by a wrong weight"
                return self._failure("kernels", product, what, row, column, weights[column], result)
        what = f"the kernel gives a wrong result at position {position} of {len(case.ids)}"
        return self._failure("kernels", product, what, row, None, expected, actual)

    def _sampled_results(self, case: Case) -> list[tuple[int, float, float]]:
        """Some results in the sampled rows: their indices, values and bounds."""
        pairs = np.argwhere(case.ids[:, None] == self._samples // self.dims.rows)
        results = []
        for position, sample in pairs[np.unique(np.linspace(0, len(pairs) - 1, _SAMPLED_RESULTS).astype(int))]:
            probe, (first, end) = case.x[position // case.picks], case.windows[position // case.picks].tolist()
            right = _product(self._expected.weights[sample], self._expected.sizes[sample], probe, end - first)
            results.append((int(position * self.dims.rows + self._samples[sample] % self.dims.rows), *right))
        return results

    def check_product(self, product: str, case: Case, routed: bool) -> Failure | None:
        suite, job, samples = self.suite, self._run(product, case, routed), self._sampled_results(case)
        indices, picked = suite.put("rows", np.array([s[0] for s in samples], np.uint32)), suite.scratch("picked", 64)
        suite.fill(picked, len(samples), POISON)
        suite.run_flat("pick", None, len(samples), job.y, indices, picked, len(samples))
        planted, right, bound = samples[self.rng.integers(len(samples))]
        suite.device.write(job.y, np.array([right + 3 * bound], np.float32), 4 * planted)

        def launch(verdict: Buffer) -> int:
            x = suite.put("x", case.x) if suite.quantizes(product) else job.x
            inputs = self._source, x, suite.put("windows", case.windows), suite.scratch("ids", 4), job.y
            arguments = (*inputs, verdict, *self.dims[1:], job.positions, job.picks, planted)
            return suite.run_flat("check_products", self.layout, job.positions * self.dims.rows, *arguments)

        wrong, distrust = self._verdict("kernels", "check_products", launch)
        results = suite.device.read(picked, 4 * len(samples)).view(np.float32).tolist()
        found = [
            (index, y) for (index, right, bound), y in zip(samples, results, strict=True) if not abs(y - right) <= bound
        ]
        if wrong != _NONE_WRONG:
            if wrong >= job.positions * self.dims.rows:
                return self._disowned("kernels", "check_products")
            found.append((wrong, self._result(job, wrong)))
        return self._locate(product, case, routed, *min(found)) if found else distrust

    def check_kernels(self, routed: bool, thorough: bool) -> Failure | None:
        """One token through every row and expert; or if `thorough`, every product kernel on every kind of input."""
        products = self.suite.products(self.part, routed)
        if not thorough:
            return self.check_product(products[0], probes.one_token(self.layout, self.dims, self.rng), routed)
        if failure := check_quantizer(self.suite, self.rng):
            return failure
        for product in products:
            batched = not product.startswith("matvec")
            for case in probes.thorough(self.layout, self.dims, routed, batched, self.rng):
                if routed and batched:
                    failure = check_router(self.suite, self.part, case.ids)
                if failure := failure or self.check_product(product, case, routed):
                    return failure
        return None


def _product(weights: Array, sizes: Array, x: Array, blocks: int) -> tuple[float, float]:
    """A result in f64, and its bound. Without BLAS, whose threads would spin beside the driver's."""
    x = x.astype(np.float64)
    return float((weights * x).sum()), rounding_bound(blocks, float((sizes * np.abs(x)).sum()))
