"""Launches a product as the library does when it has to split a tensor, or to keep its launches short."""

from __future__ import annotations

import dataclasses

import numpy as np

from repack.formats.arrays import Array
from repack.formats.geometry import Region
from repack.kernels import launch_limits
from repack.kernels.spec import BLOCK, Kernel, Operands, Part, Product
from repack.kernels.suite import POISON
from repack.verification.cases import Case
from repack.verification.on_device.loaded import Checks, Loaded, altered
from repack.verification.on_device.stages import check_router
from repack.verification.on_device.trials import Trials
from repack.verification.reports import Failure

_EXPERTS_BEFORE, _EXPERTS_AFTER = 5, 1  # more come before than a generated bank has
_ROWS_BEFORE, _ROWS_AFTER = 3, 2
_LARGEST_ID = 0xFFFFFFFF  # as which a kernel sees -1


def writes_outside(kernel: Kernel, loaded: Loaded) -> Failure:
    return Failure("kernels", "the kernel writes outside its results", kernel.label(loaded.layout))


def _shifted(part: Part, experts_before: int) -> Part:
    experts, rows = part.region
    region = Region(
        range(experts.start + experts_before, experts.stop + experts_before),
        range(rows.start + _ROWS_BEFORE, rows.stop + _ROWS_BEFORE),
    )
    return dataclasses.replace(part, region=region)


class _AsAPart:
    """Runs a case as on one part of a larger tensor.

    With `marks`, the product is told how many experts the whole tensor has, as it is for ids that no host checks.
    """

    def __init__(self, loaded: Loaded, product: Product, case: Case, marks: bool = False) -> None:
        self.loaded, self.product, self.case = loaded, product, case
        before, after = (_EXPERTS_BEFORE, _EXPERTS_AFTER) if loaded.is_bank else (0, 0)
        self.parts = [_shifted(part, before) for part in loaded.parts]
        end = before + loaded.dims.experts
        strangers = [before - 1, end]  # just before and just after its experts
        if marks:
            strangers += [end + after, _LARGEST_ID]
        self.ids = np.concatenate([case.experts + before, strangers]).astype(np.uint32)
        self._all_experts = end + after if marks else 0
        self._to_mark = (self.ids >= self._all_experts) & marks
        self.wrote_outside = self.left_unmarked = False

    def multiply(self, x: Array) -> Array:
        suite, positions, height = self.loaded.suite, self.case.positions, self.loaded.dims.rows
        stride, with_strangers = _ROWS_BEFORE + height + _ROWS_AFTER, len(self.ids)
        y = suite.results("y", with_strangers * stride)
        x_buffer = suite.put("x", np.resize(x, (with_strangers, x.shape[1])))
        operands = Operands(x=x_buffer, ids=None, y=y, positions=positions, picks=self.case.picks, y_stride=stride)
        if self.case.ids is not None:
            ids = suite.put("ids", self.ids)
            operands = operands._replace(ids=ids, positions=with_strangers, all_experts=self._all_experts)
        self.product.enqueue(suite, self.parts, operands)

        results = suite.read_floats(y, with_strangers, stride)
        own_rows = slice(_ROWS_BEFORE, _ROWS_BEFORE + height)
        written = results.view(np.uint32) != POISON
        self.left_unmarked |= not (written & np.isnan(results))[self._to_mark, own_rows].all()
        written[:positions, own_rows] = written[self._to_mark, own_rows] = False
        self.wrote_outside |= bool(written.any())
        return results[:positions, own_rows]

    def check(self, trials: Trials) -> Failure | None:
        if failure := trials.check(self.product, self.case, self.multiply):
            return failure
        if self.left_unmarked:
            label = self.product.label(self.loaded.layout)
            return Failure("kernels", "the kernel gives no row of NaN for an expert that does not exist", label)
        return writes_outside(self.product, self.loaded) if self.wrote_outside else None


def check_as_a_part(trials: Trials, product: Product) -> Failure | None:
    """Run it as on one part of a tensor that has been split, whether or not this device has to split any.

    Other parts' results lie around its own, and some positions pick other parts' experts.
    """
    loaded, case = trials.loaded, trials.crowded(product.tile_tokens + 3)
    as_a_part = _AsAPart(loaded, product, case)
    if case.ids is not None and (failure := check_router(loaded.suite, as_a_part.parts, as_a_part.ids, product)):
        return failure
    return as_a_part.check(trials)


def check_unknown_ids(trials: Trials, product: Product) -> Checks:
    """Check that each shape of launch gives NaN for them alone, if the product marks them. `trials` must have ids."""
    if not product.marks_unknown_ids:
        return
    loaded = trials.loaded
    case = next(trials.cases.like_a_model(trials.kinds.dense, tokens=2, picks=2))
    other_launches = [] if loaded.is_brief else product.other_launches(loaded.suite, loaded.parts[0])
    for held in product, *other_launches:
        yield _AsAPart(loaded, held, case, marks=True).check(trials)


def check_short_launches(trials: Trials, product: Product) -> Failure | None:
    """Cut its launches into single work-groups, if this device's long launches are ever cut."""
    suite = trials.loaded.suite
    if suite.launch_budget == launch_limits.UNLIMITED or not product.takes_offsets:
        return None
    budget = 16 * trials.loaded.dims.columns  # less than any work-group of a product
    with altered(suite, cut_launch=lambda kernel, grid: launch_limits.slices(grid, budget)):
        return trials.check(product, trials.crowded(product.tile_tokens + 3))


def check_end_of_dequantize(loaded: Loaded) -> Failure | None:
    """Its last work-group has spare items, which must write nothing."""
    suite, kernel = loaded.suite, loaded.suite.utilities.dequantize
    wanted, spare = loaded.dims.columns, kernel.items * BLOCK
    suite.put("rows", np.zeros(1 + kernel.items, np.uint32))  # so that a spare item finds a row that exists
    out = suite.results("weights", wanted + spare)
    suite.dequantize(loaded.parts[0], np.zeros(1), out)
    if (suite.read_floats(out, wanted + spare)[wanted:].view(np.uint32) != POISON).any():
        return writes_outside(kernel, loaded)
    return None
