"""A product whose launches are worked out once and then repeated, since that work takes longer than a small product."""

from __future__ import annotations

from collections.abc import Sequence

from repack.kernels.device import Buffer
from repack.kernels.scratch import Role, StandIn
from repack.kernels.suite import Launch, Suite

X, IDS, Y = (StandIn(name, Role.OPERAND) for name in ("x", "ids", "y"))


def stand_ins(launches: Sequence[Launch]) -> dict[StandIn, int]:
    """The buffers that recorded launches still need, each with its size in bytes."""
    sizes: dict[StandIn, int] = {}
    for launch in launches:
        for value in launch.values:
            if isinstance(value, Buffer) and isinstance(value.handle, StandIn):
                sizes[value.handle] = max(value.nbytes, sizes.get(value.handle, 0))
    return sizes


class PreparedProduct:
    """It holds no scratch buffer between calls, so the suite stays free to replace one with a larger."""

    def __init__(self, suite: Suite, launches: Sequence[Launch]) -> None:
        self._suite = suite
        of_suite = {buffer: size for buffer, size in stand_ins(launches).items() if buffer.role is not Role.OPERAND}
        sources = {Role.SCRATCH: lambda name, size: suite.scratch(name, size), Role.COUNTERS: suite.counters}
        self._borrowed = [(sources[buffer.role], buffer.name, size) for buffer, size in of_suite.items()]
        order = [X, IDS, Y, *of_suite]
        self._launches = [(launch, _gaps(launch, order)) for launch in launches]

    def enqueue(self, x: Buffer, ids: Buffer | None, y: Buffer) -> None:
        buffers = [x, ids or x, y]  # without ids, no launch asks for them
        for source, name, size in self._borrowed:
            buffers.append(source(name, size))
        for launch, gaps in self._launches:
            values = launch.values.copy()
            for argument, buffer in gaps:
                values[argument] = buffers[buffer]
            self._suite.submit(launch, values)


def _gaps(launch: Launch, order: list[StandIn]) -> list[tuple[int, int]]:
    """The place of each argument that is a stand-in, with that of the stand-in in `order`."""
    return [
        (argument, order.index(value.handle))
        for argument, value in enumerate(launch.values)
        if isinstance(value, Buffer) and isinstance(value.handle, StandIn)
    ]
