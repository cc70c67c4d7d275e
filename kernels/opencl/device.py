"""A local OpenCL device, through pyopencl."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
import time
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from repack.formats.arrays import Array
from repack.formats.errors import DriverError, UsageError
from repack.kernels.device import (
    BoundLaunches,
    Buffer,
    BuildError,
    CompiledKernel,
    DeviceInfo,
    Driver,
    Interop,
    OpenLaunch,
    OutOfMemoryError,
    Program,
)
from repack.kernels.forks import abandon_in_forks
from repack.kernels.opencl import launches
from repack.kernels.opencl.arrays import Arrays
from repack.kernels.opencl.info import describe
from repack.kernels.opencl.pinned import PinnedMemory

_PAGE = 4096
_BUSY_SECONDS, _BUSY_SECONDS_FOR_FEW = 0.02, 0.001
_PINNED_FROM = 1 << 16  # below this, the driver's own staging is as quick
_QUEUED_BELOW = 1 << 19  # bytes
_MOST_QUEUED_WRITES = 64
_FATAL_IF_EMPTY = (
    "OCL_ICD_FILENAMES",  # the loader in pyopencl's wheel corrupts the heap
    "POCL_CACHE_DIR",  # PoCL 3.1 aborts
)


def _describe(device: Any) -> DeviceInfo:
    def ask(question: int, default: Any) -> Any:
        try:
            return device.get_info(question)
        except cl.Error:
            return default

    return describe(device.platform.name, lambda question: ask(question, ""), lambda question: int(ask(question, 0)))


def _open(device: Any) -> Driver:
    try:
        context = cl.Context([device])  # named, since on Intel's driver a queue does not keep it alive
        return OpenCLDriver(cl.CommandQueue(context))
    except cl.Error as error:
        raise DriverError(str(error).splitlines()[0]) from None


def find() -> list[tuple[DeviceInfo, Callable[[], Driver]]]:
    """Each device, and a function that opens it."""

    for name in _FATAL_IF_EMPTY:
        if os.environ.get(name) == "":
            del os.environ[name]
    found: list[tuple[DeviceInfo, Callable[[], Driver]]] = []
    with contextlib.suppress(cl.Error):  # having no platform, or no device on one, is an error to OpenCL
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):
                found += [(_describe(device), functools.partial(_open, device)) for device in platform.get_devices()]
    return found


class _Kernel:
    def __init__(self, kernel: Any) -> None:
        self.kernel, self.pointer = kernel, kernel.int_ptr
        self._knows_types = False

    def set_arguments(self, args: Sequence[Buffer | int]) -> None:
        if not self._knows_types:  # without them, pyopencl takes ten microseconds to recognise each number
            self.kernel.set_scalar_arg_dtypes([None if isinstance(arg, Buffer) else np.uint32 for arg in args])
            self._knows_types = True
        self.kernel.set_args(*[arg.handle if isinstance(arg, Buffer) else arg for arg in args])


class _Operand:
    """A buffer of the caller's, with the arguments that take it."""

    def __init__(self, item: int, arguments: list[tuple[launches.KernelObject, int]]) -> None:
        self.item, self._arguments = item, arguments
        self._cell = ctypes.c_void_p()
        self._setters = [kernel.setter(argument, self._cell) for kernel, argument in arguments]
        # The `__dict__` of the pyopencl buffer that is set. That tells it from all others, and lets it be freed.
        # Its address would not do, since the next buffer often gets the same.
        self.identity: object = None

    def set(self, buffer: Buffer) -> None:
        self.identity = None
        if launches.is_svm(buffer.handle):
            for kernel, argument in self._arguments:
                kernel.set(argument, buffer)
            return
        self._cell.value = buffer.handle.int_ptr
        for setter in self._setters:
            if status := setter():
                raise launches.failure("clSetKernelArg", status)
        self.identity = buffer.handle.__dict__


class _BoundLaunches:
    """Each launch has a kernel object of its own, so only the buffers that change need to be set again."""

    def __init__(self, driver: OpenCLDriver, open_launches: Sequence[OpenLaunch]) -> None:
        self._driver, self._last_label = driver, open_launches[-1].kernel.label
        self._kernels = [(_with_fixed_arguments(launch), launch) for launch in open_launches]
        abandon_in_forks(self)
        arguments = defaultdict(list)
        for kernel, launch in self._kernels:
            for argument, item in launch.operands:
                arguments[item].append((kernel, argument))
        self._operands = [_Operand(item, its_arguments) for item, its_arguments in arguments.items()]
        self._event = ctypes.c_void_p()
        self._without_event = [self._launcher(kernel, launch, None) for kernel, launch in self._kernels]
        self._with_event = [*self._without_event[:-1], self._launcher(*self._kernels[-1], self._event)]

    def _launcher(
        self, kernel: launches.KernelObject, launch: OpenLaunch, event: ctypes.c_void_p | None
    ) -> tuple[Callable[[], int], str]:
        return kernel.launcher(self._driver.queue.int_ptr, launch.groups, launch.items, event), launch.kernel.label

    def set_scratch(self, scratch: Sequence[Buffer]) -> None:
        for kernel, launch in self._kernels:
            with self._driver._failing_as(f"launching {launch.kernel.label}", launch.kernel.label):
                for argument, item in launch.scratch:
                    kernel.set(argument, scratch[item])

    def enqueue(self, operands: Sequence[Buffer], with_event: bool) -> Any:
        label = self._driver._last = self._last_label
        try:
            for operand in self._operands:
                buffer = operands[operand.item]
                if buffer.handle.__dict__ is not operand.identity:
                    operand.set(buffer)
            for launcher, label in self._with_event if with_event else self._without_event:  # noqa: B007
                if status := launcher():
                    raise launches.failure("clEnqueueNDRangeKernel", status)
        except cl.Error as error:
            raise self._driver._failure(error, f"launching {label}", label) from None
        return cl.Event.from_int_ptr(self._event.value, retain=False) if with_event else None


def _with_fixed_arguments(launch: OpenLaunch) -> launches.KernelObject:
    kernel = launches.KernelObject(launch.kernel.handle.kernel)
    gaps = {gap.argument for gap in launch.operands + launch.scratch}
    for argument, value in enumerate(launch.args):
        if argument not in gaps:
            kernel.set(argument, value)
    return kernel


class OpenCLDriver(Driver):
    def __init__(self, queue: Any) -> None:
        if not isinstance(queue, cl.CommandQueue):
            raise UsageError(f"the queue must be a pyopencl.CommandQueue, not {type(queue).__name__}")
        if queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
            raise UsageError("the queue runs out of order, and the kernels depend on each other; pass an in-order one")
        self.queue, self.context = queue, queue.context
        self._queue_pointer = queue.int_ptr
        self.info = _describe(queue.device)
        self.uploads_in_place = self.info.shares_host_memory
        self._pinned = PinnedMemory(queue)
        self._last: str | None = None
        # Copying the data once more is quicker than waiting for a CPU driver's threads, or for a turn on a shared GPU.
        self._queues_small_writes = not self.info.simulated
        # Each event holds its data, and waits for its write when it is dropped.
        self._queued_writes: deque[Any] = deque(maxlen=_MOST_QUEUED_WRITES)

    def _failure(self, error: Exception, doing: str, kernel: str | None) -> DriverError:
        kind = OutOfMemoryError if isinstance(error, cl.MemoryError) else DriverError
        return kind(f"the driver failed while {doing} ({str(error).splitlines()[0]}); " + self.remedy, kernel)

    @contextlib.contextmanager
    def _failing_as(self, doing: str, kernel: str | None = None) -> Iterator[None]:
        try:
            yield
        except cl.Error as error:
            raise self._failure(error, doing, kernel) from None

    def compile(self, program: Program) -> CompiledKernel:
        label = program.label
        with self._failing_as(f"compiling {label}", label), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the compiler's, and pyopencl's about its cache
            built = cl.Program(self.context, program.source)
            # A program that has been asked anything is built without pyopencl's cache of binaries, which would hide a
            # compiler that has changed. It also keeps its log if the build fails.
            built.get_info(cl.program_info.NUM_DEVICES)
            try:
                built.build(program.options, devices=[self.queue.device])
            except cl.Error:
                log = built.get_build_info(self.queue.device, cl.program_build_info.LOG)
                raise BuildError(f"the driver could not compile {label}; " + self.remedy, label, log) from None
            kernel = cl.Kernel(built, program.entry)
            questions = cl.kernel_work_group_info
            return CompiledKernel(
                _Kernel(kernel),
                label,
                max_items=kernel.get_work_group_info(questions.WORK_GROUP_SIZE, self.queue.device),
                local_bytes=kernel.get_work_group_info(questions.LOCAL_MEM_SIZE, self.queue.device),
            )

    def allocate(self, nbytes: int) -> Buffer:
        with self._failing_as(f"allocating {nbytes:,} bytes"):
            return Buffer(cl.Buffer(self.context, cl.mem_flags.READ_WRITE, nbytes), nbytes)

    def upload(self, data: Array) -> Buffer:
        if self.uploads_in_place and data.ctypes.data % _PAGE == 0:
            # Intel's GPU driver takes a read-only mapping only with HOST_READ_ONLY. One that refuses gets a copy.
            flags = cl.mem_flags.READ_ONLY | cl.mem_flags.HOST_READ_ONLY | cl.mem_flags.USE_HOST_PTR
            with contextlib.suppress(cl.Error):
                return Buffer(cl.Buffer(self.context, flags, hostbuf=data), data.nbytes)
        return super().upload(data)

    def write(self, buffer: Buffer, data: Array, offset: int = 0) -> None:
        try:  # here, in `launch` and in `_read`, a context manager would add a tenth to the call
            if not self.info.shares_host_memory and data.nbytes >= _PINNED_FROM:
                self._pinned.write(buffer.handle, data.reshape(-1).view(np.uint8), offset)
            elif self._queues_small_writes and data.nbytes < _QUEUED_BELOW:
                event = cl.enqueue_copy(self.queue, buffer.handle, data.copy(), dst_offset=offset, is_blocking=False)
                self._queued_writes.append(event)
            else:
                cl.enqueue_copy(self.queue, buffer.handle, data, dst_offset=offset)
        except cl.Error as error:
            raise self._failure(error, f"writing {data.nbytes:,} bytes", self._last) from None

    def host_memory(self, nbytes: int) -> Array | None:
        with contextlib.suppress(cl.Error):  # ordinary memory will do
            return None if self.info.shares_host_memory else self._pinned.allocate(nbytes)
        return None

    def image(self, buffer: Buffer) -> Buffer:
        with self._failing_as("making an image"):
            texel = cl.ImageFormat(cl.channel_order.R, cl.channel_type.UNSIGNED_INT32)
            shape = (buffer.nbytes // 4,)
            image = cl.create_image(self.context, cl.mem_flags.READ_ONLY, texel, shape, buffer=buffer.handle)
            return Buffer(image, buffer.nbytes)

    def launch(
        self,
        kernel: CompiledKernel,
        groups: tuple[int, int],
        items: int,
        args: Sequence[Buffer | int],
        first_group: tuple[int, int] = (0, 0),
    ) -> None:
        self._last = kernel.label
        try:
            kernel.handle.set_arguments(args)
            launches.launch(self._queue_pointer, kernel.handle.pointer, groups, items, first_group)
        except cl.Error as error:
            raise self._failure(error, f"launching {kernel.label}", kernel.label) from None

    def bind(self, launches: Sequence[OpenLaunch]) -> BoundLaunches:
        label = launches[-1].kernel.label
        with self._failing_as(f"launching {label}", label):
            return _BoundLaunches(self, launches)

    def flush(self) -> None:
        with self._failing_as(f"running {self._last}", self._last):
            self.queue.flush()

    def read(self, buffer: Buffer, nbytes: int, offset: int = 0) -> Array:
        out = np.empty(nbytes, np.uint8)
        self._read(buffer, out, offset)
        return out

    def read_into(self, buffer: Buffer, out: Array) -> None:
        self._read(buffer, out, offset=0)

    def _read(self, buffer: Buffer, out: Array, offset: int) -> None:
        try:
            if self.info.shares_host_memory:
                cl.enqueue_copy(self.queue, out, buffer.handle, src_offset=offset)
            else:
                self._pinned.read(buffer.handle, out.reshape(-1).view(np.uint8), offset)
        except cl.Error as error:
            raise self._failure(error, f"running {self._last}", self._last) from None

    def finish(self) -> None:
        with self._failing_as(f"running {self._last}", self._last):
            self.queue.finish()

    @functools.cached_property
    def arrays(self) -> Interop:
        return Arrays(self.queue)

    def interop(self, array: Any) -> Interop | None:
        arrays = sys.modules.get("pyopencl.array")  # slow to import, and a caller who has such an array has done it
        if not arrays or not isinstance(array, arrays.Array):
            return None
        if array.context != self.context:
            raise UsageError("the array belongs to another OpenCL context; open the device with that context's queue")
        return self.arrays

    def elapsed(self, enqueue: Callable[[], object], few_launches: bool = False) -> float:
        """Time the launches once all are queued, since a small kernel runs faster than Python can launch it.

        A GPU even outruns its driver. There they also wait behind some busywork, while the driver passes them on.
        """
        if self.info.type == "gpu":
            ballast, seconds_a_fill = self._busywork
            fills = 1 + int((_BUSY_SECONDS_FOR_FEW if few_launches else _BUSY_SECONDS) / seconds_a_fill)
            with self._held_back():
                busy = [self._fill(ballast) for _ in range(fills)]
                enqueue()
            busy[-1].wait()
            start = time.perf_counter()
        else:
            with self._held_back():
                enqueue()
                start = time.perf_counter()
        self.finish()
        return time.perf_counter() - start

    @contextlib.contextmanager
    def _held_back(self) -> Iterator[None]:
        """Let the queue run empty, and then run nothing until the block ends."""
        self.finish()
        gate = cl.UserEvent(self.context)
        cl.enqueue_barrier(self.queue, wait_for=[gate])
        try:
            yield
        finally:
            gate.set_status(cl.command_execution_status.COMPLETE)
        self.queue.flush()

    def _fill(self, buffer: Buffer) -> Any:
        return cl.enqueue_fill_buffer(self.queue, buffer.handle, np.uint32(0), 0, buffer.nbytes)

    @functools.cached_property
    def _busywork(self) -> tuple[Buffer, float]:
        """A buffer, and the seconds that it takes to fill it."""
        ballast = self.allocate(min(self.info.max_buffer // 16 * 4, 1 << 30))
        self._fill(ballast).wait()
        return ballast, self.wall_seconds(lambda: self._fill(ballast))

    def close(self) -> None:
        self.finish()
        self._pinned.close()
