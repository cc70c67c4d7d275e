"""Tries a product where its whole launch would take too long: only some work-groups run, each in its true place."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

import numpy as np

from repack.formats.arrays import Array
from repack.kernels import launch_limits
from repack.kernels.launch_limits import Slice
from repack.kernels.spec import Kernel, LaunchGrid, Operands, Product
from repack.kernels.suite import POISON, CutLaunch
from repack.verification.cases import Case
from repack.verification.on_device.loaded import Loaded, altered, most_work
from repack.verification.on_device.stages import check_router
from repack.verification.on_device.trials import Trials
from repack.verification.reports import Failure

_FEWEST_ROW_GROUPS, _MOST_ROW_GROUPS = 3, 64  # of a sample
_SHARE_FOR_A_SAMPLE = 1 / 4  # of the most work
_FARTHEST = 1 << 25  # activations or results before the corner; an index that wraps at 2^24 has then wrapped
_FEWEST_CORNER_TOKENS, _CORNER_RESULTS = 5, 1 << 21


def _sample_of_groups(loaded: Loaded, product: Product, share: float, only_tile: int | None = None) -> CutLaunch:
    """Launch about that share of the groups of rows, spread from the first to the last, in all tiles or in one."""
    usual = loaded.suite.cut_launch

    def cut(kernel: Kernel, grid: LaunchGrid) -> Iterable[Slice]:
        if kernel is not product:
            return usual(kernel, grid)
        tiles, row_groups = (grid.width, grid.height) if product.tiles_go_first else (grid.height, grid.width)
        count = min(max(_FEWEST_ROW_GROUPS, int(share * row_groups)), _MOST_ROW_GROUPS)
        rows = np.unique(np.linspace(0, row_groups - 1, count).round().astype(int)).tolist()
        at_once = max(1, loaded.suite.launch_budget // max(1, grid.group_work))
        spans = [(first, min(at_once, tiles - first)) for first in range(0, tiles, at_once)]
        spans = spans if only_tile is None else [(only_tile, 1)]
        if product.tiles_go_first:
            return [Slice((first, row), (length, 1)) for row in rows for first, length in spans]
        return [Slice((row, first), (1, length)) for row in rows for first, length in spans]

    return cut


def _due(results: Array, rows: range) -> Array:
    """Mark the results of a sample that must be right: all that were written, and those of the first and last rows."""
    due: Array = results.view(np.uint32) != POISON
    due[:, [rows[0], rows[-1]]] = True
    return due


def check_within_budget(trials: Trials, product: Product, case: Case) -> Failure | None:
    """Check a case through the library, on all rows if that is not too much work, and else on a sample of them."""
    loaded, (_, rows, columns) = trials.loaded, trials.loaded.dims
    share = most_work(loaded.info) / (case.positions * rows * columns)
    if share >= 1 or not product.takes_offsets:
        return trials.check(product, case)
    multiply = trials.through_the_library(product, case)
    with altered(loaded.suite, cut_launch=_sample_of_groups(loaded, product, share * _SHARE_FOR_A_SAMPLE)):
        results = multiply(trials.activations(product, case))
        return trials.judge(product, case, results, multiply, among=_due(results, range(rows)))


class _FarCorner:
    """The last tile of a batch that is as long as the library launches, in the last rows of one expert.

    The tokens before it fill whole tiles, with whatever the memory holds, and are neither uploaded nor read.
    """

    def __init__(self, loaded: Loaded, product: Product, expert: int) -> None:
        self._loaded, self._product, self._expert = loaded, product, expert
        self.part = [part for part in loaded.parts if expert in part.region.experts][-1]
        (_, rows, columns), tile = loaded.dims, product.tile_tokens
        self.tokens = min(tile, max(_FEWEST_CORNER_TOKENS, _CORNER_RESULTS // rows))
        most = min(launch_limits.MAX_POSITIONS, min(_FARTHEST, loaded.info.max_buffer // 4) // max(rows, columns))
        affordable = most_work(loaded.info) // (rows * columns)
        if not product.takes_offsets:
            most = min(most, affordable)
        self.runs_all_groups = most <= affordable
        self.before = max(0, most - self.tokens) // tile * tile

    def _ids(self) -> tuple[Array, int]:
        """Return a bank's ids, and the tile that the last tokens get. The router keeps no order within an expert."""
        experts, tile = self.part.region.experts, self._product.tile_tokens
        has_an_earlier_expert = self._expert > experts[0]
        filler = experts[0] if has_an_earlier_expert else experts.stop  # or else a stranger, which gets no tile
        ids = np.repeat([filler, self._expert], [self.before, self.tokens]).astype(np.uint32)
        return ids, self.before // tile if has_an_earlier_expert or tile == 1 else 0

    def check_routing(self) -> Failure | None:
        is_bank, suite = self._loaded.is_bank, self._loaded.suite
        return check_router(suite, [self.part], self._ids()[0], self._product) if is_bank else None

    def multiply(self, x: Array) -> Array:
        loaded, suite, (_, rows, columns) = self._loaded, self._loaded.suite, self._loaded.dims
        positions, tile, ids = self.before + self.tokens, self.before // self._product.tile_tokens, None
        if loaded.is_bank:
            all_ids, tile = self._ids()
            ids = suite.put("ids", all_ids)
        x_buffer, y = suite.scratch("x", 4 * positions * columns), suite.scratch("y", 4 * positions * rows)
        suite.driver.write(x_buffer, x, 4 * self.before * columns)
        suite.driver.write(y, np.full(self.tokens * rows, POISON, np.uint32), 4 * self.before * rows)
        cut = suite.cut_launch if self.runs_all_groups else _sample_of_groups(loaded, self._product, 0, only_tile=tile)
        with altered(suite, cut_launch=cut):
            self._product.enqueue(suite, [self.part], Operands(x_buffer, ids, y, positions, picks=1, y_stride=rows))
        results = suite.driver.read(y, 4 * self.tokens * rows, 4 * self.before * rows)
        return results.view(np.float32).reshape(self.tokens, rows)


def check_far_corner(trials: Trials, product: Product) -> Failure | None:
    """Reach the largest addresses that a batch has with this tensor, and a late tile of tokens in the last rows."""
    expert = int(trials.live_experts[-1])
    corner = _FarCorner(trials.loaded, product, expert)
    if not corner.before:
        return None
    if failure := corner.check_routing():
        return failure
    case = trials.ordinary_cases.crowded(trials.kinds.dense, corner.tokens, expert)
    results = corner.multiply(trials.activations(product, case))
    due = _due(results, corner.part.region.rows)
    if corner.runs_all_groups:
        due[:, corner.part.region.rows] = True
    failure = trials.judge(product, case, results, corner.multiply, among=due)
    return failure and dataclasses.replace(failure, message=f"after {corner.before:,} other tokens, {failure.message}")
