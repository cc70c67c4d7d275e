"""Keeps launches within what a device allows: its work-groups, its local memory, and the patience of its watchdog."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from repack.formats.errors import NoDeviceError
from repack.formats.geometry import Dims
from repack.kernels.device import DeviceInfo
from repack.kernels.spec import LaunchGrid

UNLIMITED = 1 << 62
MAX_POSITIONS = 4096  # in one launch for NumPy arrays; verify launches as many
# A core of the slowest phone GPUs takes about 0.2 s for this many multiply-adds. Mali's drivers allow from 0.5 s.
_WORK_PER_SMALL_CORE = 1 << 27
_ASSUMED_CORES = 4
# A discrete GPU's speed grows with its memory, which every API tells. Windows allows a launch 2 s.
_WORK_PER_BYTE = 4


def compute_units(info: DeviceInfo) -> int:
    return info.compute_units or _ASSUMED_CORES


def launch_budget(info: DeviceInfo) -> int:
    """The most multiply-adds for one launch. A GPU's driver resets it when a launch runs too long."""
    if info.type == "cpu" or info.simulated:
        return UNLIMITED
    if info.shares_host_memory or not info.memory:
        return _WORK_PER_SMALL_CORE * compute_units(info)
    return _WORK_PER_BYTE * info.memory


def most_positions(info: DeviceInfo, dims: Dims) -> int:
    """The positions of a NumPy array that one launch takes."""
    return min(MAX_POSITIONS, info.max_buffer // (4 * max(dims.rows, dims.columns)))


class Slice(NamedTuple):
    first_group: tuple[int, int]
    groups: tuple[int, int]


def most_groups(grid: LaunchGrid, budget: int) -> int:
    return max(1, budget // grid.group_work)


def slices(grid: LaunchGrid, budget: int) -> Iterable[Slice]:
    """Rectangles of groups that cover the grid, each within the budget or else a single group."""
    if grid.width * grid.height * grid.group_work <= budget:
        return [Slice((0, 0), (grid.width, grid.height))]
    most = most_groups(grid, budget)
    width = min(grid.width, most)
    height = most // width
    return (
        Slice(first_group=(x, y), groups=(min(width, grid.width - x), min(height, grid.height - y)))
        for y in range(0, grid.height, height)
        for x in range(0, grid.width, width)
    )


def require_local_memory(info: DeviceInfo, label: str, nbytes: int) -> None:
    if nbytes > info.local_memory:
        raise NoDeviceError(
            f"{label} needs {nbytes:,} bytes of local memory, and {info.name!r} has {info.local_memory:,};"
            " use another device"
        )


def require_items(info: DeviceInfo, label: str, items: int, allowed: int) -> None:
    if items > allowed:
        raise NoDeviceError(
            f"{label} needs work-groups of {items} items, and {info.name!r} allows it {allowed}; use another device"
        )
