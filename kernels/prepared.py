"""A product whose launches are worked out once and then repeated, since that work takes longer than a small product."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from repack.formats.geometry import Dims
from repack.kernels.device import BoundLaunches, Buffer, Gap, OpenLaunch
from repack.kernels.scratch import Role, StandIn
from repack.kernels.spec import Operands, Part, Product
from repack.kernels.suite import POISON, Launch, Suite, step_of

X, IDS, Y = (StandIn(name, Role.OPERAND) for name in ("x", "ids", "y"))
_OPERANDS = [X, IDS, Y]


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
        all_experts=dims.experts if call.ids_are_unchecked else 0,
    )

    def enqueue() -> None:
        if call.ids_are_unchecked and not call.product.marks_unknown_ids:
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
    """It holds no scratch buffer between calls, so the suite stays free to replace one with a larger.

    Its first call goes through the suite, which notes each kernel. Most products that get a second call get many, so
    that one has the driver bind the launches, if it can.
    """

    def __init__(self, suite: Suite, launches: Sequence[Launch]) -> None:
        self._suite = suite
        self._borrowed = {buffer: size for buffer, size in stand_ins(launches).items() if buffer not in _OPERANDS}
        self._launches = [
            (launch, _gaps(launch, _OPERANDS), _gaps(launch, list(self._borrowed))) for launch in launches
        ]
        self._steps = [step_of("running", launch.compiled.label) for launch in launches if launch.layout]
        self._unbound_calls = 0
        self._bound: BoundLaunches | None = None
        self._bound_scratch: object = None  # the version

    def enqueue(self, x: Buffer, ids: Buffer | None, y: Buffer, with_event: bool = False) -> Any:
        """Queue the launches. Return the event of the last if it is asked for and comes cheaply, and else None."""
        suite, operands = self._suite, (x, ids or x, y)  # without ids, no launch asks for them
        bound = self._bound or self._bind_on_second_call()
        if bound is None:
            self._submit(operands)
            return None
        if self._bound_scratch is not suite.scratch.version:
            self._bound_scratch = None  # in case this fails halfway
            bound.set_scratch(self._scratch())
            self._bound_scratch = suite.scratch.version
        if suite.watch:
            for step in self._steps:
                suite.watch(step)
        return bound.enqueue(operands, with_event)

    def _bind_on_second_call(self) -> BoundLaunches | None:
        """Bind the launches, unless some are cut into slices. Those run too long for the host's time to matter."""
        if self._unbound_calls == 1 and all(_is_whole(launch) for launch, _, _ in self._launches):
            self._bound = self._suite.driver.bind(
                [
                    OpenLaunch(launch.compiled, launch.slices[0][1], launch.items, launch.values, operands, scratch)
                    for launch, operands, scratch in self._launches
                ]
            )
        return self._bound

    def _scratch(self) -> list[Buffer]:
        suite = self._suite
        return [
            suite.counters(name, size) if role is Role.COUNTERS else suite.scratch(name, size)
            for (name, role), size in self._borrowed.items()
        ]

    def _submit(self, operands: Sequence[Buffer]) -> None:
        scratch = self._scratch()
        for launch, operand_gaps, scratch_gaps in self._launches:
            values = launch.values.copy()
            for argument, item in operand_gaps:
                values[argument] = operands[item]
            for argument, item in scratch_gaps:
                values[argument] = scratch[item]
            self._suite.submit(launch, values)
        self._unbound_calls += 1


def _is_whole(launch: Launch) -> bool:
    return [first_group for first_group, _ in launch.slices] == [(0, 0)]


def _gaps(launch: Launch, wanted: list[StandIn]) -> list[Gap]:
    """The arguments that are among these stand-ins."""
    return [
        Gap(argument, wanted.index(value.handle))
        for argument, value in enumerate(launch.values)
        if isinstance(value, Buffer) and isinstance(value.handle, StandIn) and value.handle in wanted
    ]
