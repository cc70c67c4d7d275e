"""pyopencl's arrays as the operands of a product. Only `to_host` waits for the device."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from repack.formats.arrays import Array
from repack.formats.errors import UsageError
from repack.kernels.device import Buffer, EnqueueProduct, SpareBuffer
from repack.kernels.opencl.launches import is_svm

_F32 = np.dtype(np.float32)


class Arrays:
    """The `Interop` of a queue."""

    def __init__(self, queue: Any) -> None:
        import pyopencl.array  # late: it is slow to import

        self._queue, self._module = queue, pyopencl.array
        self._model = functools.lru_cache(maxsize=256)(functools.partial(_without_memory, queue))
        self._latest: Any = None  # the event of the last result

    def form(self, array: Any) -> Hashable:
        if isinstance(array, self._module.Array):
            return array.shape, array.strides, array.dtype, array.context.int_ptr
        kind: type = type(array)
        return kind

    def run(self, enqueue: EnqueueProduct, x: Any, ids: Any, out: Any, spare: SpareBuffer) -> None:
        if ids is not None and type(ids) is not Buffer:
            ids = self._source(ids, spare, "ids")
        source = self._source(x, spare, "x")
        memory, events = out.base_data, out.events
        if events and (len(events) > 1 or events[0] is not self._latest):
            self._wait_for(out)
            transfers = list(filter(_waits_if_dropped, events))
        else:
            transfers = []
        if out.offset or _overlap(memory, source.handle) or (ids is not None and _overlap(memory, ids.handle)):
            y = spare("y", out.nbytes)
            enqueue(source, ids, y, False)
            event = self._copy(memory, y.handle, byte_count=out.nbytes, dst_offset=out.offset)
        else:
            event = enqueue(source, ids, Buffer(memory, out.nbytes), True) or cl.enqueue_marker(self._queue)
        # The new event follows the old ones. `add_event` would keep those, and wait for them once it has a dozen.
        events[:] = [*transfers, event]
        self._latest = event

    def _source(self, array: Any, spare: SpareBuffer, purpose: str) -> Buffer:
        """Memory that holds the array once the work that is pending on it is done."""
        self._wait_for(array)
        if not array.offset:
            return Buffer(array.base_data, array.nbytes)
        copy = spare(purpose, array.nbytes)  # a slice may not be aligned
        self._copy(copy.handle, array.base_data, byte_count=array.nbytes, src_offset=array.offset)
        return copy

    def _copy(self, target: Any, source: Any, **where: int) -> Any:
        """Queue a copy, and return its event. Shared virtual memory is wrapped in a buffer for that."""
        buffers = (each.as_buffer(self._queue.context) if is_svm(each) else each for each in (target, source))
        return cl.enqueue_copy(self._queue, *buffers, **where)

    def _wait_for(self, array: Any) -> None:
        """The queue runs in order, so only the work of others needs a barrier.

        To ask an event for its queue is slow. That of a transfer, which stays with an input, can keep the answer.
        """
        for event in array.events:
            if event is self._latest or getattr(event, "_repack_queue", None) is self._queue:
                continue
            if event.command_queue != self._queue:
                cl.enqueue_barrier(self._queue, wait_for=array.events)
                return
            if isinstance(event, cl.NannyEvent):
                event._repack_queue = self._queue

    def whole_buffers(self, arrays: Sequence[Any]) -> list[Buffer]:
        if any(array.offset or not array.size for array in arrays):
            raise UsageError("a prepared product takes no empty array, and no slice that starts inside its buffer")
        if any(_overlap(first.base_data, second.base_data) for first, second in itertools.combinations(arrays, 2)):
            raise UsageError("the arrays of a prepared product must each have a buffer of their own")
        return [Buffer(array.base_data, array.nbytes) for array in arrays]

    def empty(self, shape: tuple[int, ...], like: Any) -> Any:
        return self._module.empty_like(self._model(shape), allocator=like.allocator)

    def to_device(self, data: Array) -> Any:
        return self._module.to_device(self._queue, data)

    def to_host(self, array: Any) -> Array:
        data: Array = array.get(self._queue)
        return data


class _Extent(NamedTuple):
    """Where a buffer lies. A sub-buffer lies in its parent, and shared virtual memory in the address space."""

    owner: int | None
    start: int
    end: int


def _noted_extent(memory: Any) -> _Extent:
    """Find where a buffer lies, and note that on it, since asking the driver takes too long for every call."""
    if is_svm(memory):
        owner, start = None, memory.svm_ptr
    else:
        owner, start = (memory.associated_memobject or memory).int_ptr, memory.offset
    extent = memory._repack_extent = _Extent(owner, start, start + memory.size)
    return extent


def _overlap(first: Any, second: Any) -> bool:
    """Tell whether two buffers share memory. A kernel may then not write any part of one while it reads the other."""
    one = getattr(first, "_repack_extent", None) or _noted_extent(first)
    other = getattr(second, "_repack_extent", None) or _noted_extent(second)
    return one.owner == other.owner and one.start < other.end and other.start < one.end


def _without_memory(queue: Any, shape: tuple[int, ...]) -> Any:
    """An array for `empty_like`, which takes a tenth of the time of `empty`."""
    return cl.array.Array(queue, shape, _F32, data=cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, _F32.itemsize))


def _waits_if_dropped(event: Any) -> bool:
    """That of a transfer does, to keep the host's side of it alive."""
    return isinstance(event, cl.NannyEvent) and event.command_execution_status > cl.command_execution_status.COMPLETE
