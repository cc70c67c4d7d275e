"""How the products of a few tokens on NVIDIA's tensor cores are launched. cl/products/few has their source."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from repack.formats.geometry import Dims
from repack.formats.layouts import Layout
from repack.kernels.device import DeviceInfo
from repack.kernels.opencl import costs
from repack.kernels.opencl.products import most_routed_tiles, route, routing_arguments
from repack.kernels.opencl.tensor_cores import WARP
from repack.kernels.spec import BLOCK, Argument, Arithmetic, LaunchGrid, Operands, Part, Product, ceil_div, is_lopsided
from repack.kernels.suite import Suite

UNIT_WARPS = 16  # that a compute unit has the registers for, and the most that a work-group has
MOST_GROUP_ROWS = 128
_WARP_BLOCKS = 4 * WARP  # in a turn
_LARGE_BLOCK_BYTES = 24  # six bits for a weight
_SPLITS = (1, 2, 4, 8)
_MOST_GROUPS_IN_A_UNIT = 4  # as timings show, probably because each takes all 16 barriers
_MOST_SPLIT_WARPS = 2048  # in the first teams of a launch that splits K; each needs boxes for its sums
_PAIR_BYTES = 8  # of a box: a row's sums for two slots
_MOST_TILES = 4  # of a plain matrix; wider tiles are then quicker


class Division(NamedTuple):
    """Of a product among warps and work-groups."""

    team_warps: int  # which share out a group's rows
    teams: int  # in a group, which take turns along K
    splits: int  # the groups that share K


def _has_blocks_in_rows(layout: Layout) -> bool:
    """Tell whether a block's codes lie beside those of the next block, and not of the next row."""
    return layout.family == "soa" or layout.id == "moe.q8_0"


def _has_scattered_scales(layout: Layout) -> bool:
    """Tell whether neighbouring rows' codes lie side by side, but their scales far apart."""
    if layout.family == "moe":
        return not _has_blocks_in_rows(layout)
    return layout.family == "trans4" and bool(layout.type.factor_fields)


@dataclass(frozen=True, eq=False, kw_only=True)
class FewTokens(Product):
    takes_offsets: bool = False
    # Of a work-group. With more, each item holds fewer activations, which leaves it the registers for large blocks.
    least_rows: int
    least_rows_of_large_blocks: int
    rates: costs.FewRates
    division: Division | None = None  # if the cost rule is not to choose

    @property
    def marks_unknown_ids(self) -> bool:
        return not self.is_batched

    def warp_rows(self, layout: Layout) -> int:
        """Count the rows that a warp takes: 32 where neighbouring rows can share their loads, and else 16.

        In bf16 they can only if their words lie side by side.
        """
        shares_loads = self.arithmetic is Arithmetic.Q8_1 or layout.family in ("trans4", "moe")
        return 32 if shares_loads and not _has_blocks_in_rows(layout) else 16

    def _team_sizes(self, layout: Layout) -> range:
        warp_rows, is_large = self.warp_rows(layout), costs.block_bytes(layout) > _LARGE_BLOCK_BYTES
        least_rows = self.least_rows_of_large_blocks if is_large else self.least_rows
        return range(ceil_div(least_rows, warp_rows), MOST_GROUP_ROWS // warp_rows + 1)

    def parameters_for(self, layout: Layout | None) -> Mapping[str, int]:
        assert layout, "a product reads a layout"
        return {**self.parameters, "WARP_ROWS": self.warp_rows(layout), "LEAST_TEAM_WARPS": self._team_sizes(layout)[0]}

    def fits(self, info: DeviceInfo, part: Part) -> bool:
        return super().fits(info, part) and self.items <= info.max_work_items

    def _turns(self, layout: Layout, dims: Dims) -> int:
        return ceil_div(dims.columns // BLOCK * self.warp_rows(layout), _WARP_BLOCKS)

    def _row_groups(self, layout: Layout, dims: Dims, team_warps: int) -> int:
        return ceil_div(dims.rows, team_warps * self.warp_rows(layout))

    def _has_boxes_for(self, layout: Layout, dims: Dims, tiles: int, team_warps: int, splits: int) -> bool:
        warps = tiles * splits * self._row_groups(layout, dims, team_warps) * team_warps
        return splits == 1 or warps <= _MOST_SPLIT_WARPS

    def divisions(self, layout: Layout, dims: Dims, tiles: int) -> list[Division]:
        """List the divisions whose groups fill a compute unit, less any teams that would not shorten the work."""
        turns = self._turns(layout, dims)

        def each() -> Iterator[Division]:
            sharing = range(1, _MOST_GROUPS_IN_A_UNIT + 1)
            for team_warps, splits, groups in itertools.product(self._team_sizes(layout), _SPLITS, sharing):
                most_teams = UNIT_WARPS // groups // team_warps
                if most_teams and splits <= turns and self._has_boxes_for(layout, dims, tiles, team_warps, splits):
                    turns_of_a_team = ceil_div(turns, splits * most_teams)
                    yield Division(team_warps, ceil_div(turns, splits * turns_of_a_team), splits)

        return list(dict.fromkeys(each()))

    def work(self, units: int, layout: Layout, dims: Dims, positions: int, division: Division) -> costs.FewWork:
        kind, warp_rows = layout.type, self.warp_rows(layout)
        tiles = costs.expected_tiles(positions, dims.experts, self.tile_tokens) if self.is_batched else positions
        return costs.FewWork(
            units=units,
            groups=round(tiles * self._row_groups(layout, dims, division.team_warps) * division.splits),
            groups_at_once=min(_MOST_GROUPS_IN_A_UNIT, UNIT_WARPS // (division.team_warps * division.teams)),
            team_warps=division.team_warps,
            teams=division.teams,
            warp_rows=warp_rows,
            slots=self.tile_tokens,
            filled_slots=positions / tiles,
            turns=ceil_div(self._turns(layout, dims), division.splits),
            turn_blocks=_WARP_BLOCKS // warp_rows,
            rounds=division.splits.bit_length() - 1,
            weight_bytes=costs.weight_bytes(layout, dims, positions),
            block_bytes=costs.block_bytes(layout),
            is_lopsided=is_lopsided(kind),
            has_codebook=kind.has_codebook,
            has_scales_by_halves=kind.weights_per_scale < BLOCK,
            has_scattered_scales=_has_scattered_scales(layout),
            is_routed=dims.experts > 1 and self.is_batched,
        )

    def most_tiles(self, dims: Dims, positions: int, routed: bool) -> int:
        if routed and self.is_batched:
            return most_routed_tiles(positions, dims.experts, self.tile_tokens)
        return ceil_div(positions, self.tile_tokens)

    def cost(self, suite: Suite, part: Part, positions: int, routed: bool) -> float:
        """Estimate the cheapest division's time. One token never takes bf16, which rounds weights and is no quicker."""
        has_too_many = part.dims.experts == 1 and positions > _MOST_TILES * self.tile_tokens
        if has_too_many or (positions == 1 and self.arithmetic is Arithmetic.BF16):
            return math.inf
        spared = costs.SPARED_FILL if routed and self.marks_unknown_ids else 0.0
        return _cheapest(self, suite.compute_units, part.layout, part.dims, positions, routed)[0] - spared

    def other_launches(self, suite: Suite, part: Part) -> list[Product]:
        return [dataclasses.replace(self, division=each) for each in self.divisions(part.layout, part.dims, tiles=1)]

    def _tile_arguments(self, suite: Suite, part: Part, operands: Operands) -> dict[str, Argument]:
        if not self.is_batched:
            return operands.matvec_arguments(part) | {"all_experts": operands.all_experts}
        routing = route(suite, part, operands.ids, operands.positions, self.tile_tokens) if operands.ids else None
        counts = {"N": operands.positions, "picks": operands.picks}
        return operands.arguments(part) | routing_arguments(routing) | counts | {"x": operands.x}

    def enqueue(self, suite: Suite, parts: Sequence[Part], operands: Operands) -> None:
        routed = operands.ids is not None
        box_bytes = _MOST_SPLIT_WARPS * WARP * ceil_div(self.tile_tokens, 2) * _PAIR_BYTES
        for part in parts:
            layout, dims = part.layout, part.dims
            tiles = self.most_tiles(dims, operands.positions, routed)
            _, division = _cheapest(self, suite.compute_units, layout, dims, operands.positions, routed)
            team_warps, teams, splits = division
            splits = splits if self._has_boxes_for(layout, dims, tiles, team_warps, splits) else 1
            suite.run(
                self,
                layout,
                LaunchGrid(tiles * splits, self._row_groups(layout, dims, team_warps), items=teams * team_warps * WARP),
                **self._tile_arguments(suite, part, operands),
                boxes=suite.counters(self.label(layout), box_bytes),
                teams=teams,
                team_warps=team_warps,
                teams_in_a_warp=ceil_div(1 << 16, team_warps),
                log2_splits=splits.bit_length() - 1,
            )


@functools.lru_cache(maxsize=4096)  # it takes about a millisecond, and a model has many tensors of each shape
def _cheapest(
    product: FewTokens, units: int, layout: Layout, dims: Dims, positions: int, routed: bool
) -> tuple[float, Division]:
    tiles = product.most_tiles(dims, positions, routed)
    options = [product.division] if product.division else product.divisions(layout, dims, tiles)
    return min((product.work(units, layout, dims, positions, each).cost(product.rates), each) for each in options)
