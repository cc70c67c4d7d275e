"""How the products of many tokens in bf16 are launched. They run on NVIDIA's tensor cores."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from repack.formats.geometry import Dims
from repack.kernels.device import Buffer, DeviceInfo
from repack.kernels.opencl import costs
from repack.kernels.opencl.products import RUN_COLUMNS, route, routing_arguments
from repack.kernels.spec import (
    Arithmetic,
    Kernel,
    LaunchGrid,
    Operands,
    Part,
    Product,
    Routing,
    ceil_div,
    is_lopsided,
    numbers,
    reads,
    writes,
)
from repack.kernels.suite import Suite

WARP = 32
_FRAGMENT_SLOTS = 8
_REGISTERS_IN_UNIT = 1 << 16
_SPLITS = (1, 2, 4, 8, 16)
_MOST_SPLIT_TILES = 1 << 14  # of rows by slots; each needs a counter

TILE_X = Kernel(
    name="tile_x",
    entry="tile_x",
    sources=("products/tile", "products/tensor_cores", "products/bf16", "products/wide/tile_x"),
    arguments=reads("x", "slots", "count") | writes("x_tiles") | numbers("K", "N", "picks", "routed", "tile_slots"),
    items=256,
    takes_offsets=False,
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Bf16Tiles(Product):
    arithmetic: Arithmetic = Arithmetic.BF16
    takes_offsets: bool = False
    group_rows: int
    rates: costs.Bf16Rates = costs.BF16
    splits: int | None = None  # the work-groups that share K, if the cost rule is not to choose

    def fits(self, info: DeviceInfo, part: Part) -> bool:
        """Every expert may need a tile of rounded activations, however few its positions."""
        return super().fits(info, part) and self._most_x_bytes(part.dims, 0) <= info.max_buffer // 4

    def _most_x_bytes(self, dims: Dims, positions: int) -> int:
        """Bound the bytes that `tile_x` writes."""
        slots = positions + dims.experts * self.tile_tokens
        return 2 * slots * ceil_div(dims.columns, RUN_COLUMNS) * RUN_COLUMNS

    def possible_splits(self, columns: int) -> list[int]:
        """Those that leave each group some work."""
        return [splits for splits in _SPLITS if splits <= ceil_div(columns, RUN_COLUMNS)]

    def work(self, suite: Suite, part: Part, positions: int, splits: int) -> costs.Bf16Work:
        dims, kind = part.dims, part.layout.type
        tiles = costs.expected_tiles(positions, dims.experts, self.tile_tokens)
        return costs.Bf16Work(
            units=suite.compute_units,
            groups=round(tiles * ceil_div(dims.rows, self.group_rows) * splits),
            groups_at_once=_REGISTERS_IN_UNIT // (self.items * (self.most_registers or 255)),
            rows=self.group_rows,
            slots=self.tile_tokens,
            warps=self.items // WARP,
            runs=ceil_div(dims.columns, splits * RUN_COLUMNS),
            splits=splits,
            weight_bytes=costs.weight_bytes(part.layout, dims, positions),
            is_lopsided=is_lopsided(kind),
            has_codebook=kind.has_codebook,
            is_routed=dims.experts > 1,
        )

    def _cheapest(self, suite: Suite, part: Part, positions: int) -> tuple[float, int]:
        """Its cost, and the number of splits."""
        options = [self.splits] if self.splits else self.possible_splits(part.dims.columns)
        return min((self.work(suite, part, positions, splits).cost(self.rates), splits) for splits in options)

    def cost(self, suite: Suite, part: Part, positions: int, routed: bool) -> float:
        """A single token keeps the GEMV, which is about as quick and does not round the weights."""
        if positions == 1 or self._most_x_bytes(part.dims, positions) > suite.driver.info.max_buffer:
            return math.inf
        return self._cheapest(suite, part, positions)[0]

    def other_launches(self, suite: Suite, part: Part) -> list[Product]:
        return [dataclasses.replace(self, splits=splits) for splits in self.possible_splits(part.dims.columns)]

    def _tiled_x(self, suite: Suite, part: Part, operands: Operands, tiles: int, routing: Routing | None) -> Buffer:
        slots, runs = tiles * self.tile_tokens, ceil_div(part.dims.columns, RUN_COLUMNS)
        x_tiles = suite.results("x tiles", slots * runs * RUN_COLUMNS // 2)
        arguments = routing_arguments(routing)
        del arguments["experts"]
        suite.run(
            TILE_X,
            None,
            LaunchGrid(slots // _FRAGMENT_SLOTS, runs),
            **arguments,
            x=operands.x,
            x_tiles=x_tiles,
            K=part.dims.columns,
            N=operands.positions,
            picks=operands.picks,
            tile_slots=self.tile_tokens,
        )
        return x_tiles

    def _splits(self, suite: Suite, part: Part, positions: int, places: int) -> int:
        """`places` counts the tiles of rows by slots."""
        splits = self.splits or self._cheapest(suite, part, positions)[1]
        fits = 4 * self._partial_sums(places, splits) <= suite.driver.info.max_buffer
        return splits if fits and places <= _MOST_SPLIT_TILES else 1

    def _partial_sums(self, places: int, splits: int) -> int:
        return places * splits * self.tile_tokens * self.group_rows

    def enqueue(self, suite: Suite, parts: Sequence[Part], operands: Operands) -> None:
        for part in parts:
            routing = route(suite, part, operands.ids, operands.positions, self.tile_tokens) if operands.ids else None
            tiles = routing.most_tiles if routing else ceil_div(operands.positions, self.tile_tokens)
            row_tiles = ceil_div(part.dims.rows, self.group_rows)
            splits = self._splits(suite, part, operands.positions, tiles * row_tiles)
            partial_sums = self._partial_sums(tiles * row_tiles, splits)
            suite.run(
                self,
                part.layout,
                LaunchGrid(tiles * splits, row_tiles),
                **operands.arguments(part),
                **routing_arguments(routing),
                x=self._tiled_x(suite, part, operands, tiles, routing),
                partial_sums=suite.results("partial sums", partial_sums) if splits > 1 else None,
                arrivals=suite.counters(self.label(part.layout), 4 * _MOST_SPLIT_TILES),
                N=operands.positions,
                log2_splits=splits.bit_length() - 1,
                split_runs=ceil_div(part.dims.columns, splits * RUN_COLUMNS),
            )
