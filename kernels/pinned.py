"""Uploads to a discrete GPU through pinned memory, which its copy engine reads several times faster."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyopencl as cl

from repack.formats.streams import Array

_SLOT_BYTES = 32 << 20
_SLOTS = 3
_SHARE_BYTES = 1 << 19  # the least that is worth another thread


class PinnedWriter:
    """Threads fill one slot while the device drains the others."""

    def __init__(self, queue: Any) -> None:
        self._queue = queue
        self._memory = cl.Buffer(queue.context, cl.mem_flags.ALLOC_HOST_PTR, _SLOTS * _SLOT_BYTES)
        self._slots, _ = cl.enqueue_map_buffer(
            queue, self._memory, cl.map_flags.WRITE, 0, (_SLOTS, _SLOT_BYTES), np.uint8
        )
        self._draining: list[Any] = [None] * _SLOTS
        self._next = 0
        self._threads = min(12, os.cpu_count() or 1)
        self._pool = ThreadPoolExecutor(self._threads)

    def write(self, buffer: Any, data: Array, offset: int) -> None:
        for start in range(0, len(data), _SLOT_BYTES):
            chunk, index = data[start : start + _SLOT_BYTES], self._next
            self._next = (index + 1) % _SLOTS
            if self._draining[index] is not None:
                self._draining[index].wait()
            slot = self._slots[index, : len(chunk)]
            shares = max(1, min(self._threads, len(chunk) // _SHARE_BYTES))
            list(self._pool.map(np.copyto, np.array_split(slot, shares), np.array_split(chunk, shares)))
            self._draining[index] = cl.enqueue_copy(
                self._queue, buffer, slot, dst_offset=offset + start, is_blocking=False
            )
            self._queue.flush()

    def close(self) -> None:
        self._pool.shutdown()
