"""How the products that split K among work-groups are launched. They run on NVIDIA's tensor cores."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

from repack.formats.geometry import Dims
from repack.kernels.device import Buffer
from repack.kernels.opencl import costs
from repack.kernels.opencl.products import RUN_BLOCKS, RUN_COLUMNS, route, routing_arguments
from repack.kernels.spec import (
    BLOCK,
    Activations,
    Grid,
    Job,
    Kernel,
    Part,
    Product,
    Routing,
    ceil_div,
    numbers,
    reads,
    writes,
)
from repack.kernels.suite import Suite

SLOT_BLOCK_BYTES = BLOCK + 3 * 4  # its codes, its scale and two sums
_QUADS = 8
_MOST_SPLIT_TILES = 1 << 14  # of rows by slots; each needs a counter
_MOST_GROUPS_IN_UNIT = 64  # more would only add partial sums
_TRIPS_IN_RUN, _TRIPS_TO_ADD_SPLITS = 1.3, 2.1
_WRITING_SUMS, _READING_SUMS = 42.0, 4.8  # of one slot, for a group's rows

TILE_X = Kernel(
    name="tile_x",
    entry="tile_x",
    sources=("products/q8_1", "products/q8_1_in_quads", "products/tile", "products/tensor_cores", "products/tile_x"),
    arguments=(
        reads("x", "slots", "count")
        | writes("x_tiles")
        | numbers("K", "N", "picks", "routed", "tile_slots", "half_sums")
    ),
    items=128,
    parameters={"MIN_PER_HALF": 1},  # so that the quantiser works out the sums of the halves
    takes_offsets=False,
)


def _runs_to_a_split(columns: int) -> list[int]:
    """For each number of splits that can be had, the most even way."""
    runs = ceil_div(columns, RUN_COLUMNS)
    return sorted({ceil_div(runs, splits) for splits in range(1, runs + 1)}, reverse=True)


@dataclass(frozen=True, eq=False, kw_only=True)
class SplitTiles(Product):
    activations: Activations = Activations.Q8_1
    takes_offsets: bool = False
    rates: costs.Rates
    split_runs: int | None = None  # the runs of K that a work-group takes, if the cost rule is not to choose

    @property
    def _quantises_x(self) -> bool:
        return bool(self.parameters["QUANTISES_X"])

    def _cost_of_splitting(self, units: int, dims: Dims, positions: int, split_runs: int) -> float:
        splits, slots = ceil_div(dims.columns, split_runs * RUN_COLUMNS), self.tile_tokens
        groups = costs.expected_tiles(positions, dims.experts, slots) * ceil_div(dims.rows, self.items) * splits
        work = self.rates.of_group(self.items, slots, split_runs * RUN_BLOCKS)
        if splits == 1:
            return costs.of_launch(units, groups, work, split_runs * _TRIPS_IN_RUN)
        if groups > _MOST_GROUPS_IN_UNIT * units:
            return float("inf")
        adding = _TRIPS_TO_ADD_SPLITS * costs.TRIP_TO_MEMORY + splits * slots * _READING_SUMS
        return costs.of_launch(units, groups, work + slots * _WRITING_SUMS, split_runs * _TRIPS_IN_RUN) + adding

    def cost(self, suite: Suite, part: Part, positions: int, routed: bool) -> float:
        cost, _ = _cheapest_split(self, suite.compute_units, part.dims, positions)
        return cost + costs.SHORT_LAUNCH * (routed + (not self._quantises_x))

    def other_launches(self, suite: Suite, part: Part) -> list[Product]:
        return [dataclasses.replace(self, split_runs=runs) for runs in _runs_to_a_split(part.dims.columns)]

    def _tiled_x(self, suite: Suite, part: Part, job: Job, tiles: int, routing: Routing | None) -> Buffer:
        slots, runs = tiles * self.tile_tokens, ceil_div(part.dims.columns, RUN_COLUMNS)
        x_tiles = suite.results("x tiles", slots * runs * RUN_BLOCKS * SLOT_BLOCK_BYTES // 4)
        arguments = routing_arguments(routing)
        del arguments["experts"]
        suite.run(
            TILE_X,
            None,
            Grid(slots // _QUADS, runs),
            **arguments,
            x=job.x,
            x_tiles=x_tiles,
            K=part.dims.columns,
            N=job.positions,
            picks=job.picks,
            tile_slots=self.tile_tokens,
            half_sums=int(part.layout.type.weights_per_scale < BLOCK),
        )
        return x_tiles

    def _runs_of_a_group(self, suite: Suite, part: Part, positions: int, places: int) -> int:
        """`places` counts the tiles of rows by slots."""
        whole_row = ceil_div(part.dims.columns, RUN_COLUMNS)
        split_runs = self.split_runs or _cheapest_split(self, suite.compute_units, part.dims, positions)[1]
        fits = self._partial_bytes(places, ceil_div(whole_row, split_runs)) <= suite.driver.info.max_buffer
        return split_runs if fits and places <= _MOST_SPLIT_TILES else whole_row

    def _partial_bytes(self, places: int, splits: int) -> int:
        return 4 * places * splits * self.tile_tokens * self.items

    def enqueue(self, suite: Suite, parts: Sequence[Part], job: Job) -> None:
        for part in parts:
            routing = route(suite, part, job.ids, job.positions, self.tile_tokens) if job.ids else None
            tiles = routing.most_tiles if routing else ceil_div(job.positions, self.tile_tokens)
            row_tiles = ceil_div(part.dims.rows, self.items)
            split_runs = self._runs_of_a_group(suite, part, job.positions, tiles * row_tiles)
            splits = ceil_div(part.dims.columns, split_runs * RUN_COLUMNS)
            partial_bytes = self._partial_bytes(tiles * row_tiles, splits)
            suite.run(
                self,
                part.layout,
                Grid(tiles * splits, row_tiles),
                **job.arguments(part),
                **routing_arguments(routing),
                x=job.x if self._quantises_x else self._tiled_x(suite, part, job, tiles, routing),
                partial_sums=suite.results("partial sums", partial_bytes // 4) if splits > 1 else None,
                arrivals=suite.counters(self.label(part.layout), _MOST_SPLIT_TILES),
                N=job.positions,
                picks=job.picks,
                tiles=tiles,
                split_runs=split_runs,
            )


@functools.lru_cache(maxsize=1024)
def _cheapest_split(product: SplitTiles, units: int, dims: Dims, positions: int) -> tuple[float, int]:
    """Its cost, and the runs that a work-group then takes."""
    options = _runs_to_a_split(dims.columns)
    return min((product._cost_of_splitting(units, dims, positions, runs), runs) for runs in options)
