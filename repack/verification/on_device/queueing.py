"""Runs many small cases without waiting for each. Their results lie in one buffer, which is poisoned and read once.

    rows of y:   | case 0 | guard | case 1 | guard | ...

A guard is a row that no kernel may write. While the device works on one group of cases, the host judges the last.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from repack.formats.arrays import Array
from repack.formats.limits import MIB
from repack.kernels.device import Buffer
from repack.kernels.spec import Operands, Product
from repack.kernels.suite import POISON
from repack.verification.cases import Case, joined_cases
from repack.verification.judging import first_wrong
from repack.verification.on_device.launches import writes_outside
from repack.verification.on_device.loaded import altered
from repack.verification.on_device.trials import Trials
from repack.verification.reports import Failure

_GROUP_BYTES = 2 * MIB  # of results
_MOST_INPUTS = 32  # in a group


class Queued(NamedTuple):
    """A product, on the first tokens of a case. Those that share their case share its upload."""

    product: Product
    whole_case: Case
    case: Case

    @classmethod
    def of(cls, product: Product, case: Case, tokens: int | None = None) -> Queued:
        return cls(product, case, case if tokens is None else case.first(tokens))


def _groups(trials: Trials, queue: Sequence[Queued]) -> Iterator[list[Queued]]:
    most_rows = min(_GROUP_BYTES, trials.loaded.info.max_buffer) // (4 * trials.loaded.dims.rows)
    group: list[Queued] = []
    rows, inputs = 0, set[int]()
    for queued in queue:
        if group and (rows + queued.case.positions >= most_rows or len(inputs) == _MOST_INPUTS):
            yield group
            group, rows, inputs = [], 0, set()
        group.append(queued)
        rows += queued.case.positions + 1
        inputs.add(id(queued.whole_case))
    if group:
        yield group


def _first_rows(group: Sequence[Queued]) -> Array:
    """Return the row of y at which each case starts, and last the number of rows."""
    return np.cumsum([0, *(queued.case.positions + 1 for queued in group)])


class _Launcher:
    """Keeps the inputs of one group on the device for the next, which often has the same."""

    def __init__(self, trials: Trials) -> None:
        self._trials, self._suite, self._height = trials, trials.loaded.suite, trials.loaded.dims.rows
        self._inputs: dict[int, tuple[Buffer, Buffer | None]] = {}  # by the identity of a case

    def _upload(self, slot: int, x: Array, case: Case) -> tuple[Buffer, Buffer | None]:
        ids = None if case.ids is None else self._suite.put(f"ids {slot}", case.ids.astype(np.uint32))
        return self._suite.put(f"x {slot}", x), ids

    def _enqueue(self, group: Sequence[Queued]) -> Buffer:
        suite, first_rows = self._suite, _first_rows(group).tolist()
        y = suite.results("y", first_rows[-1] * self._height)
        for (product, whole_case, case), first_row in zip(group, first_rows, strict=False):
            x, ids = self._inputs[id(whole_case)]
            operands = Operands(
                x, ids, y, case.positions, case.picks, y_stride=self._height, y_first=first_row * self._height
            )
            is_first = first_row == 0  # the others find another case's values in scratch memory, and need no poison
            with altered(suite, poisons_results=is_first):
                product.enqueue(suite, self._trials.loaded.parts, operands)
        suite.driver.flush()
        return y

    def launch(self, group: Sequence[Queued]) -> Buffer:
        """Upload all inputs first, since a write waits for the launches before it."""
        wanted = {id(queued.whole_case): queued for queued in group}
        if not wanted.keys() <= self._inputs.keys():
            self._inputs = {
                key: self._upload(slot, self._trials.activations(product, case), case)
                for slot, (key, (product, case, _)) in enumerate(wanted.items())
            }
        return self._enqueue(group)

    def read(self, group: Sequence[Queued], y: Buffer) -> Array:
        return self._suite.read_floats(y, int(_first_rows(group)[-1]), self._height)

    def replay(self, queued: Queued, x: Array) -> Array:
        self._inputs = {id(queued.whole_case): self._upload(0, x, queued.case)}
        return self.read([queued], self._enqueue([queued]))[:-1]


def _judge(trials: Trials, launcher: _Launcher, group: Sequence[Queued], y: Array) -> Failure | None:
    first_rows = _first_rows(group)
    guards = first_rows[1:] - 1
    answers = trials.table.answers(group[0].product.arithmetic)
    joined = joined_cases([queued.case for queued in group])
    if first_wrong(answers, joined, np.delete(y, guards, axis=0), among=joined.is_sound):
        for queued, first, guard in zip(group, first_rows, guards, strict=False):
            replay = functools.partial(launcher.replay, queued)
            if failure := trials.judge(queued.product, queued.case, y[first:guard], replay, among=queued.case.is_sound):
                return failure
    if (y[guards].view(np.uint32) != POISON).any():
        return writes_outside(group[0].product, trials.loaded)
    return None


def check_queued(trials: Trials, queue: Sequence[Queued]) -> Failure | None:
    """Check cases of one product, in any of its launches. So a crash while they run can have only that cause."""
    launcher, groups = _Launcher(trials), list(_groups(trials, queue))
    if not groups:
        return None
    y = launcher.launch(groups[0])
    for index, group in enumerate(groups):
        results = launcher.read(group, y)
        if index + 1 < len(groups):
            y = launcher.launch(groups[index + 1])
        if failure := _judge(trials, launcher, group, results):
            return failure
    return None
