"""What `verify`, `check` and `selftest` return. These are also the fields of their JSON."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from repack.formats.release import VERSION
from repack.kernels.device import DeviceInfo
from repack.planning.shares import Loading


@dataclass(frozen=True)
class Indices:
    """Those along one axis at which something is wrong."""

    count: int  # of the ones that were examined
    runs: tuple[tuple[int, int], ...]  # each with its first and its last index. They hold them all; none for a scatter
    period: int | None = None  # if the runs repeat: they then hold the indices' remainders


@dataclass(frozen=True)
class Extent:
    """How far a fault of another's kernel reaches, at one batch size. An axis is None if the fault is all along it."""

    share: float  # of the tensor's weights that act wrongly, each on its own
    description: str  # all of this in words
    share_examined: float = 1.0  # under 1 if time ran out. The rest of this then comes from that sample
    tokens: Indices | None = None
    experts: Indices | None = None
    rows: Indices | None = None
    columns: Indices | None = None


@dataclass(frozen=True)
class Failure:
    check: str  # "bytes", "health", "weights" or "kernels"; on request also "source", "id" or "coverage"
    message: str
    kernel: str | None = None
    # The first wrong place, as far as it is known. With a column the values are weights, without one results.
    expert: int | None = None
    row: int | None = None
    column: int | None = None
    expected: float | None = None
    actual: float | None = None
    batches: tuple[int, ...] = ()  # the values of N at which another's kernel was wrong
    extent: Extent | None = None  # for another's kernel, where it was sought


@dataclass(frozen=True)
class Sensitivity:
    """What a check of another's kernel could not have seen. Errors are of one weight, over its tensor's largest."""

    precision: str  # the strictest contract that the kernel met
    unseen_error: float
    unseen_error_at_other_batches: float  # for a fault that shows only at a batch size with coarser probes
    weights_unresolved: int  # those whose code step is too small to be sure of


@dataclass(frozen=True)
class CheckReport:
    ok: bool
    failures: tuple[Failure, ...]  # the first of each check
    batches: tuple[int, ...]  # the values of N that were tried
    sensitivity: Sensitivity
    conclusion: str  # in words: the first failure, or what was proved and what could have passed unseen
    looser_precision: str | None = None  # after a failure: a contract that the kernel does meet


@dataclass(frozen=True)
class Unchecked:
    name: str
    reason: str


@dataclass(frozen=True)
class TensorVerdict:
    name: str
    ok: bool
    layout: str
    checks: tuple[str, ...]  # those that ran
    failures: tuple[Failure, ...]  # the first of each check
    buffer_type: str | None = None  # where a runtime put it
    took_planes: bool = False  # the runtime was given the planes as they lie, and converted nothing
    type: str | None = None


@dataclass(frozen=True)
class Calls:
    """What a runtime was asked to compute."""

    backends: tuple[str, ...]  # the names of the devices that got a product
    batches_of_all: tuple[int, ...]  # the values of N that every checked tensor met
    batches_of_kinds: tuple[int, ...]  # and those that the first of every kind met
    variants: tuple[str, ...]  # the other calls that were made where the model has them, in words
    description: str


@dataclass(frozen=True)
class Overflow:
    """A runtime's product that is right, but not for large activations."""

    tensor: str
    backend: str
    tokens: int
    activation: float  # the least size of them at which it overflowed
    result: float  # the largest right result at that size


@dataclass(frozen=True)
class Fault:
    """The failures of a runtime that have one cause."""

    backend: str
    buffer_type: str
    types: tuple[str, ...]  # several, if they fail at the same N and in the same pattern
    operation: str
    variants: tuple[str, ...]  # what sets the calls apart from plain ones, in words
    batches: tuple[int, ...]  # the values of N at which it is wrong
    right_batches: tuple[int, ...]
    tensors: tuple[str, ...]  # that failed
    suspects: tuple[str, ...]  # of the same kinds, which did not meet those calls
    example: Failure  # of the first tensor
    description: str
    remedy: str  # that keeps llama.cpp running
    saved: Path | None = None  # the smallest GGUF that still fails


@dataclass(frozen=True)
class Fit:
    device_bytes: int
    largest_plane_bytes: int
    fits_memory: bool | None  # None where the driver does not tell
    fits_buffers: bool


@dataclass(frozen=True)
class Verification:
    ok: bool
    path: Path
    id: str | None  # None if the container is too damaged to have one
    failures: tuple[Failure, ...]  # those of the file as a whole
    tensors: tuple[TensorVerdict, ...] = ()
    left_out: tuple[str, ...] = ()  # the tensors that --quick or --tensor passed over
    checks: tuple[str, ...] = ()
    device: DeviceInfo | None = None  # None if no kernel ran
    devices: tuple[DeviceInfo, ...] = ()  # two for a container that mixes OpenCL and Vulkan layouts
    gpu_tested: bool = False
    dot_product: str | None = None
    kernels: tuple[str, ...] = ()
    bytes_checked: int = 0
    bytes_total: int = 0
    weights_checked: int = 0  # on the device
    fit: Fit | None = None
    warnings: tuple[str, ...] = ()
    weights_total: int = 0  # the elements of all tensors
    weights_raw: int = 0  # of the raw tensors that only the host checked
    weights_left_out: int = 0
    conclusion: str | None = None  # how much was proved and what became of the rest, in words; None unless ok
    not_checked: tuple[Unchecked, ...] = ()  # chosen tensors that a runtime did not multiply
    sensitivity: Sensitivity | None = None  # for a runtime: the worst of its tensors
    target: str | None = None  # the container's
    repack_version: str = VERSION
    seconds: float = field(default=0.0, compare=False)
    caveats: tuple[str, ...] = ()  # what was not tested, such as a GPU or llama.cpp's own kernels
    loading: Loading | None = None  # of a container, by a runtime
    calls: Calls | None = None  # these three are a runtime's too
    faults: tuple[Fault, ...] = ()
    overflows: tuple[Overflow, ...] = ()


@dataclass(frozen=True)
class LayoutVerdict:
    layout: str
    result: str  # "passed", "failed", or "not checked" if a runtime declines it or the device is lost
    safe_kernels: tuple[str, ...]  # the products that passed every check
    failures: tuple[Failure, ...]  # their checks are verify's, "driver" for a crash or a hang, or "limits"


@dataclass(frozen=True)
class SelfTest:
    ok: bool
    exit_code: int  # the command line's
    device: DeviceInfo
    gpu_tested: bool
    layouts: tuple[LayoutVerdict, ...]
    warnings: tuple[str, ...]
    repack_version: str
    seconds: float = field(compare=False)
    caveats: tuple[str, ...] = ()  # what was not tested
