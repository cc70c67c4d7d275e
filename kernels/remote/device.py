"""An OpenCL device behind an agent (agent.c), reached through a command such as `adb shell -T ...` or `ssh ...`."""

from __future__ import annotations

import struct
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from repack.formats.errors import DriverError, NoDeviceError
from repack.formats.messages import command
from repack.kernels.device import Buffer, BuildError, CompiledKernel, DeviceInfo, Driver, Program
from repack.kernels.opencl.info import describe
from repack.kernels.remote.failures import AGENT, LinkError, MangledError, RefusedError
from repack.kernels.remote.link import Link
from repack.kernels.remote.protocol import MAX_PAYLOAD, Kind

if TYPE_CHECKING:
    from numpy.typing import NDArray

_PLATFORM_NAME = 0x0902  # CL_PLATFORM_NAME
_ARGUMENT = struct.Struct("<II")  # a value, and which of these two it is
_IS_NUMBER, _IS_SLOT = 0, 1
_LIMITS = struct.Struct("<QQ")
_STATUS_NAMES = {  # the errors of CL/cl.h that a device's limits or its compiler cause
    -4: "CL_MEM_OBJECT_ALLOCATION_FAILURE",
    -5: "CL_OUT_OF_RESOURCES",
    -6: "CL_OUT_OF_HOST_MEMORY",
    -11: "CL_BUILD_PROGRAM_FAILURE",
    -40: "CL_INVALID_IMAGE_SIZE",
    -46: "CL_INVALID_KERNEL_NAME",
    -54: "CL_INVALID_WORK_GROUP_SIZE",
    -61: "CL_INVALID_BUFFER_SIZE",
}


def list_devices(via: str, timeout: float) -> list[DeviceInfo]:
    """The devices of the agent that the command `via` starts."""
    with closing(Link(AGENT, via, timeout)) as link, _no_device_on_failure(link):
        return _describe_all(link)


def open_device(via: str, choose: Callable[[list[DeviceInfo]], int], timeout: float) -> Driver:
    """Start the agent and open the device that `choose` picks. After `timeout` silent seconds it counts as hung."""
    link = Link(AGENT, via, timeout)
    try:
        with _no_device_on_failure(link):
            infos = _describe_all(link)
            index = choose(infos)
            link.ask(Kind.OPEN, [index])
        return RemoteDriver(link, infos[index])
    except BaseException:
        link.close()
        raise


def _describe_all(link: Link) -> list[DeviceInfo]:
    count = link.ask(Kind.LIST).value
    return [_describe(link, index) for index in range(count)]


def _describe(link: Link, index: int) -> DeviceInfo:
    def text(name: int) -> str:
        return _text(link.ask(Kind.QUERY, [index, name]).payload)

    def number(name: int) -> int:
        return int.from_bytes(link.ask(Kind.QUERY, [index, name]).payload, "little")

    return describe(text(_PLATFORM_NAME), text, number)


def _text(payload: bytes) -> str:
    return payload.partition(b"\0")[0].decode(errors="replace")


def _status_name(status: int) -> str:
    return _STATUS_NAMES.get(status, f"OpenCL error {status}")


def _explain(link: Link, error: LinkError, suspects: str = "") -> str:
    circumstances = ""
    if isinstance(error, RefusedError) and error.status:
        circumstances += f" ({_status_name(error.status)})"
    if suspects:
        circumstances += f" with {suspects} in flight"
    return error.explain(circumstances=circumstances, last_words=link.last_words())


def _pack_argument(argument: Buffer | int) -> bytes:
    if isinstance(argument, Buffer):
        return _ARGUMENT.pack(argument.handle.index, _IS_SLOT)
    return _ARGUMENT.pack(argument, _IS_NUMBER)


@contextmanager
def _no_device_on_failure(link: Link) -> Iterator[None]:
    try:
        yield
    except LinkError as error:
        raise NoDeviceError(_explain(link, error)) from None


class _Slot:
    """A place in the agent's table of objects."""

    def __init__(self, index: int, dropped: deque[int], parent: _Slot | None) -> None:
        self.index = index
        self._dropped = dropped
        self._parent = parent  # an image keeps its buffer alive

    def __del__(self) -> None:
        self._dropped.append(self.index)  # this may run in any thread, so the next request does the freeing


class RemoteDriver(Driver):
    def __init__(self, link: Link, info: DeviceInfo) -> None:
        self.info = info
        self._link = link
        self._close = weakref.finalize(self, link.close)  # also runs when the interpreter exits
        self._slot_count = 0
        self._dropped: deque[int] = deque()
        self._vacant: list[int] = []
        self._in_flight: dict[int, str] = {}  # by request number: the kernels that are not known to have ended

    def compile(self, program: Program) -> CompiledKernel:
        payload = f"{program.entry}\0{program.options}\0{program.source}".encode()
        with self._requests():
            slot = self._new_slot()
            request = self._link.send(Kind.BUILD, [slot.index], payload)
            self._in_flight[request] = program.label
            status, answer = self._link.receive()
            del self._in_flight[request]
        if status:
            message = f"the driver cannot compile {program.label} ({_status_name(-status)}). Its build log says why."
            raise BuildError(message, kernel=program.label, log=_text(answer))
        if len(answer) < _LIMITS.size:
            raise NoDeviceError(
                "the agent is older than this repack; build it again from " + command("agent", "agent_source")
            )
        max_items, local_bytes = _LIMITS.unpack_from(answer)
        return CompiledKernel(slot, program.label, max_items, local_bytes)

    def allocate(self, nbytes: int) -> Buffer:
        with self._requests():
            slot = self._new_slot()
            self._link.send(Kind.ALLOCATE, [slot.index, max(nbytes, 4)])  # OpenCL has no empty buffers
        return Buffer(slot, nbytes)

    def image(self, buffer: Buffer) -> Buffer:
        with self._requests():
            slot = self._new_slot(parent=buffer.handle)
            self._link.send(Kind.IMAGE, [slot.index, buffer.handle.index])
        return Buffer(slot, buffer.nbytes)

    def write(self, buffer: Buffer, data: NDArray[Any], offset: int = 0) -> None:
        view = data.reshape(-1).view(np.uint8).data
        with self._requests():
            for start in range(0, len(view), MAX_PAYLOAD):
                chunk = view[start : start + MAX_PAYLOAD]
                self._link.send(Kind.WRITE, [buffer.handle.index, offset + start], chunk)

    def launch(
        self,
        kernel: CompiledKernel,
        groups: tuple[int, int],
        items: int,
        args: Sequence[Buffer | int],
        first_group: tuple[int, int] = (0, 0),
    ) -> None:
        columns, rows = groups
        payload = b"".join(_pack_argument(argument) for argument in args)
        with self._requests():
            if first_group != (0, 0):
                self._link.send(Kind.OFFSET, [first_group[0] * items, first_group[1]])
            request = self._link.send(Kind.LAUNCH, [kernel.handle.index, columns, rows, items], payload)
            self._in_flight[request] = kernel.label

    def read(self, buffer: Buffer, nbytes: int, offset: int = 0) -> NDArray[Any]:
        result = np.empty(nbytes, np.uint8)
        starts = range(0, nbytes, MAX_PAYLOAD)
        with self._requests():
            for start in starts:
                length = min(MAX_PAYLOAD, nbytes - start)
                self._link.send(Kind.READ, [buffer.handle.index, offset + start, length])
            for start in starts:
                reply = self._link.receive()
                result[start : start + MAX_PAYLOAD] = np.frombuffer(reply.payload, np.uint8)
                self._in_flight.clear()
        return result

    def finish(self) -> None:
        self._finish()

    def elapsed(self, enqueue: Callable[[], object], few_launches: bool = False) -> float:
        """By the agent's clock, so that the link's delay does not count."""
        with self._requests(), self._link.burst():
            self._link.send(Kind.MARK)
            enqueue()
            nanoseconds = self._finish()
        return nanoseconds / 1e9

    def close(self) -> None:
        self._close()

    def _finish(self) -> int:
        """Wait for the queue, and return the nanoseconds since the last mark."""
        with self._requests():
            since_mark = self._link.ask(Kind.FINISH).value
        self._in_flight.clear()
        return since_mark

    def _new_slot(self, parent: _Slot | None = None) -> _Slot:
        if self._vacant:
            index = self._vacant.pop()
        else:
            index = self._slot_count
            self._slot_count += 1
        return _Slot(index, self._dropped, parent)

    @contextmanager
    def _requests(self) -> Iterator[None]:
        """Free what was dropped, and turn the end of the session into a DriverError."""
        try:
            while self._dropped:
                index = self._dropped.popleft()
                self._link.send(Kind.FREE, [index])
                self._vacant.append(index)
            yield
        except LinkError as error:
            suspects = ", ".join(self._suspects(error))
            raise DriverError(_explain(self._link, error, suspects), kernel=suspects or None) from None

    def _suspects(self, error: LinkError) -> list[str]:
        """The labels of the kernels that may have caused `error`, each once."""
        if isinstance(error, MangledError):
            return []
        if not isinstance(error, RefusedError):
            labels = list(self._in_flight.values())
        elif error.request in self._in_flight:
            labels = [self._in_flight[error.request]]
        else:
            labels = [label for request, label in self._in_flight.items() if request < error.request]
        return list(dict.fromkeys(labels))
