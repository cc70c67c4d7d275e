"""The buffers that kernels work in, which outlast a call so that the next need not allocate them."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from repack.kernels.device import Buffer, Driver
from repack.kernels.spec import ceil_div


class Role(Enum):
    OPERAND = auto()  # the caller's
    SCRATCH = auto()  # with any content
    COUNTERS = auto()  # zeros, which each launch leaves so


class StandIn(NamedTuple):
    """The handle of a buffer in a recorded launch, which gets real memory only when it runs."""

    name: str
    role: Role


class Scratch:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._by_purpose: dict[str, Buffer] = {}
        self._counters: dict[str, Buffer] = {}
        self.version = object()  # for as long as it stays the same object, no buffer has been replaced

    def _allocate(self, nbytes: int) -> Buffer:
        return self._driver.allocate(nbytes)

    def __call__(self, purpose: str, nbytes: int) -> Buffer:
        """Return a buffer of at least that size, which the next call for the same purpose takes over."""
        if purpose not in self._by_purpose or self._by_purpose[purpose].nbytes < nbytes:
            self.version = object()
            self._by_purpose.pop(purpose, None)  # first, to free its memory
            self._by_purpose[purpose] = self._allocate(ceil_div(nbytes, 16) * 16)
        return self._by_purpose[purpose]

    def counters(self, purpose: str, nbytes: int, clear: Callable[[Buffer], object]) -> Buffer:
        """Return the one buffer for that purpose, which is cleared only when it is new."""
        if purpose not in self._counters:
            buffer = self._allocate(nbytes)
            clear(buffer)
            self._counters[purpose] = buffer
        return self._counters[purpose]

    def counters_are_zeros(self, purpose: str) -> bool:
        """Wait for the queue, and tell whether the kernels have left those counters as they must, if there are any."""
        buffer = self._counters.get(purpose)
        return buffer is None or not self._driver.read(buffer, buffer.nbytes).any()


class StandInScratch(Scratch):
    """Allocates nothing."""

    def __call__(self, purpose: str, nbytes: int) -> Buffer:
        return Buffer(StandIn(purpose, Role.SCRATCH), ceil_div(nbytes, 16) * 16)

    def counters(self, purpose: str, nbytes: int, clear: Callable[[Buffer], object]) -> Buffer:
        return Buffer(StandIn(purpose, Role.COUNTERS), nbytes)
