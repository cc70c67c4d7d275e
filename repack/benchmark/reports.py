"""What `bench` and `time_kernel` return. These are also the fields of the JSON of `bench`."""

from __future__ import annotations

from dataclasses import dataclass

from repack.formats.release import VERSION
from repack.kernels.device import DeviceInfo
from repack.verification.reports import Failure


@dataclass(frozen=True)
class Timing:
    layout: str
    shape: tuple[int, int, int]  # experts, rows, columns
    tokens: int
    kernel: str
    seconds: float  # for the whole product, with its quantisation and routing
    gb_per_second: float  # of the planes that it needs, each counted once
    share_of_copy: float
    runtime_seconds: float | None = None  # for the same product in a runtime, if one was given and takes it
    runtime_buffer_type: str | None = None
    call_seconds: float | None = None  # for `multiply` on device arrays with `out`, if the device takes such arrays
    numpy_call_seconds: float | None = None  # for `multiply` on NumPy arrays, with the transfers, unless it is remote


@dataclass(frozen=True)
class Benchmark:
    ok: bool
    device: DeviceInfo
    dot_product: str
    copy_gb_per_second: float  # bytes read plus bytes written
    timings: tuple[Timing, ...]
    failures: tuple[Failure, ...]  # a layout and shape that fails its check is not timed
    runtime_device: DeviceInfo | None = None
    id: str | None = None  # of the container whose layouts were timed
    repack_version: str = VERSION


@dataclass(frozen=True)
class KernelTiming:
    tokens: int
    seconds: float  # for a call of the caller's function
    gb_per_second: float  # of the GGUF blocks that it needs, each counted once
    copy_gb_per_second: float  # bytes read plus bytes written
    repack_kernel: str
    repack_seconds: float  # for `multiply` with `out`, on the same arguments
    difference: float  # between the two results, as a share of the norm of repack's
