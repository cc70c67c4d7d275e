"""How each kind of OpenCL product is launched, with the routing that batches of a bank need first."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from repack.formats.geometry import Dims
from repack.kernels.device import Buffer
from repack.kernels.opencl import costs
from repack.kernels.spec import (
    BLOCK,
    EMPTY_SLOT,
    MAX_PART_EXPERTS,
    Argument,
    Arithmetic,
    Kernel,
    LaunchGrid,
    Operands,
    Part,
    Product,
    Routing,
    ceil_div,
    numbers,
    reads,
    writes,
)
from repack.kernels.suite import MOST_GROUPS, Suite

TILE_SLOTS = 32
ROUTING_CONSTANTS = {"TILE_SLOTS": TILE_SLOTS, "EMPTY_SLOT": EMPTY_SLOT}
RUN_BLOCKS = 8
RUN_COLUMNS = RUN_BLOCKS * BLOCK
_PHONE_ITEMS = 64
_DOT_PRODUCTS = {"dot_ptx", "dot_khr", "dot_arm"}
_SPLITS = (2, 4, 8, 16, 32)
_MOST_PARTIAL_BYTES = 64 << 20
_SLOT_GROUP = 8  # the fewest slots that a tile multiplies on a GPU


@functools.cache
def _router(tile_slots: int) -> Kernel:
    return Kernel(
        name="route" if tile_slots == TILE_SLOTS else f"route_x{tile_slots}",
        entry="route",
        sources=("products/route",),
        arguments=reads("ids") | writes("slots", "experts", "count") | numbers("positions", "first_expert", "E"),
        items=1024,
        parameters={"MOST_EXPERTS": MAX_PART_EXPERTS, "TILE_SLOTS": tile_slots},
        local_bytes=2 * 4 * MAX_PART_EXPERTS,
    )


ROUTE = _router(TILE_SLOTS)
GATHER = Kernel(
    name="gather",
    entry="gather",
    sources=("products/gather",),
    arguments=reads("codes", "scales", "slots", "count") | writes("slot_codes", "slot_scales") | numbers("K", "picks"),
)
ADD_SPLITS = Kernel(
    name="add_splits",
    entry="add_splits",
    sources=("products/add_splits",),
    arguments=reads("partial") | writes("y") | numbers("M", "y_stride", "y_first", "N", "splits"),
)


def _wanted_items(suite: Suite, kernel: Kernel) -> int:
    """Large work-groups are known to pay on NVIDIA's GPUs and on CPUs. Elsewhere they cost a kernel registers."""
    on_cpu = suite.driver.info.type == "cpu" and not suite.portable
    return kernel.items if on_cpu or "dot_ptx" in suite.features else _PHONE_ITEMS


def _multiplied_slots(suite: Suite, filled: float, together: int) -> float:
    """Count a tile's slots that cost time. A GPU multiplies so many together, empty or not, and a CPU each alone."""
    if suite.driver.info.type == "cpu":
        return filled
    return ceil_div(round(filled) or 1, together) * together


def _integer_work(
    suite: Suite,
    part: Part,
    positions: int,
    *,
    groups: int,
    items: int,
    rows: int,
    tokens: float,
    blocks: int,
    trips: float,
) -> costs.IntegerWork:
    kind = part.layout.type
    return costs.IntegerWork(
        units=suite.compute_units,
        groups=groups,
        items=items,
        rows=rows,
        tokens=tokens,
        blocks=blocks,
        trips=trips,
        weight_bytes=costs.weight_bytes(part.layout, part.dims, positions),
        group_bytes=rows * blocks * costs.block_bytes(part.layout),
        has_codebook=kind.has_codebook,
        has_scales_by_halves=kind.weights_per_scale < BLOCK,
        lacks_dot_product=not suite.features & _DOT_PRODUCTS,
        is_routed=part.dims.experts > 1,
        is_split=blocks < part.dims.columns // BLOCK,
    )


def most_routed_tiles(positions: int, experts: int, tile_slots: int) -> int:
    return positions // tile_slots + min(experts, positions)


def route(suite: Suite, part: Part, ids: Buffer, positions: int, tile_slots: int = TILE_SLOTS) -> Routing:
    router = _router(tile_slots)
    tiles = most_routed_tiles(positions, part.dims.experts, tile_slots)
    routing = Routing(
        slots=suite.scratch("slots", 4 * tile_slots * tiles),
        experts=suite.scratch("experts", 2 * tiles),
        tiles_in_use=suite.scratch("count", 4),
        most_tiles=tiles,
        tile_slots=tile_slots,
        router=router.name,
    )
    suite.run(
        router,
        None,
        LaunchGrid(1, items=suite.fitting_items(router, None, _wanted_items(suite, router))),
        ids=ids,
        slots=routing.slots,
        experts=routing.experts,
        count=routing.tiles_in_use,
        positions=positions,
        first_expert=part.region.experts.start,
        E=part.dims.experts,
    )
    return routing


def routing_arguments(routing: Routing | None) -> dict[str, Argument]:
    if routing is None:
        return {"slots": None, "experts": None, "count": None, "routed": 0}
    return {"slots": routing.slots, "experts": routing.experts, "count": routing.tiles_in_use, "routed": 1}


def _gather(
    suite: Suite, routing: Routing, codes: Buffer, scales: Buffer, columns: int, picks: int
) -> tuple[Buffer, Buffer]:
    slots = TILE_SLOTS * routing.most_tiles
    slot_codes = suite.scratch("slot codes", slots * columns)
    slot_scales = suite.scratch("slot scales", slots * columns // BLOCK * 8)
    suite.run(
        GATHER,
        None,
        LaunchGrid(slots, group_work=columns),
        codes=codes,
        scales=scales,
        slots=routing.slots,
        count=routing.tiles_in_use,
        slot_codes=slot_codes,
        slot_scales=slot_scales,
        K=columns,
        picks=picks,
    )
    return slot_codes, slot_scales


@dataclass(frozen=True, eq=False, kw_only=True)
class MatVec(Product):
    tiles_go_first: bool = False
    rates: costs.IntegerRates = costs.MATVEC
    group_rows: int | None = None  # if they are not to follow from the device and the shape

    def _items(self, suite: Suite, part: Part) -> int:
        return suite.fitting_items(self, part.layout, _wanted_items(suite, self))

    def _row_choices(self, part: Part, items: int) -> list[int]:
        """For a work-group, from the most down to those that leave its items a run each of what is staged."""
        runs = min(self.parameters["STAGED_BLOCKS"] // RUN_BLOCKS, ceil_div(part.dims.columns, RUN_COLUMNS))
        most_halvings = (min(items, runs) - 1).bit_length()
        return [items >> halvings for halvings in range(most_halvings + 1)]

    def _rows(self, suite: Suite, part: Part, items: int, tiles: int) -> int:
        """More rows to a group share its quantising. Fewer give more groups."""
        choices = self._row_choices(part, items)
        enough_groups = 1.5 * suite.compute_units
        enough = (rows for rows in choices if rows <= 64 and ceil_div(part.dims.rows, rows) * tiles >= enough_groups)
        return self.group_rows or next(enough, choices[-1])

    def work(self, suite: Suite, part: Part, positions: int) -> costs.IntegerWork:
        items, tokens, blocks = _wanted_items(suite, self), self.tile_tokens, part.dims.columns // BLOCK
        tiles = ceil_div(positions, tokens)
        rows = self._rows(suite, part, items, tiles)
        groups, trips = ceil_div(part.dims.rows, rows) * tiles, blocks * (rows / RUN_BLOCKS + tokens) / items
        slots = _multiplied_slots(suite, positions / tiles, together=tokens)
        return _integer_work(
            suite, part, positions, groups=groups, items=items, rows=rows, tokens=slots, blocks=blocks, trips=trips
        )

    def cost(self, suite: Suite, part: Part, positions: int, routed: bool) -> float:
        return self.work(suite, part, positions).cost(self.rates)

    def other_launches(self, suite: Suite, part: Part) -> list[Product]:
        choices = self._row_choices(part, self._items(suite, part))
        return [dataclasses.replace(self, group_rows=rows) for rows in choices]

    def enqueue(self, suite: Suite, parts: Sequence[Part], operands: Operands) -> None:
        tiles = ceil_div(operands.positions, self.tile_tokens)
        count = {"N": operands.positions} if self.is_batched else {}
        for part in parts:
            items = self._items(suite, part)
            rows = self._rows(suite, part, items, tiles)
            work = self.group_work(rows, part.dims.columns)
            grid = LaunchGrid(ceil_div(part.dims.rows, rows), tiles, items=items, group_work=work)
            suite.run(self, part.layout, grid, **operands.matvec_arguments(part), group_rows=rows, **count)


@dataclass(frozen=True, eq=False, kw_only=True)
class FloatTiles(Product):
    def enqueue(self, suite: Suite, parts: Sequence[Part], operands: Operands) -> None:
        for part in parts:
            grid = self.tile_grid(part, ceil_div(operands.positions, self.tile_tokens), tile_rows=self.items)
            suite.run(self, part.layout, grid, **operands.arguments(part), x=operands.x, N=operands.positions)


@dataclass(frozen=True, eq=False, kw_only=True)
class IntegerTiles(Product):
    arithmetic: Arithmetic = Arithmetic.Q8_1
    tile_tokens: int = TILE_SLOTS
    rates: costs.IntegerRates

    def work(self, suite: Suite, part: Part, positions: int, splits: int = 1) -> costs.IntegerWork:
        rows, blocks = self.items, ceil_div(part.dims.columns // BLOCK, splits)
        tiles = costs.expected_tiles(positions, part.dims.experts, TILE_SLOTS)
        slots = _multiplied_slots(suite, positions / tiles, together=_SLOT_GROUP)
        groups = round(tiles * ceil_div(part.dims.rows, rows) * splits)
        trips = blocks / self.parameters["STAGED_BLOCKS"]
        return _integer_work(
            suite, part, positions, groups=groups, items=rows, rows=rows, tokens=slots, blocks=blocks, trips=trips
        )

    def cost(self, suite: Suite, part: Part, positions: int, routed: bool) -> float:
        return self.work(suite, part, positions).cost(self.rates)

    def enqueue(self, suite: Suite, parts: Sequence[Part], operands: Operands) -> None:
        columns = parts[0].dims.columns
        codes, scales = suite.quantize(operands.x, operands.positions // operands.picks * columns // BLOCK)
        for part in parts:
            routing = route(suite, part, operands.ids, operands.positions) if operands.ids else None
            tiles = routing.most_tiles if routing else ceil_div(operands.positions, TILE_SLOTS)
            x = _gather(suite, routing, codes, scales, columns, operands.picks) if routing else (codes, scales)
            arguments = operands.arguments(part) | routing_arguments(routing)
            arguments.update(planes=self._planes(suite, part), x_codes=x[0], x_scales=x[1], N=operands.positions)
            suite.run(self, part.layout, self.tile_grid(part, tiles, tile_rows=self.items), **arguments)

    def _planes(self, suite: Suite, part: Part) -> list[Buffer]:
        if not self.reads_image:
            return part.planes
        if part.code_image is None:
            part.code_image = suite.driver.image(part.planes[0])
        return [part.code_image, *part.planes[1:]]


@dataclass(frozen=True, eq=False, kw_only=True)
class SplitTiles(IntegerTiles):
    """Several work-groups share K, for a matrix that has too few tiles to keep a device busy."""

    takes_ids: bool = False
    splits: int | None = None  # if the cost rule is not to choose

    def _split_blocks(self, dims: Dims, splits: int) -> int:
        stage = self.parameters["STAGED_BLOCKS"]
        return ceil_div(dims.columns // BLOCK, splits * stage) * stage

    def _possible_splits(self, suite: Suite, dims: Dims, positions: int) -> list[int]:
        """Those that leave each group some work, and whose sums and grid fit. One is always possible."""
        most_bytes = min(_MOST_PARTIAL_BYTES, suite.driver.info.max_buffer)
        most = min(most_bytes // (4 * positions * dims.rows), MOST_GROUPS // ceil_div(dims.rows, self.items))
        counts = {ceil_div(dims.columns // BLOCK, self._split_blocks(dims, splits)) for splits in _SPLITS}
        return sorted(count for count in counts if count <= most) or [1]

    def _cheapest(self, suite: Suite, part: Part, positions: int) -> tuple[float, int]:
        """Its cost, and the number of splits."""
        options = [self.splits] if self.splits else self._possible_splits(suite, part.dims, positions)
        return min((self.work(suite, part, positions, splits).cost(self.rates), splits) for splits in options)

    def cost(self, suite: Suite, part: Part, positions: int, routed: bool) -> float:
        cost, splits = self._cheapest(suite, part, positions)
        return cost if splits > 1 else math.inf

    def other_launches(self, suite: Suite, part: Part) -> list[Product]:
        return [dataclasses.replace(self, splits=splits) for splits in self._possible_splits(suite, part.dims, 1)]

    def enqueue(self, suite: Suite, parts: Sequence[Part], operands: Operands) -> None:
        positions, blocks = operands.positions, parts[0].dims.columns // BLOCK
        codes, scales = suite.quantize(operands.x, positions * blocks)
        for part in parts:
            rows, whole = part.dims.rows, operands.arguments(part)
            split_blocks = self._split_blocks(part.dims, self._cheapest(suite, part, positions)[1])
            splits = ceil_div(blocks, split_blocks)
            partial = suite.results("partial sums", splits * positions * rows)
            work = self.group_work(self.items, split_blocks * BLOCK)
            grid = LaunchGrid(ceil_div(positions, TILE_SLOTS), ceil_div(rows, self.items) * splits, group_work=work)
            arguments = whole | routing_arguments(None)
            arguments.update(y=partial, y_stride=rows, y_first=0)
            arguments.update(x_codes=codes, x_scales=scales, N=positions, split_blocks=split_blocks)
            suite.run(self, part.layout, grid, **arguments)
            results = {name: whole[name] for name in ("y", "M", "y_stride", "y_first")}
            suite.run_flat(ADD_SPLITS, None, positions * rows, partial=partial, **results, N=positions, splits=splits)
