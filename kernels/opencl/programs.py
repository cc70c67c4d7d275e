"""Puts a kernel's whole source together, for a device or for export."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence
from importlib import resources
from typing import NamedTuple

from repack.formats.layouts import Layout
from repack.formats.layouts.plane import ITEM_SIZES
from repack.formats.types.grids import Grid
from repack.kernels.device import Program
from repack.kernels.opencl import catalogue
from repack.kernels.opencl.products import GATHER, ROUTE, ROUTING_CONSTANTS
from repack.kernels.spec import Decoder, Kernel, is_dithered, is_lopsided


class DotProduct(NamedTuple):
    feature: str
    words: str
    switch: str
    options: str = ""


_DOT_PRODUCTS = (  # in order of preference
    DotProduct("dot_ptx", "hardware dp4a (PTX)", "DOT_PTX"),
    # Compilers default to OpenCL C 1.2, in which they do not declare that extension's functions.
    DotProduct("dot_khr", "cl_khr_integer_dot_product", "DOT_KHR", options="-cl-std=CL3.0"),
    DotProduct("dot_arm", "cl_arm_integer_dot_product_int8", "DOT_ARM"),
)

_C_TYPES = {"u8": "uchar", "i8": "char", "u16": "ushort", "f16": "half", "u32": "uint"}


def best_dot_product(features: Collection[str]) -> DotProduct | None:
    return next((dot for dot in _DOT_PRODUCTS if dot.feature in features), None)


@functools.cache
def _text(name: str) -> str:
    return resources.files("repack.kernels.opencl").joinpath(f"cl/{name}.cl").read_text("utf-8")


def _listed(items: Sequence[str], in_a_line: int) -> str:
    """As the body of a macro."""
    lines = (", ".join(items[first : first + in_a_line]) for first in range(0, len(items), in_a_line))
    return ",".join(f" \\\n    {line}" for line in lines).lstrip(" ")


@functools.cache
def _entries_as_words(grid: Grid) -> str:
    """For the readers: an entry is a uint or a uint2."""
    entries = [", ".join(f"0x{word:08X}u" for word in entry) for entry in grid.entries.view("<u4").tolist()]
    if grid.entries.shape[1] == 4:
        return _listed(entries, in_a_line=8)
    return _listed([f"(uint2)({entry})" for entry in entries], in_a_line=3)


@functools.cache
def _entries_as_numbers(grid: Grid) -> str:
    """For the reference."""
    return _listed([str(value) for value in grid.entries.reshape(-1).tolist()], in_a_line=24)


def _reader_files(layout: Layout) -> Iterator[str]:
    decoder = f"types/{layout.type.name}"
    yield "types/block"
    yield from ("types/grid", decoder) if layout.type.grid else (decoder, "types/codes")
    yield "readers/reader"
    reader = catalogue.READERS[layout.family]
    for file in reader.first, (reader.before or {}).get(layout.type.name):
        if file:
            yield f"readers/{reader.name}/{file}"
    yield f"readers/{reader.name}"


def _reader_defines(kernel: Kernel, layout: Layout) -> Iterator[str]:
    """Only the planes' names and types come from the declaration. Their indexing is the reader's own."""
    names, parameters = [], []
    for plane in layout.kernel_planes:
        names.append(f"{plane.name}_plane")
        parameters.append(f"global const {_C_TYPES[plane.dtype]} *restrict {plane.name}_plane")
        yield f"{plane.name.upper()}_PLANE_ITEM_BYTES {ITEM_SIZES[plane.dtype]}"
    if kernel.reads_image:
        parameters[0] = f"read_only image1d_buffer_t {names[0]}"
        yield "CODE_IMAGE"
    yield f"PLANE_PARAMS {', '.join(parameters)}"
    yield f"PLANES {', '.join(names)}"
    for name, value in (catalogue.READERS[layout.family].constants or {}).items():
        yield f"{name} {value}u"
    if grid := layout.type.grid:
        yield f"GRID_WIDTH {grid.entries.shape[1]}"
        yield f"GRID_ENTRIES {_entries_as_words(grid)}"


def _reference_files(layout: Layout) -> Iterator[str]:
    yield "checks/reference/shared"
    if layout.type.grid:
        yield "checks/reference/grid"
    yield f"checks/reference/{layout.type.name}"


def _reference_defines(layout: Layout) -> Iterator[str]:
    yield f"SOURCE_BLOCK_WEIGHTS {layout.type.weights}"
    yield f"SOURCE_BLOCK_BYTES {layout.type.nbytes}"
    yield f"ROUNDS_SCALES {int(layout.rounds_scales)}"
    yield f"LOPSIDED_TYPE {int(is_lopsided(layout.type))}"
    yield f"DITHERED_TYPE {int(is_dithered(layout.type))}"
    if grid := layout.type.grid:
        yield f"GRID_VALUES {_entries_as_numbers(grid)}"


def source(kernel: Kernel, layout: Layout | None, switches: Sequence[str] = ()) -> str:
    """`switches` are those that docs/reference/kernels.md lists as build options."""
    constants = {"ITEMS": kernel.items, **ROUTING_CONSTANTS, **kernel.parameters_for(layout)}
    defines = [*switches, *(f"{name} {value}u" for name, value in constants.items())]
    files = ["prelude"]
    if layout and kernel.decoder is Decoder.READER:
        defines += _reader_defines(kernel, layout)
        files += _reader_files(layout)
    elif layout and kernel.decoder is Decoder.REFERENCE:
        defines += _reference_defines(layout)
        files += _reference_files(layout)
    files += kernel.sources
    return "\n".join([*(f"#define {define}" for define in defines), "", *map(_text, files)])


def _switches(features: Collection[str], on_cpu: bool, small_buffers: bool) -> list[str]:
    dot = best_dot_product(features)
    switches = [dot.switch] if dot else []
    if on_cpu:
        switches.append("ON_CPU")
    if small_buffers:
        switches.append("SMALL_BUFFERS")
    return switches


def _options(kernel: Kernel, features: Collection[str]) -> str:
    if kernel.most_registers and "dot_ptx" in features:
        return f"-cl-nv-maxrregcount={kernel.most_registers}"
    dot = best_dot_product(features)
    return dot.options if dot else ""


def program(
    kernel: Kernel, layout: Layout | None, features: Collection[str], on_cpu: bool, small_buffers: bool
) -> Program:
    text = source(kernel, layout, _switches(features, on_cpu, small_buffers))
    return Program(text, kernel.entry, kernel.label(layout), _options(kernel, features))


def exported_options(kernel: Kernel, features: Collection[str], on_cpu: bool, small_buffers: bool) -> str:
    """The build options that make the same program of an exported source, which has no switches."""
    defines = [f"-D{switch}" for switch in _switches(features, on_cpu, small_buffers)]
    return " ".join([*defines, _options(kernel, features)]).strip()


def file_name(kernel: Kernel, layout: Layout | None) -> str:
    name = kernel.name.replace("+", "_")
    return f"{name}.{layout.id}.cl" if layout else f"{name}.cl"


def exported_programs(layouts: Sequence[Layout]) -> dict[str, str]:
    """The kernels with fixed arguments for these layouts, by file name. A runtime sets the switches, with -D."""
    programs = {
        file_name(kernel, None): source(kernel, None) for kernel in (catalogue.UTILITIES.quantize, ROUTE, GATHER)
    }
    for layout in layouts:
        kernels = [catalogue.MATVEC, catalogue.MATMUL_DP4A, catalogue.MATMUL_MMA, catalogue.MATMUL_F32]
        images = [catalogue.MATMUL_DP4A_IMAGE] if catalogue.READERS[layout.family].takes_images else []
        for kernel in (*kernels, catalogue.UTILITIES.dequantize, *images):
            programs[file_name(kernel, layout)] = source(kernel, layout)
    return programs
