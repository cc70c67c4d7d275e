"""A local Vulkan device, through wgpu.

A shader takes a launch's buffers at bindings 0, 1, ... of group 0, and as one immediate structure the launch's first
group, then its integers.
"""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

from repack.formats.arrays import Array
from repack.formats.errors import DriverError
from repack.formats.limits import MIB
from repack.kernels.device import Buffer, BuildError, CompiledKernel, DeviceInfo, Driver, OutOfMemoryError, Program
from repack.kernels.vulkan.info import Facts, facts_by_name

_TYPES = {"DiscreteGPU": "gpu", "IntegratedGPU": "gpu", "CPU": "cpu"}
_ACCESS = {False: "read-only-storage", True: "storage"}  # by whether the shader writes the buffer
_IMMEDIATE_BYTES = 48
_LARGEST_BUFFER = 1 << 31  # shaders count bytes in u32
_STAGED_BYTES = 32 * MIB  # wgpu keeps a copy of what is written until the device has taken it


@contextlib.contextmanager
def _without_display_layer() -> Iterator[None]:
    """Mesa's layer that puts the display's GPU first complains on stderr where there is no desktop."""
    switch = "NODEVICE_SELECT"
    needed = switch not in os.environ and "XDG_RUNTIME_DIR" not in os.environ
    if needed:
        os.environ[switch] = "1"
    try:
        yield
    finally:
        if needed:
            os.environ.pop(switch, None)  # another thread may have been first


def _describe(adapter: Any, facts: Facts) -> DeviceInfo:
    about, limits = adapter.info, adapter.limits
    features = {
        "subgroups": "subgroup" in adapter.features,
        "dot": facts.has_dot,
        "dot_accelerated": facts.accelerates_dot,
    }
    largest = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], _LARGEST_BUFFER)
    return DeviceInfo(
        api="vulkan",
        platform=about["vendor"],
        name=about["device"],
        driver=about["description"],
        type=_TYPES.get(about["adapter_type"], "other"),
        memory=facts.memory,
        max_buffer=largest // 16 * 16,
        max_image_texels=0,
        max_work_items=min(limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"]),
        local_memory=limits["max-compute-workgroup-storage-size"],
        compute_units=0,
        shares_host_memory=about["adapter_type"] in ("IntegratedGPU", "CPU"),
        features=tuple(feature for feature, present in features.items() if present),
    )


def find() -> list[tuple[DeviceInfo, Callable[[], Driver]]]:
    """Each device, and a function that opens it."""
    with _without_display_layer():
        with contextlib.suppress(RuntimeError):  # a process has one instance, and it may be made already
            set_instance_extras(backends=["Vulkan"])
        adapters = [each for each in wgpu.gpu.enumerate_adapters_sync() if each.info["backend_type"] == "Vulkan"]
        facts = facts_by_name() if adapters else {}
    infos = [_describe(adapter, facts.get(adapter.info["device"], Facts())) for adapter in adapters]
    return [
        (info, functools.partial(VulkanDriver, adapter, info)) for adapter, info in zip(adapters, infos, strict=True)
    ]


class VulkanDriver(Driver):
    """Launches are recorded, and submitted together when a write, a read or a wait comes."""

    def __init__(self, adapter: Any, info: DeviceInfo) -> None:
        self.info = info
        features = ["immediates"]
        if "subgroups" in info.features:
            features.append("subgroup")
        with self._failing_as(f"opening {info.name}"):
            self._device = adapter.request_device_sync(required_features=features)
        self._queue = self._device.queue
        self._recording: tuple[Any, Any] | None = None  # an encoder and its open pass
        self._recorded: deque[Any] = deque()  # command buffers, each to be submitted by itself
        self._holds_back = False  # while a timing records its launches
        self._staged = 0
        self._last: str | None = None

    @contextlib.contextmanager
    def _failing_as(self, doing: str, kernel: str | None = None) -> Iterator[None]:
        try:
            yield
        except (wgpu.GPUError, RuntimeError) as error:
            cause = str(error).strip().rpartition("\n")[2].strip()  # wgpu lists causes from the outermost in
            message = f"the driver failed while {doing} ({cause}); " + self.remedy
            kind = OutOfMemoryError if isinstance(error, wgpu.GPUOutOfMemoryError) else DriverError
            raise kind(message, kernel, str(error)) from None

    def compile(self, program: Program) -> CompiledKernel:
        try:
            module = self._device.create_shader_module(code=program.source, label=program.label)
            entries = [
                {"binding": binding, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": _ACCESS[written]}}
                for binding, written in enumerate(program.writes_buffer)
            ]
            bindings = self._device.create_bind_group_layout(entries=entries)
            layout = self._device.create_pipeline_layout(bind_group_layouts=[bindings], immediate_size=_IMMEDIATE_BYTES)
            stage = {"module": module, "entry_point": program.entry}
            pipeline = self._device.create_compute_pipeline(layout=layout, compute=stage)
        except (wgpu.GPUError, RuntimeError) as error:
            message = f"the driver could not compile {program.label}; " + self.remedy
            raise BuildError(message, program.label, log=str(error)) from None
        return CompiledKernel((pipeline, bindings), program.label)

    def allocate(self, nbytes: int) -> Buffer:
        usage = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
        with self._failing_as(f"allocating {nbytes:,} bytes"):
            return Buffer(self._device.create_buffer(size=nbytes, usage=usage), nbytes)

    def write(self, buffer: Buffer, data: Array, offset: int = 0) -> None:
        self.flush()  # a write overtakes the launches that are only recorded
        flat = data.reshape(-1).view(np.uint8)
        for start in range(0, len(flat), _STAGED_BYTES):
            piece = flat[start : start + _STAGED_BYTES]
            with self._failing_as(f"writing {data.nbytes:,} bytes", self._last):
                self._queue.write_buffer(buffer.handle, offset + start, piece)
            self._staged += len(piece)
            if self._staged >= _STAGED_BYTES:
                self.finish()

    def launch(
        self,
        kernel: CompiledKernel,
        groups: tuple[int, int],
        items: int,
        args: Sequence[Buffer | int],
        first_group: tuple[int, int] = (0, 0),
    ) -> None:
        """`items` is the shader's own @workgroup_size."""
        self._last = kernel.label
        pipeline, bindings = kernel.handle
        buffers = [arg.handle for arg in args if isinstance(arg, Buffer)]
        integers = [*first_group, *(arg for arg in args if not isinstance(arg, Buffer))]
        numbers = np.zeros(_IMMEDIATE_BYTES // 4, np.uint32)  # a structure may end in padding
        numbers[: len(integers)] = integers
        with self._failing_as(f"launching {kernel.label}", kernel.label):
            entries = [{"binding": binding, "resource": buffer} for binding, buffer in enumerate(buffers)]
            group = self._device.create_bind_group(layout=bindings, entries=entries)
            if not self._recording:
                encoder = self._device.create_command_encoder()
                self._recording = encoder, encoder.begin_compute_pass()
            commands = self._recording[1]
            commands.set_pipeline(pipeline)
            commands.set_bind_group(0, group)
            commands.set_immediates(0, numbers, 0, numbers.nbytes)
            commands.dispatch_workgroups(*groups)

    def _end_recording(self) -> None:
        if not self._recording:
            return
        encoder, commands = self._recording
        self._recording = None
        with self._failing_as(f"launching {self._last}", self._last):
            commands.end()
            self._recorded.append(encoder.finish())

    def flush(self) -> None:
        self._end_recording()
        while self._recorded and not self._holds_back:
            with self._failing_as(f"running {self._last}", self._last):
                self._queue.submit([self._recorded.popleft()])

    def read(self, buffer: Buffer, nbytes: int, offset: int = 0) -> Array:
        self.flush()
        self._staged = 0
        with self._failing_as(f"running {self._last}", self._last):
            return np.frombuffer(self._queue.read_buffer(buffer.handle, offset, nbytes), np.uint8)

    def finish(self) -> None:
        self.flush()
        with self._failing_as(f"running {self._last}", self._last):
            if self._staged:
                self._queue.submit([])  # sends the writes on their way
            self._queue.on_submitted_work_done_sync()
        self._staged = 0

    def elapsed(self, enqueue: Callable[[], object], few_launches: bool = False) -> float:
        """The clock starts when all launches are recorded, since Python is slower than a small kernel."""
        self.finish()
        self._holds_back = True
        try:
            enqueue()
            self._end_recording()
        finally:
            self._holds_back = False
        start = time.perf_counter()
        self.finish()
        return time.perf_counter() - start

    def close(self) -> None:
        self.finish()
