"""A product whose launches are worked out once and then repeated, since that work takes longer than a small product."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from repack.formats.geometry import Dims
from repack.kernels.device import Buffer
from repack.kernels.scratch import Role, StandIn
from repack.kernels.spec import Operands, Part, Product
from repack.kernels.suite import POISON, Launch, Suite

X, IDS, Y = (StandIn(name, Role.OPERAND) for name in ("x", "ids", "y"))


class Call(NamedTuple):
    """All that decides the launches of a tensor's product."""

    product: Product
    positions: int
    picks: int  # the positions that share a row of x
    routed: bool
    ids_are_unchecked: bool = False


def launches_of(suite: Suite, parts: Sequence[Part], dims: Dims, call: Call) -> list[Launch]:
    """Record a call's launches, with stand-ins for its operands."""
    positions, results = call.positions, call.positions * dims.rows
    operands = Operands(
        x=Buffer(X, 4 * (positions // call.picks) * dims.columns),
        ids=Buffer(IDS, 4 * positions) if call.routed else None,
        y=Buffer(Y, 4 * results),
        positions=positions,
        picks=call.picks,
        y_stride=dims.rows,
    )

    def enqueue() -> None:
        if call.ids_are_unchecked:  # no kernel writes the results of an expert that does not exist
            suite.fill(operands.y, results, POISON)
        call.product.enqueue(suite, parts, operands)

    return suite.record(enqueue)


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
        self._borrowed = [(buffer.role is Role.COUNTERS, buffer.name, size) for buffer, size in of_suite.items()]
        order = [X, IDS, Y, *of_suite]
        self._launches = [(launch, _gaps(launch, order)) for launch in launches]

    def enqueue(self, x: Buffer, ids: Buffer | None, y: Buffer) -> None:
        suite, buffers = self._suite, [x, ids or x, y]  # without ids, no launch asks for them
        for are_counters, name, size in self._borrowed:
            buffers.append(suite.counters(name, size) if are_counters else suite.scratch(name, size))
        for launch, gaps in self._launches:
            values = launch.values.copy()
            for argument, buffer in gaps:
                values[argument] = buffers[buffer]
            suite.submit(launch, values)


def _gaps(launch: Launch, order: list[StandIn]) -> list[tuple[int, int]]:
    """The place of each argument that is a stand-in, with that of the stand-in in `order`."""
    return [
        (argument, order.index(value.handle))
        for argument, value in enumerate(launch.values)
        if isinstance(value, Buffer) and isinstance(value.handle, StandIn)
    ]
