"""Estimates how long a product takes, to choose its kernel and the shape of its launch. docs/kernels.md has the rule.

The unit is about a nanosecond of an H100 or H200, to whose timings the constants were fitted. Only their ratios matter.
All that the rule takes from a device is its number of compute units.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from repack.kernels.spec import ceil_div

LAUNCH = 1600.0
SHORT_LAUNCH = 5000.0  # with its work: quantising, routing or gathering
TRIP_TO_MEMORY = 1500.0
_GROUPS_AT_ONCE = 4  # in a compute unit; they wait for memory together
_ROWS = 32


class Rates(NamedTuple):
    """What a compute unit takes for one block of K."""

    decoding: float  # of 32 rows
    multiplying: float  # those by one token
    quantising: float = 0.0  # of one token, if each work-group does that for itself

    def of_group(self, rows: int, tokens: int, blocks: int) -> float:
        return blocks * (rows / _ROWS * (self.decoding + tokens * self.multiplying) + tokens * self.quantising)


def of_launch(units: int, groups: float, work: float, trips: float) -> float:
    """The busiest compute unit sets the time. `work` and `trips` to memory are those of a single work-group."""
    in_unit = ceil_div(round(groups), units)
    return LAUNCH + in_unit * work + ceil_div(in_unit, _GROUPS_AT_ONCE) * trips * TRIP_TO_MEMORY


class TileWork(NamedTuple):
    """What a launch of a product in bf16 has to do."""

    groups: float
    groups_at_once: int  # in a compute unit
    rows: int  # of a group, as are all but the last two
    slots: int
    filled_slots: float
    teams: int
    team_warps: int
    rounds_x: bool
    runs: int
    splits: int
    weight_bytes: float
    is_routed: bool


class TileRates(NamedTuple):
    """What a compute unit takes for the parts of a product in bf16."""

    decoding: float  # a run of 16 rows
    multiplying: float  # those by one slot
    rounding: float  # a run of one slot's activations
    copying: float  # the same, once `tile_x` has rounded them
    storing: float  # one sum of one team
    reading: float  # a byte of the weights
    starting: float  # a group
    turn: float  # a team's wait for a run's weights
    lone_warp: float  # how much longer work takes a single warp
    splitting: float  # the wait for the other groups' sums
    adding: float  # one of those
    tiling: float  # the launch of `tile_x`
    routing: float  # that of `route`


TILE_RATES = TileRates(
    decoding=32.0,
    multiplying=2.3,
    rounding=5.4,
    copying=0.18,
    storing=0.3,
    reading=0.032,
    starting=2300.0,
    turn=1400.0,
    lone_warp=2.5,
    splitting=1700.0,
    adding=0.0094,
    tiling=5100.0,
    routing=6300.0,
)


def of_tiles(units: int, work: TileWork, rates: TileRates = TILE_RATES) -> float:
    """Computing, reading and waiting overlap, but not perfectly, so their times add like the sides of a box."""
    in_unit, sums = ceil_div(round(work.groups), units), work.rows * work.slots
    feeding = work.filled_slots * rates.rounding if work.rounds_x else work.slots * rates.copying
    run = work.rows / 16 * (rates.decoding + max(8, work.slots) * rates.multiplying) + feeding
    computing = in_unit * (work.runs * run + work.teams * sums * rates.storing)
    reading = work.weight_bytes / units * rates.reading
    turn = rates.turn + run / work.team_warps * rates.lone_warp
    waiting = ceil_div(in_unit, work.groups_at_once) * (rates.starting + ceil_div(work.runs, work.teams) * turn)
    before = rates.tiling * (not work.rounds_x) + rates.routing * work.is_routed
    after = rates.splitting + in_unit * work.splits * sums * rates.adding if work.splits > 1 else 0.0
    return before + LAUNCH + math.hypot(computing, reading, waiting) + after


def expected_tiles(positions: int, experts: int, tile_slots: int) -> float:
    """Uneven picks leave some experts a tile that is not full."""
    if experts == 1:
        return ceil_div(positions, tile_slots)
    picked = min(experts, positions)
    return picked * max(1.0, positions / picked / tile_slots + 0.25)
