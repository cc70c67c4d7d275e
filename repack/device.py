"""Devices as the library's users see them, and what they load: a tensor's own planes, or those made of a raw one."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Iterator
from typing import Any

import numpy as np

from repack.execution.options import DEFAULT_TIMEOUT
from repack.formats import packing
from repack.formats.arrays import Array
from repack.formats.container.records import RAW
from repack.formats.errors import InputError, UsageError
from repack.formats.geometry import TILE, Dims, Region, bank_dims
from repack.formats.layouts import Layout
from repack.formats.layouts.for_raw import AS_IT_LIES, KERNEL_LAYOUTS
from repack.formats.limits import MIB
from repack.kernels import discovery
from repack.kernels.device import DeviceInfo
from repack.kernels.forks import user_of_drivers
from repack.kernels.matrix import DeviceMatrix
from repack.kernels.parts import split
from repack.kernels.suite import Suite
from repack.model import Tensor, flat_planes, layouts_by_api, raw_bytes, release_pages, while_checked

_PACKED_AT_ONCE = 2 * MIB  # of the largest plane


class BadScaleError(InputError):
    """A raw tensor has a block that is not valid."""


def layout_on(tensor: Tensor, api: str) -> Layout:
    """The tensor's layout on a device of that API."""
    layouts = layouts_by_api(tensor)
    if api in layouts:
        return layouts[api]
    subject = f"tensor {tensor.name!r} is " + (f"raw {tensor.type}" if tensor.layout == RAW else tensor.layout)
    if layouts:
        raise UsageError(f"{subject}; open a device with api={next(iter(layouts))!r} for it")
    if not any(layout.type.name == tensor.type for layout in KERNEL_LAYOUTS.values()):
        raise UsageError(f"{subject}, and no kernel reads that type; use its dequantize()")
    raise UsageError(f"{subject}, and no kernel reads that in the shape {list(tensor.shape)}; use its dequantize()")


@contextlib.contextmanager
def _kernel_planes(tensor: Tensor, layout: Layout) -> Iterator[dict[str, Array]]:
    """The planes that the layout's kernels read, as flat bytes. If they are damaged, the end of the block raises."""
    if tensor.layout == RAW:
        yield _of_raw_tensor(tensor, layout)
        return
    with while_checked(tensor, [plane.name for plane in layout.kernel_planes]) as usable:
        _, _, planes = flat_planes(usable.layout, usable.shape, usable.planes, for_kernels=True)
        yield planes


def _of_raw_tensor(tensor: Tensor, layout: Layout) -> dict[str, Array]:
    dims = bank_dims(tensor.shape)
    if layout not in AS_IT_LIES:
        return _packed(tensor, layout, dims)
    (plane,) = layout.planes
    for region, blocks in _runs(tensor, layout, dims):
        _check_scales(tensor, layout, region, blocks, {plane.name: blocks})
    return {plane.name: raw_bytes(tensor)}


def _runs(tensor: Tensor, layout: Layout, dims: Dims) -> Iterator[tuple[Region, Array]]:
    """Small regions with their source bytes. Of a mapped tensor, only the present one counts as resident."""
    for region in split(layout, dims, max(_PACKED_AT_ONCE, 2 * TILE * dims.columns)):
        rows, where = region.flat_rows(dims), region.source_range(layout.type, dims)
        with while_checked(tensor, [RAW], np.arange(rows.start, rows.stop)) as usable:
            blocks = raw_bytes(usable)[where.start : where.stop]
        yield region, blocks
        release_pages(tensor)


def _check_scales(tensor: Tensor, layout: Layout, region: Region, blocks: Array, planes: dict[str, Array]) -> None:
    dims = bank_dims(tensor.shape)
    if bad := packing.find_bad_scale(layout, region.dims(dims), blocks, planes):
        block = region.source_range(layout.type, dims).start // layout.type.nbytes + bad.block
        raise BadScaleError(
            f"tensor {tensor.name!r}, block {block}: {bad.cause}, which no kernel reads; use a sound copy of the model"
        )


def _on_a_page(nbytes: int) -> Array:
    """New bytes, placed so that a device that shares the host's memory reads them without a copy."""
    room = np.empty(nbytes + mmap.PAGESIZE, np.uint8)
    start = -room.ctypes.data % mmap.PAGESIZE
    return room[start : start + nbytes]


def _packed(tensor: Tensor, layout: Layout, dims: Dims) -> dict[str, Array]:
    with while_checked(tensor, planes=[]) as unread:
        raw_bytes(unread)  # first, so that a wrong shape allocates nothing
    planes = {plane.name: _on_a_page(layout.plane_bytes(plane, dims)) for plane in layout.kernel_planes}
    for region, blocks in _runs(tensor, layout, dims):
        of_region = packing.pack(layout, region.dims(dims), blocks)
        _check_scales(tensor, layout, region, blocks, of_region)
        for plane in layout.kernel_planes:
            place = packing.cut(layout, plane, dims, planes[plane.name], region.experts, region.rows)
            place[...] = of_region[plane.name].reshape(place.shape)
    return planes


class Device:
    """An open device; see `open_device`. Threads may share it and what it loads, and then take turns."""

    def __init__(self, suite: Suite) -> None:
        self._suite = suite
        self.info: DeviceInfo = suite.driver.info

    def load(self, tensor: Tensor) -> DeviceMatrix:
        """Put a tensor's planes on the device: without a copy where an OpenCL device shares the host's memory.

        A raw tensor is packed on the way, into an exact layout, unless this device's kernels read it as it lies.
        Planes from a container are held against their digests meanwhile.
        """
        layout = layout_on(tensor, self.info.api)
        with _kernel_planes(tensor, layout) as planes:
            matrix = DeviceMatrix(self._suite, layout, tuple(tensor.shape), planes)
        if not self._suite.driver.uploads_in_place:
            release_pages(tensor)
        return matrix

    def finish(self) -> None:
        """Wait for everything that is queued."""
        with self._suite.in_use():
            self._suite.driver.finish()

    def close(self) -> None:
        if self._suite.owner.is_this_process:  # a forked copy has nothing of its own to release
            with self._suite.in_use():
                self._suite.driver.close()

    def __enter__(self) -> Device:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def open_suite(
    device: int | str | None, *, api: str | None, queue: Any, via: str | None = None, portable: bool
) -> Suite:
    """Open a device in this process, with the arguments of `open_device`."""
    if queue is None:
        opened = discovery.open_device(api, device, via, DEFAULT_TIMEOUT)
    elif device is not None or via is not None or api not in (None, "opencl"):
        raise UsageError("a queue has its device already; pass it without device, api or via")
    else:
        from repack.kernels.opencl.device import OpenCLDriver  # late: pyopencl may be missing

        user_of_drivers().require()
        opened = OpenCLDriver(queue)
    return discovery.suite_for(opened, portable)


def open_device(
    device: int | str | None = None,
    *,
    api: str | None = None,
    queue: Any = None,
    via: str | None = None,
    portable: bool = False,
    tune: bool = False,
) -> Device:
    """Open a device by its index or a part of its name; by default the best GPU, else a CPU driver.

    `api` is "opencl" or "vulkan"; by default the first that has such a device. With `queue`, an in-order
    pyopencl.CommandQueue, everything runs on the caller's own context and queue. With `tune`, the first product
    of each shape and size of batch times a few kernels, and later ones take the quickest.
    """
    suite = open_suite(device, api=api, queue=queue, via=via, portable=portable)
    suite.tunes = tune
    return Device(suite)
