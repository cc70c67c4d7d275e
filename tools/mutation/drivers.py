"""A driver that miscompiles one kernel, and an alarm for when that hangs it."""

from __future__ import annotations

import dataclasses
import signal
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from emulation import emulated

from mutation.mutants import Mutant
from mutation.results import Setup
from repack.formats.arrays import Array
from repack.kernels.device import Buffer, CompiledKernel, Driver, Program

_UNITS_THAT_SPLIT_K = 132  # an H100's


class Alarm:
    """Ends this process by SIGALRM when work stalls. Nothing gentler gets a thread out of a driver."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._last = time.monotonic()
        self.longest_wait = 0.0

    def postpone(self) -> None:
        now = time.monotonic()
        self.longest_wait, self._last = max(self.longest_wait, now - self._last), now
        signal.setitimer(signal.ITIMER_REAL, self._seconds)

    def __enter__(self) -> Alarm:
        self.postpone()
        return self

    def __exit__(self, *exception: object) -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)


class Miscompiling:
    """Stands for a driver that outlives it, as do the programs in `compiled`."""

    def __init__(
        self,
        driver: Driver,
        compiled: dict[Program, CompiledKernel],
        alarm: Alarm,
        mutant: Mutant | None,
        setup: Setup,
    ) -> None:
        self._driver, self._compiled, self._alarm, self._mutant = driver, compiled, alarm, mutant
        self._emulates = setup.emulates_tensor_cores
        self.info = dataclasses.replace(driver.info, type="gpu") if setup.as_gpu else driver.info
        if self._emulates:
            features = (*self.info.features, "mma")
            self.info = dataclasses.replace(self.info, features=features, compute_units=_UNITS_THAT_SPLIT_K)
        self.clears_memory = False
        self.programs: dict[str, Program] = {}  # as they were asked for, by label
        self.launched: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._driver, name)

    def compile(self, program: Program) -> CompiledKernel:
        self._alarm.postpone()
        self.programs[program.label] = program
        if self._mutant and self._mutant.kernel == program.label:
            program = dataclasses.replace(program, source=self._mutant.applied_to(program.source))
        if program not in self._compiled:
            self._compiled[program] = self._driver.compile(emulated(program) if self._emulates else program)
        return self._compiled[program]

    def allocate(self, nbytes: int) -> Buffer:
        buffer = self._driver.allocate(nbytes)
        if self.clears_memory:
            self._driver.write(buffer, np.zeros(nbytes, np.uint8))
        return buffer

    def launch(
        self,
        kernel: CompiledKernel,
        groups: tuple[int, int],
        items: int,
        args: Sequence[Buffer | int],
        first_group: tuple[int, int] = (0, 0),
    ) -> None:
        self.launched.add(kernel.label)
        self._driver.launch(kernel, groups, items, args, first_group)

    def read(self, buffer: Buffer, nbytes: int, offset: int = 0) -> Array:
        data = self._driver.read(buffer, nbytes, offset)
        self._alarm.postpone()
        return data

    def read_into(self, buffer: Buffer, out: Array) -> None:
        self._driver.read_into(buffer, out)
        self._alarm.postpone()

    def close(self) -> None:
        self._driver.finish()
