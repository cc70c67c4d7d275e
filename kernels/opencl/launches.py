"""Launches without an event, which pyopencl cannot do. On NVIDIA's GPUs an event more than doubles a launch's cost."""

from __future__ import annotations

import ctypes
import functools
import sys
from pathlib import Path
from typing import Any

import pyopencl as cl

_Pair = ctypes.c_size_t * 2
_POINTER, _COUNT = ctypes.c_void_p, ctypes.c_uint32


def _loader() -> str:
    """Name a library that leads to the OpenCL loader which pyopencl uses. Its wheels bring their own."""
    if sys.platform == "win32":  # which does not search a library's dependencies
        of_the_wheel = Path(cl.__file__).parents[1].glob("pyopencl.libs/opencl-*.dll")
        return str(next(of_the_wheel, "OpenCL"))
    return str(cl._cl.__file__)


_enqueue = ctypes.CDLL(_loader()).clEnqueueNDRangeKernel
_enqueue.argtypes = [_POINTER, _POINTER, _COUNT, _Pair, _Pair, _Pair, _COUNT, _POINTER, _POINTER]
_enqueue.restype = ctypes.c_int32


@functools.lru_cache(maxsize=1024)
def _range(groups: tuple[int, int], items: int, first_group: tuple[int, int]) -> tuple[Any, Any, Any]:
    """OpenCL's global offset, global size and local size."""
    return _Pair(first_group[0] * items, first_group[1]), _Pair(groups[0] * items, groups[1]), _Pair(items, 1)


def launch(queue: int, kernel: int, groups: tuple[int, int], items: int, first_group: tuple[int, int]) -> None:
    """`queue` and `kernel` are the driver's pointers."""
    offset, size, group = _range(groups, items, first_group)
    status = _enqueue(queue, kernel, 2, offset, size, group, 0, None, None)
    if status:
        kind = cl.MemoryError if status == cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE else cl.Error
        raise kind(f"clEnqueueNDRangeKernel failed: {cl.status_code.to_string(status, '%d')}")
