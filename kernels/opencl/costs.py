"""Estimates how long a product takes, to choose its kernel and the shape of its launch.

docs/internals/cost-rule.md has the rule.

The unit is about a nanosecond of an H200, to whose timings benchmarks/fit_costs.py fits the rates. Only their ratios
matter. That script gives these formulas arrays, so they multiply by truth values where other code would branch.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from repack.formats.geometry import Dims
from repack.formats.layouts import Layout
from repack.kernels.spec import ceil_div

_LAUNCH = 1600.0


def _overlapped(computing: float, reading: float, waiting: float) -> float:
    """The three overlap, but not perfectly, so their times add like the sides of a box."""
    time: float = (computing**2 + reading**2 + waiting**2) ** 0.5
    return time


def _expected_experts(positions: int, experts: int) -> float:
    """How many different ones are among so many random picks."""
    return experts * (1 - math.pow(1 - 1 / experts, positions))


def weight_bytes(layout: Layout, dims: Dims, positions: int) -> float:
    """Estimate the bytes of the experts that so many positions pick."""
    of_one = sum(layout.plane_bytes(plane, dims._replace(experts=1)) for plane in layout.kernel_planes)
    return of_one * _expected_experts(positions, dims.experts)


def expected_tiles(positions: int, experts: int, tile_slots: int) -> float:
    """Random picks leave an expert's last tile about half empty."""
    if experts == 1:
        return ceil_div(positions, tile_slots)
    picked = _expected_experts(positions, experts)
    return picked * max(1.0, positions / picked / tile_slots + 0.45)


class IntegerRates(NamedTuple):
    """What a compute unit takes for the parts of a product with q8_1 activations."""

    before: float  # the launch that quantises, or whatever else a product takes however small it is
    decoding: float  # a block of 32 rows
    looking_up: float  # more, for a codebook
    multiplying: float  # those by one token
    by_halves: float  # more, with a scale for each half of a block
    in_plain_code: float  # more, without a dot product in hardware
    staging: float  # a block of one token, in a group
    reading: float  # a byte of the weights
    rereading: float  # the same, by each tile of tokens
    storing: float  # a sum
    starting: float  # a group
    trip: float  # to memory
    lone_warp: float  # how much longer work takes a single warp
    items_at_once: float  # in the unit, which wait together
    routing: float = 0.0  # the launches of `route` and `gather`
    splitting: float = 0.0  # that of `add_splits`


class IntegerWork(NamedTuple):
    """What such a product has to do."""

    units: int
    groups: int
    items: int  # of a group, as are all down to `trips`
    rows: int
    tokens: int
    blocks: int
    trips: float
    weight_bytes: float
    group_bytes: float  # of the weights
    has_codebook: bool
    has_scales_by_halves: bool
    lacks_dot_product: bool
    is_routed: bool
    is_split: bool

    def cost(self, rates: IntegerRates) -> float:
        """The busiest compute unit sets the time."""
        in_unit = ceil_div(self.groups, self.units)
        decoding = rates.decoding + self.has_codebook * rates.looking_up
        multiplying = rates.multiplying + self.has_scales_by_halves * rates.by_halves
        multiplying = multiplying + self.lacks_dot_product * rates.in_plain_code
        block = self.rows / 32 * (decoding + self.tokens * multiplying) + self.tokens * rates.staging
        group = self.blocks * block + self.rows * self.tokens * rates.storing
        reading = self.weight_bytes / self.units * rates.reading + in_unit * self.group_bytes * rates.rereading
        turns = (1 + (in_unit * self.items / rates.items_at_once) ** 4) ** 0.25  # at least one
        waiting = turns * (rates.starting + self.trips * rates.trip + group * 32 / self.items * rates.lone_warp)
        others = rates.before + self.is_routed * rates.routing + self.is_split * rates.splitting
        return others + _LAUNCH + _overlapped(in_unit * group, reading, waiting)


class Bf16Rates(NamedTuple):
    """What a compute unit takes for the parts of a product in bf16."""

    decoding: float  # a run of 16 rows
    in_f32: float  # more, for a lopsided type
    looking_up: float  # more, for a codebook
    multiplying: float  # those by one slot
    rounding: float  # a run of one slot's activations
    copying: float  # the same, once `tile_x` has rounded them
    storing: float  # one sum of one team
    reading: float  # a byte of the weights
    starting: float  # a group
    turn: float  # a team's wait for a run's weights
    lone_warp: float  # how much longer work takes a single warp
    splitting: float  # the wait for the other groups' sums
    handing_in: float  # one sum of a group, for them
    adding: float  # one of theirs
    tiling: float  # the launch of `tile_x`
    routing: float  # that of `route`


class Bf16Work(NamedTuple):
    """What such a product has to do."""

    units: int
    groups: int
    groups_at_once: int  # in a compute unit
    rows: int  # of a group, as are all down to `runs`
    slots: int
    multiplied_slots: int
    filled_slots: float
    teams: int
    team_warps: int
    rounds_x: bool
    runs: int
    splits: int
    weight_bytes: float
    is_lopsided: bool
    has_codebook: bool
    is_routed: bool

    def cost(self, rates: Bf16Rates) -> float:
        in_unit, sums, copies_x = ceil_div(self.groups, self.units), self.rows * self.slots, 1 - self.rounds_x
        feeding = self.rounds_x * self.filled_slots * rates.rounding + copies_x * self.slots * rates.copying
        decoding = rates.decoding + self.is_lopsided * rates.in_f32 + self.has_codebook * rates.looking_up
        run = self.rows / 16 * (decoding + self.multiplied_slots * rates.multiplying) + feeding
        computing = in_unit * (self.runs * run + self.teams * sums * rates.storing)
        reading = self.weight_bytes / self.units * rates.reading
        turn = rates.turn + run / self.team_warps * rates.lone_warp
        waiting = ceil_div(in_unit, self.groups_at_once) * (rates.starting + ceil_div(self.runs, self.teams) * turn)
        exchanging = in_unit * sums * (rates.handing_in + self.splits * rates.adding)
        adding = (self.splits > 1) * (rates.splitting + exchanging)
        others = copies_x * rates.tiling + self.is_routed * rates.routing + adding
        return others + _LAUNCH + _overlapped(computing, reading, waiting)


# As benchmarks/fit_costs.py prints them.
MATVEC = IntegerRates(
    before=931.0,
    decoding=1.35,
    looking_up=7.68,
    multiplying=2.25,
    by_halves=0.571,
    in_plain_code=15.4,
    staging=3.49,
    reading=0.0177,
    rereading=0.0163,
    storing=0.419,
    starting=1600.0,
    trip=230.0,
    lone_warp=9.65,
    items_at_once=655.0,
    routing=0.0,
    splitting=0.0,
)
DP4A = IntegerRates(
    before=3680.0,
    decoding=0.123,
    looking_up=13.4,
    multiplying=3.21,
    by_halves=0.0045,
    in_plain_code=13.1,
    staging=1.01,
    reading=0.0453,
    rereading=0.000532,
    storing=0.133,
    starting=1480.0,
    trip=2290.0,
    lone_warp=6.69,
    items_at_once=531.0,
    routing=37200.0,
    splitting=2690.0,
)
MMA = IntegerRates(
    before=3560.0,
    decoding=1.35,
    looking_up=0.594,
    multiplying=0.924,
    by_halves=0.205,
    in_plain_code=0.0,
    staging=1.04,
    reading=0.0518,
    rereading=0.00722,
    storing=0.225,
    starting=242.0,
    trip=1160.0,
    lone_warp=3.98,
    items_at_once=296.0,
    routing=8330.0,
    splitting=0.0,
)
BF16 = Bf16Rates(
    decoding=39.8,
    in_f32=49.4,
    looking_up=37.1,
    multiplying=2.35,
    rounding=8.83,
    copying=0.0855,
    storing=0.0861,
    reading=0.0293,
    starting=1990.0,
    turn=793.0,
    lone_warp=4.52,
    splitting=1030.0,
    handing_in=0.0971,
    adding=0.00682,
    tiling=4010.0,
    routing=5510.0,
)
