"""The narrow interface that every kind of device implements. Nothing above it knows which is in use."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from repack.formats.errors import DriverError
from repack.formats.messages import option

if TYPE_CHECKING:
    from numpy.typing import NDArray


class OutOfMemoryError(DriverError):
    """The device or the host had no memory left, which other workers may have taken."""


class BuildError(DriverError):
    """The driver's compiler refused a kernel. The device itself is still sound."""


def complaint_in(log: str) -> str:
    """Choose the line of a compiler's log that says most."""
    lines = [line.strip() for line in log.strip().splitlines()]
    errors = [line for line in lines if "error" in line.lower()]
    return (errors or lines or ["it gives no reason"])[0]


def driver_remedy(may_try_portable: bool) -> str:
    return "try " + option("portable", True) + ", or another driver" if may_try_portable else "try another driver"


@dataclass(frozen=True)
class DeviceInfo:
    """A device's identity and limits, as its driver reports them. Sizes are in bytes."""

    api: str  # "opencl" or "vulkan"; "ggml" for a device of the user's own runtime
    platform: str
    name: str
    driver: str
    type: str  # "gpu", "cpu" or "other"
    memory: int  # 0 where the API does not tell
    max_buffer: int
    max_image_texels: int  # 0 without image buffers
    max_work_items: int
    local_memory: int
    compute_units: int  # 0 where the API does not tell
    shares_host_memory: bool
    features: tuple[str, ...]  # the optional instructions that kernels may use; `portable` drops them all
    rounds_to_nearest: bool = True  # OpenCL's embedded profile may round toward zero instead
    simulated: bool = False  # a simulator such as oclgrind, whose type is "other"
    unusable: str | None = None  # why no kernel can run on it, where `devices` has found that out


def is_discrete_gpu(info: DeviceInfo) -> bool:
    return info.type == "gpu" and not info.shares_host_memory


@dataclass(slots=True, unsafe_hash=True)  # never changed, but a frozen one takes three times as long to make
class Buffer:
    """Device memory, released when the last reference to it goes."""

    handle: Any
    nbytes: int


@dataclass(frozen=True)
class Program:
    """A whole source text with one kernel in it."""

    source: str
    entry: str
    label: str  # for messages, such as "matvec[tiled.q4_k]"
    options: str = ""  # for the compiler
    writes_buffer: tuple[bool, ...] = ()  # for each of the kernel's buffers; Vulkan must be told


@dataclass(frozen=True)
class CompiledKernel:
    handle: Any
    label: str
    max_items: int = 0  # the largest work-group that this kernel may have; 0 where the driver does not tell
    local_bytes: int = 0


class Gap(NamedTuple):
    """An argument of a launch that is given later, as an item of a list of buffers."""

    argument: int
    item: int


class OpenLaunch(NamedTuple):
    """The launch of a whole grid, which still lacks some of its buffers. `args` may hold anything in their places."""

    kernel: CompiledKernel
    groups: tuple[int, int]
    items: int
    args: Sequence[Buffer | int]
    operands: list[Gap]
    scratch: list[Gap]


class BoundLaunches(Protocol):
    """Launches whose arguments stay with the driver from one call to the next. They keep no buffer alive."""

    def set_scratch(self, scratch: Sequence[Buffer]) -> None:
        """Call it before the first `enqueue`, and again once any of these buffers has been replaced."""

    def enqueue(self, operands: Sequence[Buffer], with_event: bool) -> Any:
        """Queue them all. Return the API's event of the last, or None if that is not asked for."""


SpareBuffer = Callable[[str, int], Buffer]  # gives scratch for a purpose, of at least that many bytes
# Takes x, the ids, y, and whether an event is wanted. It returns that of its last launch, or None.
EnqueueProduct = Callable[[Buffer, Buffer | None, Buffer, bool], Any]


class Interop(Protocol):
    """Works with the contiguous arrays that an API's own Python package keeps on the device."""

    def form(self, array: Any) -> Hashable:
        """All that a product checks of an operand, which may be anything. It tells nothing of the array's memory."""

    def run(self, enqueue: EnqueueProduct, x: Any, ids: Any, out: Any, spare: SpareBuffer) -> None:
        """Queue a product after the work that is pending on its arrays, and make later users of `out` wait for it.

        `ids` may also be a Buffer, or None.
        """

    def whole_buffers(self, arrays: Sequence[Any]) -> list[Buffer]:
        """The arrays' own memory. Raise unless kernels can use each where it lies, and none is another's."""

    def empty(self, shape: tuple[int, ...], like: Any) -> Any:
        """A new f32 array, whose memory comes from where that of `like` did."""

    def to_device(self, data: NDArray[Any]) -> Any: ...

    def to_host(self, array: Any) -> NDArray[Any]: ...


class Driver(ABC):
    """An in-order queue on one device. Failures of the driver are raised as DriverError.

    Only `compile`, `read` and `finish` need to wait for the device, so a failure may surface in a later call.
    """

    info: DeviceInfo
    uploads_in_place = False  # whether `upload` may use the array's own memory
    remedy = driver_remedy(may_try_portable=True)  # for its failures

    @abstractmethod
    def compile(self, program: Program) -> CompiledKernel:
        """Build the program, and return its kernel."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer:
        """New memory, with any content. Sizes and offsets are always multiples of four."""

    @abstractmethod
    def write(self, buffer: Buffer, data: NDArray[Any], offset: int = 0) -> None:
        """Copy a contiguous array into `buffer`. The caller may change the array as soon as this returns."""

    @abstractmethod
    def launch(
        self,
        kernel: CompiledKernel,
        groups: tuple[int, int],
        items: int,
        args: Sequence[Buffer | int],
        first_group: tuple[int, int] = (0, 0),
    ) -> None:
        """Queue a grid of work-groups, each a line of `items` work-items. Integers are passed as u32."""

    @abstractmethod
    def read(self, buffer: Buffer, nbytes: int, offset: int = 0) -> NDArray[Any]:
        """Wait for the queue, and return that range of `buffer` as a new array of bytes."""

    @abstractmethod
    def finish(self) -> None:
        """Wait for the queue."""

    def read_into(self, buffer: Buffer, out: NDArray[Any]) -> None:
        """Wait for the queue, and fill a contiguous array from the start of `buffer`."""
        out[...] = self.read(buffer, out.nbytes).view(out.dtype).reshape(out.shape)

    def bind(self, launches: Sequence[OpenLaunch]) -> BoundLaunches | None:
        """A quicker way than `launch` to repeat these launches, if this driver has one."""
        return None

    def flush(self) -> None:  # noqa: B027 (a driver that submits each launch by itself has nothing to do)
        """Submit what is queued, without waiting for it."""

    def image(self, buffer: Buffer) -> Buffer:
        """A read-only image of one-channel u32 texels over `buffer`; only within `info.max_image_texels`."""
        raise NotImplementedError

    def upload(self, data: NDArray[Any]) -> Buffer:
        """A buffer that kernels only read. It may share the array's memory, so the array must not change."""
        buffer = self.allocate(data.nbytes)
        self.write(buffer, data)
        return buffer

    def host_memory(self, nbytes: int) -> NDArray[Any] | None:
        """Bytes on the host that `write` sends faster than others, if there are such."""
        return None

    @property
    def arrays(self) -> Interop | None:
        """None, unless this API has arrays that live on the device."""
        return None

    def interop(self, array: Any) -> Interop | None:
        """None, unless `array` lives on this device."""
        return None

    def elapsed(self, enqueue: Callable[[], object], few_launches: bool = False) -> float:
        """Seconds that the device takes for the launches that `enqueue` makes. Up to a hundred are few."""
        return self.wall_seconds(enqueue)

    def wall_seconds(self, enqueue: Callable[[], object]) -> float:
        """Seconds from the call of `enqueue` on an idle device until the device is idle again."""
        self.finish()
        start = time.perf_counter()
        enqueue()
        self.finish()
        return time.perf_counter() - start

    def close(self) -> None:  # noqa: B027 (most devices hold nothing that outlives them)
        """Release what the garbage collector cannot."""
