"""Estimates how long a product takes, to choose its kernel and the shape of its launch. docs/kernels.md has the rule.

The unit is about a nanosecond of an H100 or H200, to whose timings the constants were fitted. Only their ratios matter.
All that the rule takes from a device is its number of compute units.
"""

from __future__ import annotations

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
    rows: int  # of a group, as are the others
    slots: int
    filled_slots: float
    rounds_x: bool
    runs: int
    turns: int  # the runs of its busiest team
    splits: int
    weight_bytes: float  # of the whole launch


BF16 = {
    "decode": 18.0,
    "mult": 3.0,
    "rnd": 20.0,
    "copy": 4.0,
    "byte": 0.045,
    "start": 1500.0,
    "turn": 900.0,
    "add": 2500.0,
    "addr": 0.05,
    "prep": 3000.0,
    "route": 4000.0,
    "p": 2.0,
    "rest": 0.5,
}


def of_tiles(units: int, work: TileWork) -> float:
    c = BF16
    in_unit = ceil_div(round(work.groups), units)
    feeding = work.filled_slots * c["rnd"] if work.rounds_x else work.slots * c["copy"]
    issuing = in_unit * work.runs * (work.rows / 16 * (c["decode"] * 4 + max(8, work.slots) * c["mult"]) + feeding)
    reading = work.weight_bytes * c["byte"] / units
    waiting = ceil_div(in_unit, work.groups_at_once) * (c["start"] + work.turns * c["turn"])
    adding = c["add"] + work.splits * work.rows * work.slots * c["addr"] * in_unit if work.splits > 1 else 0.0
    return LAUNCH + float((issuing ** c["p"] + reading ** c["p"] + waiting ** c["p"]) ** (1 / c["p"])) + adding


def expected_tiles(positions: int, experts: int, tile_slots: int) -> float:
    """Uneven picks leave some experts a tile that is not full."""
    if experts == 1:
        return ceil_div(positions, tile_slots)
    picked = min(experts, positions)
    return picked * max(1.0, positions / picked / tile_slots + 0.25)
