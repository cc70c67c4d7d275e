"""What a kernel declares of itself, and what a product is asked to do. Each API's catalogue fills these in."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

from repack.formats.geometry import Dims, Region
from repack.formats.layouts import Layout
from repack.formats.types import BlockType
from repack.formats.types.formula import Half
from repack.kernels.device import Buffer, DeviceInfo

if TYPE_CHECKING:
    from repack.kernels.suite import Suite

BLOCK = 32  # weights that a reader returns at once, and activations that share a q8_1 scale
MAX_PART_EXPERTS = 1024  # what the router holds in local memory
MAX_PART_ROWS = 1 << 19  # keeps every axis of a launch within 65,535 groups
_FEWEST_UNDITHERED_VALUES = 16
PLANES = "planes"  # the argument that stands for all the planes that a layout's kernels read
Argument = Buffer | int | Sequence[Buffer] | None  # None for a buffer that this launch does not read


def ceil_div(count: int, size: int) -> int:
    return (count + (size - 1)) // size


class Use(Enum):
    """Of an argument."""

    READ = auto()  # a buffer
    WRITTEN = auto()  # a buffer, which may also be read
    NUMBER = auto()  # a u32


def reads(*names: str) -> dict[str, Use]:
    return dict.fromkeys(names, Use.READ)


def writes(*names: str) -> dict[str, Use]:
    return dict.fromkeys(names, Use.WRITTEN)


def numbers(*names: str) -> dict[str, Use]:
    return dict.fromkeys(names, Use.NUMBER)


RESULTS = writes("y") | numbers("M", "K", "y_stride", "y_first")  # the arguments that every product has


class Decoder(Enum):
    """The code that a kernel needs for a layout, before its own sources."""

    NONE = auto()
    READER = auto()  # of the layout's planes
    REFERENCE = auto()  # of the source's blocks, for the verifier


class Arithmetic(Enum):
    """What a product rounds before it multiplies. All add in f32."""

    F32 = auto()  # nothing
    Q8_1 = auto()  # the activations, to eight bits: by the product itself or by a kernel before it
    BF16 = auto()  # the activations and the weights, as docs/reference/kernels.md states


def is_lopsided(kind: BlockType) -> bool:
    """Tell whether a block's weights lack their opposites, so that their errors of rounding do not cancel.

    Activations of one sign, as after a ReLU, then add up whatever error the weights of a block share.
    """
    if kind.grid:
        return kind.grid.shifted
    if kind.has_codebook:
        return any(-value not in kind.values for value in kind.values)
    return isinstance(kind.formula.minimum, Half)


def is_dithered(kind: BlockType) -> bool:
    """Tell whether the products in bf16 nudge a type's weights apart before they round them.

    Equal weights would round alike. A lopsided type with few values has so many of those in a block that their error
    would pass that of the integer kernels, for activations with a large mean.
    """
    return is_lopsided(kind) and len(kind.values) < _FEWEST_UNDITHERED_VALUES


@dataclass(frozen=True, eq=False, kw_only=True)
class Kernel:
    name: str
    entry: str
    sources: tuple[str, ...]  # in the API's folder of sources, without their suffix
    decoder: Decoder = Decoder.NONE
    arguments: Mapping[str, Use]  # in their order
    items: int = 64  # in a work-group, unless its launch names fewer; ITEMS in the sources
    parameters: Mapping[str, int] = field(default_factory=dict)  # constants of the sources that may be tuned
    local_bytes: int = 0
    half_minimum_bytes: int = 0  # more of them, for a type with a minimum for each half of a block
    needs: frozenset[str] = frozenset()  # of a device's features
    most_registers: int | None = None  # of a work-item, for a kernel that needs one of NVIDIA's GPUs
    takes_offsets: bool = True  # whether it can start at any group, so that a long launch can be cut
    reads_image: bool = False  # whether its first plane comes as an image

    def label(self, layout: Layout | None) -> str:
        return f"{self.name}[{layout.id}]" if layout else self.name

    def parameters_for(self, layout: Layout | None) -> Mapping[str, int]:
        return self.parameters

    def local_bytes_for(self, layout: Layout | None) -> int:
        if layout and layout.type.has_minimum and layout.type.weights_per_scale < BLOCK:
            return self.local_bytes + self.half_minimum_bytes
        return self.local_bytes


class LaunchGrid(NamedTuple):
    """The work-groups of a launch."""

    width: int
    height: int = 1
    items: int | None = None  # where they are fewer than the kernel's own
    group_work: int = 0  # the multiply-adds of a group, if the launch may be cut into shorter ones


@dataclass
class Part:
    """A region of a tensor on a device: as much of it as fits the device's buffers."""

    layout: Layout
    region: Region
    dims: Dims
    planes: list[Buffer]
    code_image: Buffer | None = None  # made on first use


class Operands(NamedTuple):
    """y[p] = expert ids[p] times x[p // picks], for each position p."""

    x: Buffer  # f32 [positions / picks, K]
    ids: Buffer | None  # u32 [positions]; None for a plain matrix
    y: Buffer  # f32 [positions, y_stride]
    positions: int
    picks: int
    y_stride: int
    y_first: int = 0  # the floats in y before the first result
    all_experts: int = 0  # unless 0, a product that `marks_unknown_ids` gives NaN for an id of this or more

    def arguments(self, part: Part) -> dict[str, Argument]:
        """Those that every product kernel has."""
        return {
            PLANES: part.planes,
            "y": self.y,
            "M": part.dims.rows,
            "K": part.dims.columns,
            "y_stride": self.y_stride,
            "y_first": self.y_first + part.region.rows.start,
        }

    def matvec_arguments(self, part: Part) -> dict[str, Argument]:
        """Those that every matrix-vector kernel has."""
        return self.arguments(part) | {
            "x": self.x,
            "ids": self.ids,
            "first_expert": part.region.experts.start,
            "E": part.dims.experts if self.ids else 0,
            "picks": self.picks,
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class Product(Kernel, ABC):
    """A kernel that multiplies, with the launches that lead up to it."""

    decoder: Decoder = Decoder.READER
    arithmetic: Arithmetic
    tile_tokens: int = 1  # the positions that a work-group takes
    takes_ids: bool = True
    tiles_go_first: bool = True  # whether its grid counts tiles of positions along the first axis, and not rows

    @property
    def is_batched(self) -> bool:
        return self.tile_tokens > 1

    @property
    def marks_unknown_ids(self) -> bool:
        """Whether it heeds `Operands.all_experts`. The others write nothing for an expert that does not exist."""
        return False

    @abstractmethod
    def enqueue(self, suite: Suite, parts: Sequence[Part], operands: Operands) -> None:
        """Queue the product over all parts of a tensor."""

    def fits(self, info: DeviceInfo, part: Part) -> bool:
        """Whether a device has room for it. This is asked only of products that it can do without."""
        return self.local_bytes_for(part.layout) < info.local_memory

    def cost(self, suite: Suite, part: Part, positions: int, routed: bool) -> float:
        """The library takes the first of the products on offer that costs least."""
        return math.inf

    def other_launches(self, suite: Suite, part: Part) -> list[Product]:
        """This product held to each shape of launch that it may choose, for verify."""
        return []

    def batch_edges(self) -> list[int]:
        """Numbers of positions that between them take every path: each remainder of a tile, two tiles, and many."""
        tile = self.tile_tokens
        return sorted({*range(1, tile + 2), 2 * tile - 1, 2 * tile, 2 * tile + 1, 5 * tile + 1})

    def group_work(self, rows: int, columns: int) -> int:
        """The multiply-adds of a work-group. Decoding a weight costs about as much as eight."""
        return rows * columns * max(self.tile_tokens, 8)

    def tile_grid(self, part: Part, tiles: int, tile_rows: int) -> LaunchGrid:
        """Tiles of positions go first, so that neighbouring groups read the same weights."""
        work = self.group_work(tile_rows, part.dims.columns)
        return LaunchGrid(tiles, ceil_div(part.dims.rows, tile_rows), group_work=work)


class Routing(NamedTuple):
    """Positions, grouped by expert into tiles of slots. The router's source describes the buffers."""

    slots: Buffer
    experts: Buffer
    tiles_in_use: Buffer
    most_tiles: int
    tile_slots: int
    router: str  # the name of the kernel


EMPTY_SLOT = 0xFFFFFFFF


class Utilities(NamedTuple):
    """The kernels that every API has beside its products."""

    quantize: Kernel
    dequantize: Kernel
    compare_weights: Kernel
    fill: Kernel
    copy: Kernel


def utilities(quantize_includes: tuple[str, ...] = ()) -> Utilities:
    return Utilities(
        quantize=Kernel(
            name="quantize",
            entry="quantize",
            sources=(*quantize_includes, "products/quantize"),
            arguments=reads("x") | writes("codes", "scales") | numbers("blocks"),
        ),
        dequantize=Kernel(
            name="dequantize",
            entry="dequantize",
            sources=("products/dequantize",),
            decoder=Decoder.READER,
            arguments=reads(PLANES, "rows") | writes("out") | numbers("M", "K", "count"),
        ),
        compare_weights=Kernel(
            name="compare_weights",
            entry="compare_weights",
            sources=("checks/compare_weights",),
            decoder=Decoder.REFERENCE,
            arguments=(
                reads("weights", "source", "bases")
                | writes("sums", "verdict")
                | numbers("K", "first_row", "rows", "window", "planted")
            ),
        ),
        fill=Kernel(
            name="fill", entry="fill", sources=("checks/fill",), arguments=writes("words") | numbers("count", "value")
        ),
        copy=Kernel(
            name="copy",
            entry="copy",
            sources=("checks/copy",),
            arguments=reads("source") | writes("out") | numbers("count"),
        ),
    )
