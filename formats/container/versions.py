"""The rules of each version of the container format, as docs/reference/container.md gives them.

A reader works out from these where every plane and digest lies, so a released version's rules never change. They are
literals on purpose: nothing here may follow from the types, layouts or tiles that the code supports today.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from repack.formats.geometry import Dims, bank_dims
from repack.formats.types import BlockType

# A reader needs these before it trusts the header, so they hold for every version.
VERSION_KEY = "repack.format_version"
ALIGNMENT = 16384
DIGEST_BYTES = 16


@dataclass(frozen=True)
class Format:
    version: int
    name_bytes: int  # of a GGUF tensor; a longer name gets a stand-in
    most_axes: int  # of a GGUF tensor; the outermost axes are merged to fit
    source_name_bytes: int  # of a source's tensor
    source_axes: int
    blocks_span_rows: bool  # whether they may, in a source's tensor
    any_order: bool  # whether a source's tensors may lie in another order than it lists them
    plane_types: Mapping[str, str]  # the GGUF type that holds each dtype of a plane
    matrix_types: frozenset[str]  # only these are cut by experts and rows, and so only these can have a layout
    families: frozenset[str]  # of the layouts that it can hold
    most_columns: int  # of a matrix, so that its fewest rows still make a piece of bounded size
    row_multiple: int  # a piece of a matrix starts on a multiple of this many rows
    piece_bytes: int  # of a piece that is cut by bytes; the most of one that holds several experts
    expert_bytes: int  # a larger expert is cut by rows, into pieces of at most this size

    def can_list(self, name_bytes: int, kind: BlockType, shape: tuple[int, ...]) -> bool:
        """Whether a source may have such a tensor."""
        within_limits = name_bytes <= self.source_name_bytes and len(shape) <= self.source_axes
        return within_limits and (self.blocks_span_rows or kind.has_whole_rows(shape))

    def matrix_dims(self, kind: BlockType, shape: tuple[int, ...]) -> Dims | None:
        """The tensor as a bank of matrices, or None if this version takes it for plain bytes."""
        if kind.name not in self.matrix_types or len(shape) not in (2, 3):
            return None
        if 0 in shape or shape[-1] > self.most_columns or not kind.has_whole_rows(shape):
            return None
        return bank_dims(shape)


FORMAT_1 = Format(
    version=1,
    name_bytes=63,
    most_axes=4,
    source_name_bytes=63,
    source_axes=4,
    blocks_span_rows=False,
    any_order=False,
    plane_types={"u8": "i8", "i8": "i8", "u16": "i16", "f16": "f16", "u32": "i32"},
    matrix_types=frozenset({"q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q4_k", "q5_k", "q6_k", "iq4_nl", "mxfp4"}),
    families=frozenset({"tiled", "moe", "trans4", "noshuffle", "soa", "vulkan"}),
    most_columns=262_144,
    row_multiple=64,
    piece_bytes=4_194_304,
    # Rows are strided in some planes, and short runs are slow to write: so an expert is cut late and coarsely.
    expert_bytes=16_777_216,
)

FORMAT_2 = replace(
    FORMAT_1,
    version=2,
    source_name_bytes=255,
    source_axes=8,
    blocks_span_rows=True,
    any_order=True,
    matrix_types=FORMAT_1.matrix_types
    | {"q2_k", "q3_k", "iq4_xs", "iq3_s", "iq3_xxs", "iq2_s", "iq2_xs", "iq2_xxs", "iq1_s", "iq1_m", "q1_0", "q2_0"},
    families=FORMAT_1.families | {"cpu4x4", "cpu4x8", "cpu8x4", "cpu8x8"},
)

FORMATS = {1: FORMAT_1, 2: FORMAT_2}


def written_format() -> Format:
    """The format of every new container. The older ones are only read."""
    return FORMATS[max(FORMATS)]
