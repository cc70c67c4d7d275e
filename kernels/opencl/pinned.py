"""Transfers to and from a discrete GPU through pinned memory, which its copy engine reaches several times faster."""

from __future__ import annotations

import functools
import os
import weakref
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl

from repack.formats.arrays import Array

_SLOT_BYTES = 8 << 20
_SLOTS = 12
_FILLED_AT_ONCE = 10  # the device drains the other slots meanwhile
_READ_AHEAD = 3  # slots; threads empty the others meanwhile
_SHARE_BYTES = 2 << 20  # the least that is worth another thread


@dataclass
class _Slot:
    memory: Array
    on_host: Future[None] | None = None  # a thread's copy into it or out of it
    on_device: Any = None  # the event of the device's

    def is_idle(self) -> bool:
        return not self.on_device or self.on_device.command_execution_status <= cl.command_execution_status.COMPLETE


class PinnedMemory:
    def __init__(self, queue: Any) -> None:
        self._queue = queue
        self._allocations: list[weakref.ref[Array]] = []
        self._slots: deque[_Slot] = deque()  # the one that was used longest ago first
        self._threads = min(_FILLED_AT_ONCE, os.cpu_count() or 1)
        self._pool = ThreadPoolExecutor(self._threads)

    def allocate(self, nbytes: int) -> Array:
        memory = cl.Buffer(self._queue.context, cl.mem_flags.ALLOC_HOST_PTR, nbytes)
        flags = cl.map_flags.READ | cl.map_flags.WRITE
        array: Array = cl.enqueue_map_buffer(self._queue, memory, flags, 0, (nbytes,), np.uint8)[0]
        self._allocations.append(weakref.ref(array))  # the array holds its mapping, and that the memory
        return array

    # Small transfers keep to the same memory, which the processor's caches then hold.
    @functools.cached_property
    def _for_small_reads(self) -> Array:
        return self.allocate(_SHARE_BYTES)

    @functools.cached_property
    def _for_small_writes(self) -> _Slot:
        return _Slot(self.allocate(_SHARE_BYTES))

    def _next_slot(self) -> _Slot:
        if not self._slots:  # all at once, since mapping waits for the queue
            self._slots.extend(map(_Slot, np.split(self.allocate(_SLOTS * _SLOT_BYTES), _SLOTS)))
        slot = self._slots[0]
        self._slots.rotate(-1)
        if slot.on_host:
            slot.on_host.exception()
        if slot.on_device:
            slot.on_device.wait()
        slot.on_host = slot.on_device = None
        return slot

    def _step(self, nbytes: int) -> int:
        """The bytes for each slot, so that a transfer keeps the threads busy."""
        return min(_SLOT_BYTES, _SHARE_BYTES * (1 + nbytes // (_SHARE_BYTES * self._threads)))

    def _staged(self, data: Array) -> Iterator[tuple[_Slot, int]]:
        """Slots that hold the data, in order, each with the number of its bytes. Threads fill them ahead."""
        step = self._step(len(data))
        filling: deque[tuple[_Slot, int]] = deque()
        for start in range(0, len(data), step):
            slot, chunk = self._next_slot(), data[start : start + step]
            if len(data) <= step:
                slot.memory[: len(chunk)] = chunk
            else:
                slot.on_host = self._pool.submit(np.copyto, slot.memory[: len(chunk)], chunk)
            filling.append((slot, len(chunk)))
            if len(filling) == _FILLED_AT_ONCE:
                yield filling.popleft()
        yield from filling

    def write(self, buffer: Any, data: Array, offset: int) -> None:
        """Memory that is not pinned goes through slots that are."""
        small = self._for_small_writes
        if len(data) <= len(small.memory) and small.is_idle():
            staged = small.memory[: len(data)]
            staged[:] = data
            small.on_device = cl.enqueue_copy(self._queue, buffer, staged, dst_offset=offset, is_blocking=False)
            return
        alive = (allocation() for allocation in self._allocations)
        if any(array is not None and np.may_share_memory(data, array) for array in alive):
            cl.enqueue_copy(self._queue, buffer, data, dst_offset=offset)
            return
        for slot, nbytes in self._staged(data):
            if slot.on_host:
                slot.on_host.result()
            staged = slot.memory[:nbytes]
            slot.on_device = cl.enqueue_copy(self._queue, buffer, staged, dst_offset=offset, is_blocking=False)
            self._queue.flush()
            offset += nbytes

    def _arriving(self, buffer: Any, out: Array, offset: int) -> Iterator[tuple[_Slot, Array]]:
        """Slots that are getting the buffer's bytes, in order, each with its part of `out`."""
        step = self._step(len(out))
        arriving: deque[tuple[_Slot, Array]] = deque()
        for start in range(0, len(out), step):
            slot, chunk = self._next_slot(), out[start : start + step]
            staged = slot.memory[: len(chunk)]
            slot.on_device = cl.enqueue_copy(self._queue, staged, buffer, src_offset=offset + start, is_blocking=False)
            arriving.append((slot, chunk))
            if len(arriving) == _READ_AHEAD:
                yield arriving.popleft()
        yield from arriving

    def read(self, buffer: Any, out: Array, offset: int) -> None:
        """`out` is ordinary memory, since a forked process would not inherit pinned memory."""
        if len(out) <= _SHARE_BYTES:
            staged = self._for_small_reads[: len(out)]
            cl.enqueue_copy(self._queue, staged, buffer, src_offset=offset)
            out[:] = staged
            return
        copies = []
        for slot, chunk in self._arriving(buffer, out, offset):
            slot.on_device.wait()
            slot.on_host = self._pool.submit(np.copyto, chunk, slot.memory[: len(chunk)])
            copies.append(slot.on_host)
        for copy in copies:
            copy.result()

    def close(self) -> None:
        self._pool.shutdown()
