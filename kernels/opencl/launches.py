"""Launches by direct calls of the driver, for two things that pyopencl cannot do.

One is a launch without an event, which on NVIDIA's GPUs more than doubles its cost. The other is a cheap kernel object:
pyopencl reads its cache on the disk for each.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyopencl as cl

from repack.kernels.device import Buffer

_Pair = ctypes.c_size_t * 2
_POINTER, _COUNT = ctypes.c_void_p, ctypes.c_uint32


def _loader() -> str:
    """Name a library that leads to the OpenCL loader which pyopencl uses. Its wheels bring their own."""
    if sys.platform == "win32":  # which does not search a library's dependencies
        of_the_wheel = Path(cl.__file__).parents[1].glob("pyopencl.libs/opencl-*.dll")
        return str(next(of_the_wheel, "OpenCL"))
    return str(cl._cl.__file__)


# These have no `argtypes`, whose conversions take longer than the driver does. So a pointer must never be a plain int.
_enqueue = ctypes.CDLL(_loader()).clEnqueueNDRangeKernel
_BRIEF = ctypes.PyDLL(_loader())  # for calls that are not worth letting go of the GIL
_create, _release, _set_argument = _BRIEF.clCreateKernel, _BRIEF.clReleaseKernel, _BRIEF.clSetKernelArg
_create.restype = _POINTER


def failure(function: str, status: int) -> Exception:
    kind = cl.MemoryError if status == cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE else cl.Error
    error: Exception = kind(f"{function} failed: {cl.status_code.to_string(status, '%d')}")
    return error


def is_svm(memory: Any) -> bool:
    """Tell whether pyopencl's memory is shared virtual memory, and not a buffer."""
    return hasattr(memory, "svm_ptr")


@functools.lru_cache(maxsize=1024)
def _range(groups: tuple[int, int], items: int, first_group: tuple[int, int]) -> tuple[Any, Any, Any]:
    """OpenCL's global offset, global size and local size."""
    return _Pair(first_group[0] * items, first_group[1]), _Pair(groups[0] * items, groups[1]), _Pair(items, 1)


def launch(queue: int, kernel: int, groups: tuple[int, int], items: int, first_group: tuple[int, int]) -> None:
    """`queue` and `kernel` are the driver's pointers."""
    offset, size, group = _range(groups, items, first_group)
    if status := _enqueue(_POINTER(queue), _POINTER(kernel), 2, offset, size, group, 0, None, None):
        raise failure("clEnqueueNDRangeKernel", status)


class KernelObject:
    """One more object for a compiled kernel, with arguments of its own. The calls that it gives return a status."""

    def __init__(self, kernel: Any) -> None:
        program, status = kernel.get_info(cl.kernel_info.PROGRAM), ctypes.c_int32()
        address = _create(_POINTER(program.int_ptr), kernel.function_name.encode(), ctypes.byref(status))
        if status.value:
            raise failure("clCreateKernel", status.value)
        self._pointer = _POINTER.from_param(address)

    def __del__(self) -> None:
        if hasattr(self, "_pointer"):
            _release(self._pointer)

    def set(self, argument: int, value: Buffer | int) -> None:
        if not isinstance(value, Buffer):
            status = self.setter(argument, _COUNT(value))()
        elif is_svm(value.handle):
            status = _BRIEF.clSetKernelArgSVMPointer(self._pointer, argument, _POINTER(value.handle.svm_ptr))
        else:
            status = self.setter(argument, _POINTER(value.handle.int_ptr))()
        if status:
            raise failure("clSetKernelArg", status)

    def setter(self, argument: int, cell: ctypes.c_void_p | ctypes.c_uint32) -> Callable[[], int]:
        """A call that sets the argument to what `cell` holds by then."""
        size = ctypes.c_size_t.from_param(ctypes.sizeof(cell))
        return functools.partial(_set_argument, self._pointer, argument, size, ctypes.byref(cell))

    def launcher(
        self, queue: int, groups: tuple[int, int], items: int, event: ctypes.c_void_p | None = None
    ) -> Callable[[], int]:
        """A call that queues the kernel. With a cell for it, it also makes an event, which the caller then owns."""
        ranges = map(ctypes.byref, _range(groups, items, (0, 0)))
        for_event = None if event is None else ctypes.byref(event)
        return functools.partial(_enqueue, _POINTER.from_param(queue), self._pointer, 2, *ranges, 0, None, for_event)
