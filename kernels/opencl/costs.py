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
from repack.kernels.spec import BLOCK, ceil_div

_LAUNCH = 1600.0
# What a product saves if it marks unknown ids itself. Only calls whose ids stay on the device have that launch.
SPARED_FILL = _LAUNCH / 2


def _overlapped(computing: float, reading: float, waiting: float) -> float:
    """The three overlap, but not perfectly, so their times add like the sides of a box."""
    time: float = (computing**2 + reading**2 + waiting**2) ** 0.5
    return time


def _expected_experts(positions: int, experts: int) -> float:
    """How many different ones are among so many random picks."""
    return experts * (1 - math.pow(1 - 1 / experts, positions))


def block_bytes(layout: Layout) -> float:
    return BLOCK * layout.type.nbytes / layout.type.weights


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
    tokens: float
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


class FewRates(NamedTuple):
    """What a compute unit takes for the parts of a product of a few tokens on tensor cores."""

    decoding: float  # a warp's turn
    lopsided: float  # more, for such a type
    looking_up: float  # more, for a codebook
    by_halves: float  # more, with a scale for each half of a block
    gathering: float  # more, for scattered scales
    multiplying: float  # more, for each slot
    feeding: float  # a block of one slot, from local memory to a warp
    rounding: float  # a block of one slot's activations, for a team
    preparing: float  # a warp, before and after its turns
    reading: float  # a byte of the weights
    rereading: float  # the same, by each group
    starting: float  # a group
    trip: float  # a team's wait for a turn's weights
    lone_warp: float  # how much longer work takes a single warp
    meeting: float  # the other splits, in one round
    handing_in: float  # one sum of a group in that round
    routing: float  # the launch of `route`


class FewWork(NamedTuple):
    """What such a product has to do."""

    units: int
    groups: int
    groups_at_once: int  # in a compute unit
    team_warps: int  # of a group, as are all down to `turns`
    teams: int
    warp_rows: int
    slots: int
    filled_slots: float
    turns: int
    turn_blocks: int  # of each row
    rounds: int  # in which the splits meet
    weight_bytes: float
    block_bytes: float
    is_lopsided: bool
    has_codebook: bool
    has_scales_by_halves: bool
    has_scattered_scales: bool
    is_routed: bool

    def cost(self, rates: FewRates) -> float:
        in_unit = ceil_div(self.groups, self.units)
        rows, blocks = self.team_warps * self.warp_rows, self.turn_blocks
        decoding = rates.decoding + self.is_lopsided * rates.lopsided + self.has_codebook * rates.looking_up
        decoding = decoding + self.has_scales_by_halves * rates.by_halves + self.has_scattered_scales * rates.gathering
        of_warp = decoding + self.slots * (rates.multiplying + blocks * rates.feeding)
        turn = self.team_warps * of_warp + self.filled_slots * blocks * rates.rounding
        computing = in_unit * (self.turns * turn + self.teams * self.team_warps * rates.preparing)
        group_bytes = self.turns * blocks * rows * self.block_bytes
        reading = self.weight_bytes / self.units * rates.reading + in_unit * group_bytes * rates.rereading
        wait = rates.trip + turn / self.team_warps * rates.lone_warp
        waiting = ceil_div(in_unit, self.groups_at_once) * (rates.starting + ceil_div(self.turns, self.teams) * wait)
        adding = self.rounds * (rates.meeting + in_unit * rows * self.slots * rates.handing_in)
        return self.is_routed * rates.routing + adding + _LAUNCH + _overlapped(computing, reading, waiting)


class Bf16Rates(NamedTuple):
    """What a compute unit takes for the parts of a product of many tokens in bf16."""

    decoding: float  # a run of 16 rows
    in_f32: float  # more, for a lopsided type
    looking_up: float  # more, for a codebook
    multiplying: float  # those by one slot
    storing: float  # one sum
    reading: float  # a byte of the weights
    starting: float  # a group
    turn: float  # its wait for a run's weights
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
    warps: int
    runs: int
    splits: int
    weight_bytes: float
    is_lopsided: bool
    has_codebook: bool
    is_routed: bool

    def cost(self, rates: Bf16Rates) -> float:
        in_unit, sums = ceil_div(self.groups, self.units), self.rows * self.slots
        decoding = rates.decoding + self.is_lopsided * rates.in_f32 + self.has_codebook * rates.looking_up
        run = self.rows / 16 * (decoding + self.slots * rates.multiplying)
        computing = in_unit * (self.runs * run + sums * rates.storing)
        reading = self.weight_bytes / self.units * rates.reading
        turn = rates.turn + run / self.warps * rates.lone_warp
        waiting = ceil_div(in_unit, self.groups_at_once) * (rates.starting + self.runs * turn)
        exchanging = in_unit * sums * (rates.handing_in + self.splits * rates.adding)
        adding = (self.splits > 1) * (rates.splitting + exchanging)
        others = rates.tiling + self.is_routed * rates.routing + adding
        return others + _LAUNCH + _overlapped(computing, reading, waiting)


# As benchmarks/fit_costs.py prints them.
MATVEC = IntegerRates(
    before=539.0,
    decoding=2.48,
    looking_up=7.58,
    multiplying=1.72,
    by_halves=0.674,
    in_plain_code=16.4,
    staging=4.66,
    reading=0.0167,
    rereading=0.0182,
    storing=0.335,
    starting=2110.0,
    trip=133.0,
    lone_warp=9.41,
    items_at_once=846.0,
    routing=0.0,
    splitting=0.0,
)
DP4A = IntegerRates(
    before=5680.0,
    decoding=0.121,
    looking_up=12.0,
    multiplying=3.28,
    by_halves=0.00502,
    in_plain_code=13.6,
    staging=1.12,
    reading=0.0491,
    rereading=0.000416,
    storing=0.145,
    starting=1360.0,
    trip=2540.0,
    lone_warp=6.52,
    items_at_once=563.0,
    routing=36500.0,
    splitting=1480.0,
)
MMA = IntegerRates(
    before=8230.0,
    decoding=1.45,
    looking_up=3.5,
    multiplying=0.609,
    by_halves=0.619,
    in_plain_code=0.0,
    staging=0.907,
    reading=0.00315,
    rereading=0.0442,
    storing=0.384,
    starting=366.0,
    trip=1170.0,
    lone_warp=1.62,
    items_at_once=306.0,
    routing=4690.0,
    splitting=0.0,
)
BF16 = Bf16Rates(
    decoding=35.5,
    in_f32=18.6,
    looking_up=17.3,
    multiplying=2.26,
    storing=0.273,
    reading=0.0413,
    starting=31.2,
    turn=90.3,
    lone_warp=5.97,
    splitting=1500.0,
    handing_in=0.023,
    adding=0.000659,
    tiling=5280.0,
    routing=9130.0,
)
FEW_IN_Q8_1 = FewRates(
    decoding=26.6,
    lopsided=7.59,
    looking_up=51.4,
    by_halves=23.2,
    gathering=4.63,
    multiplying=3.14,
    feeding=1.12,
    rounding=0.0354,
    preparing=81.5,
    reading=0.0304,
    rereading=0.000728,
    starting=1510.0,
    trip=814.0,
    lone_warp=0.561,
    meeting=467.0,
    handing_in=0.00861,
    routing=5500.0,
)
FEW_IN_BF16 = FewRates(
    decoding=1.02,
    lopsided=38.2,
    looking_up=8.84,
    by_halves=16.4,
    gathering=42.8,
    multiplying=4.95,
    feeding=0.00305,
    rounding=0.461,
    preparing=107.0,
    reading=0.0246,
    rereading=0.00968,
    starting=1880.0,
    trip=580.0,
    lone_warp=3.23,
    meeting=360.0,
    handing_in=0.0876,
    routing=4050.0,
)
