"""The kernels of one API on one device: builds them on first use, launches them, and keeps their scratch buffers."""

from __future__ import annotations

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from typing import NamedTuple

import numpy as np

from repack.formats.arrays import Array
from repack.formats.layouts import Layout
from repack.kernels import launch_limits
from repack.kernels.device import Buffer, BuildError, CompiledKernel, Driver, Program, complaint_in, driver_remedy
from repack.kernels.forks import OwningProcess, abandon_in_forks
from repack.kernels.scratch import Scratch, StandInScratch
from repack.kernels.spec import BLOCK, Argument, Kernel, LaunchGrid, Part, Product, Routing, Utilities, ceil_div
from repack.kernels.steps import Step, Watch

POISON = 0x7FC0DEAD  # a NaN, so that a result that was never written cannot pass
MOST_GROUPS = 65535  # along one axis, in Vulkan
_FLAT_GRID_WIDTH = 256  # narrow, so that small launches take the same paths as large ones
_SMALL_BUFFER = 1 << 32
_SINGLE_VALUES = (int, Buffer, np.integer)


CutLaunch = Callable[[Kernel, LaunchGrid], Iterable[launch_limits.Slice]]


class Launch(NamedTuple):
    """A kernel that is compiled and fits the device, with its grid and its arguments."""

    kernel: Kernel
    layout: Layout | None
    small_buffers: bool
    compiled: CompiledKernel
    grid: LaunchGrid
    items: int
    slices: list[launch_limits.Slice]
    values: list[Buffer | int]


class Suite(ABC):
    utilities: Utilities
    has_bf16 = False  # whether some products round to bf16, so that `compare_weights` gives sums for them too

    def __init__(self, driver: Driver, portable: bool = False, watch: Watch | None = None) -> None:
        self.driver = driver
        self.portable = portable
        self.features = frozenset(() if portable else driver.info.features)
        self.compute_units = launch_limits.compute_units(driver.info)
        self.launch_budget = launch_limits.launch_budget(driver.info)
        self.poisons_results = False  # whether results start as NaN; the verifier turns it on
        self.tunes = False  # whether timings correct the cost rule
        self.corrections: dict[Hashable, dict[str, float]] = {}  # which tuning.py keeps here
        self.unbuilt: dict[str, str] = {}  # a warning for each optional product that did not compile, by its label
        self.labels_run: dict[str, None] = {}
        self.cut_launch: CutLaunch = self.within_budget  # the verifier also cuts launches in other ways
        self.scratch = Scratch(driver)
        self.owner = OwningProcess()
        abandon_in_forks(self)
        driver.remedy = driver_remedy(may_try_portable=not portable)
        self._turn = threading.RLock()
        self.watch = watch
        self._compiled: dict[tuple[str, bool], CompiledKernel] = {}
        self._recorded: list[Launch] | None = None

    def in_use(self) -> AbstractContextManager[object]:
        """Around each call of the library. Threads take turns, since they share the kernels and the scratch buffers."""
        self.owner.require()
        return self._turn

    @property
    @abstractmethod
    def dot_product(self) -> str:
        """How the integer kernels multiply, in a few words."""

    @abstractmethod
    def program(self, kernel: Kernel, layout: Layout | None, small_buffers: bool = True) -> Program:
        """`small_buffers` promises that 32 bits can count the bytes of every buffer."""

    @abstractmethod
    def products(self, part: Part, routed: bool) -> list[Product]:
        """Those that can run on this part, a matrix-vector one first. Of two that cost alike, the first is better."""

    def usable(self, products: Iterable[Product], routed: bool) -> list[Product]:
        supported = [product for product in products if product.needs <= self.features]
        return [product for product in supported if product.takes_ids or not routed]

    def route(self, part: Part, ids: Buffer, positions: int, tile_slots: int) -> Routing | None:
        """Queue the routing that the batched products use, if this API has any."""
        return None

    def wake(self) -> None:
        """Before a timing: bring the device up to speed, if this API lets it slow down while idle."""
        return

    def announce(self, doing: str, label: str | None = None) -> None:
        """Tell the supervisor, if there is one, what the driver is about to do, and with which kernel."""
        if self.watch:
            self.watch(step_of(doing, label))

    def _compile(self, kernel: Kernel, layout: Layout | None, small_buffers: bool = True) -> CompiledKernel:
        label = kernel.label(layout)
        if (label, small_buffers) not in self._compiled:
            # Before compiling too, since some compilers would fail on it.
            launch_limits.require_local_memory(self.driver.info, label, kernel.local_bytes_for(layout))
            self.announce("compiling", label)
            try:
                compiled = self.driver.compile(self.program(kernel, layout, small_buffers))
            except BuildError as error:
                if isinstance(kernel, Product) and kernel.needs:
                    self.unbuilt[label] = (
                        f"the driver cannot compile the optional kernel {label}, so the other kernels take its place"
                        f" ({complaint_in(error.log)})"
                    )
                raise
            launch_limits.require_local_memory(self.driver.info, label, compiled.local_bytes)
            self._compiled[label, small_buffers] = compiled
        return self._compiled[label, small_buffers]

    def builds(self, product: Product, layout: Layout) -> bool:
        """Compile a product that needs optional instructions, and tell whether that worked. The others must."""
        label = product.label(layout)
        if product.needs and label not in self.unbuilt:
            with suppress(BuildError):
                self._compile(product, layout)
        return label not in self.unbuilt

    def _allowed_items(self, compiled: CompiledKernel) -> int:
        return compiled.max_items or self.driver.info.max_work_items

    def fitting_items(self, kernel: Kernel, layout: Layout | None, wanted: int) -> int:
        """The largest power of two, up to `wanted`, that the device allows this kernel in a work-group."""
        allowed = min(wanted, self.driver.info.max_work_items, self._allowed_items(self._compile(kernel, layout)))
        return 1 << (allowed.bit_length() - 1)

    def _in_order(self, kernel: Kernel, arguments: Mapping[str, Argument]) -> list[Buffer | int]:
        if arguments.keys() != kernel.arguments.keys():
            raise TypeError(f"{kernel.name} takes {', '.join(kernel.arguments)}, not {', '.join(arguments)}")
        values: list[Buffer | int] = []
        for name in kernel.arguments:
            argument = arguments[name]
            if isinstance(argument, _SINGLE_VALUES):  # quicker than asking whether it is a Sequence
                values.append(argument)
            elif argument is None:  # neither Vulkan nor the agent can pass a null buffer
                values.append(self.scratch("unread", 16))
            else:
                values.extend(argument)
        return values

    def within_budget(self, kernel: Kernel, grid: LaunchGrid) -> Iterable[launch_limits.Slice]:
        """Cut a grid into launches that the device's watchdog allows, if the kernel can start at any group."""
        return launch_limits.slices(grid, self.launch_budget if kernel.takes_offsets else launch_limits.UNLIMITED)

    def run(self, kernel: Kernel, layout: Layout | None, grid: LaunchGrid, **arguments: Argument) -> None:
        values = self._in_order(kernel, arguments)
        small_buffers = max([value.nbytes for value in values if type(value) is Buffer]) < _SMALL_BUFFER
        compiled = self._compile(kernel, layout, small_buffers)
        items = grid.items or kernel.items
        # NVIDIA's driver allows 256 items whatever registers a kernel has, and launches as many as those permit.
        allowed = self.driver.info.max_work_items if kernel.most_registers else self._allowed_items(compiled)
        launch_limits.require_items(self.driver.info, compiled.label, items, allowed)
        slices = list(self.cut_launch(kernel, grid))
        launch = Launch(kernel, layout, small_buffers, compiled, grid, items, slices, values)
        if self._recorded is None:
            self.submit(launch, values)
        else:
            self._recorded.append(launch)

    def submit(self, launch: Launch, values: list[Buffer | int]) -> None:
        """Queue a launch with these arguments: its own, or those with real buffers for its stand-ins."""
        compiled = launch.compiled
        is_new = compiled.label not in self.labels_run
        if self.watch and (is_new or launch.layout):  # later on, a short kernel counts as a part of its product
            self.announce("running", compiled.label)
        for first_group, groups in launch.slices:
            if first_group != (0, 0):
                self.driver.flush()  # a watchdog may time all that is submitted together
            self.driver.launch(compiled, groups, launch.items, values, first_group)
        if is_new:
            self.labels_run[compiled.label] = None
            if self.watch:
                self.driver.finish()  # some drivers compile only now

    def record(self, enqueue: Callable[[], object]) -> list[Launch]:
        """Return the launches that `enqueue` makes, and run none. Their scratch and counters are stand-ins."""
        launches: list[Launch] = []
        scratch = self.scratch
        self._recorded, self.scratch = launches, StandInScratch(self.driver)
        try:
            enqueue()
        finally:
            self._recorded, self.scratch = None, scratch
        return launches

    def run_flat(self, kernel: Kernel, layout: Layout | None, items: int, /, **arguments: Argument) -> int:
        """Launch at least that many work-items, and return the number of groups."""
        groups = ceil_div(items, kernel.items)
        height = min(ceil_div(groups, _FLAT_GRID_WIDTH), MOST_GROUPS)
        grid = LaunchGrid(ceil_div(groups, height), height)
        self.run(kernel, layout, grid, **arguments)
        return grid.width * grid.height

    def counters(self, purpose: str, nbytes: int) -> Buffer:
        """Words that start as zeros. A kernel that counts in them leaves them so."""
        # A write of the zeros might wait for all that is queued.
        return self.scratch.counters(purpose, nbytes, clear=lambda buffer: self.fill(buffer, nbytes // 4, 0))

    def results(self, purpose: str, floats: int) -> Buffer:
        """Scratch for a kernel to write."""
        buffer = self.scratch(purpose, 4 * floats)
        if self.poisons_results:
            self.fill(buffer, floats, POISON)
        return buffer

    def put(self, purpose: str, data: Array) -> Buffer:
        buffer = self.scratch(purpose, data.nbytes)
        self.driver.write(buffer, whole_words(data))
        return buffer

    def read_floats(self, buffer: Buffer, *shape: int) -> Array:
        return self.driver.read(buffer, 4 * math.prod(shape)).view(np.float32).reshape(shape)

    def fill(self, buffer: Buffer, words: int, value: int) -> None:
        self.run_flat(self.utilities.fill, None, ceil_div(words, 16), words=buffer, count=words, value=value)

    def quantize(self, x: Buffer, blocks: int) -> tuple[Buffer, Buffer]:
        """Queue q8_1 quantisation: codes i8 [blocks, 32], and each block's scale and sum, f32 [blocks, 2]."""
        codes, scales = self.scratch("codes", BLOCK * blocks), self.scratch("scales", 8 * blocks)
        self.run_flat(self.utilities.quantize, None, blocks, x=x, codes=codes, scales=scales, blocks=blocks)
        return codes, scales

    def rows_at_once(self, columns: int, most_bytes: int) -> int:
        """How many rows to give one `dequantize`, so that its result fits and its launch is short."""
        weights = min(most_bytes // 4, self.driver.info.max_buffer // 4, self.launch_budget // 16)
        return max(1, weights // columns)

    def dequantize(self, part: Part, rows: Array, out: Buffer) -> None:
        """Queue the decoding of rows, counted through the part's experts, to f32 [len(rows), K]."""
        columns = part.dims.columns
        indices = self.put("rows", rows.astype(np.uint32))
        self.run_flat(
            self.utilities.dequantize,
            part.layout,
            len(rows) * columns // BLOCK,
            planes=part.planes,
            rows=indices,
            out=out,
            M=part.dims.rows,
            K=columns,
            count=len(rows),
        )


def step_of(doing: str, label: str | None) -> Step:
    return Step(f"{doing} {label}" if label else doing, kernel=label)


def is_poison(value: float) -> bool:
    """Whether a result still has the bits with which the verifier filled its place."""
    return bool(np.float32(value).view(np.uint32) == POISON)


def whole_words(data: Array) -> Array:
    """The array's bytes, with zeros up to a multiple of four, which devices require."""
    flat = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
    if len(flat) % 4 == 0:
        return flat
    return np.concatenate([flat, np.zeros(-len(flat) % 4, np.uint8)])
