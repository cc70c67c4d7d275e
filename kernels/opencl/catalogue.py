"""Every OpenCL kernel, declared.

docs/reference/kernels.md describes the exported ones, whose arguments and tiles are fixed.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from repack.kernels.opencl import costs
from repack.kernels.opencl.few_tokens import MOST_GROUP_ROWS, UNIT_WARPS, FewTokens
from repack.kernels.opencl.products import TILE_SLOTS, FloatTiles, IntegerTiles, MatVec, SplitTiles
from repack.kernels.opencl.tensor_cores import WARP, Bf16Tiles
from repack.kernels.spec import PLANES, RESULTS, Arithmetic, Utilities, numbers, reads, utilities, writes

_TILE_ARGUMENTS = reads(PLANES, "x_codes", "x_scales", "slots", "experts", "count") | RESULTS | numbers("N", "routed")
_Q8_1_BYTES = 32 + 8  # a block's codes, scale and sum
_PAIR_BYTES = 8  # an f32 for each half of a block


def _utilities(bf16_sums: bool) -> Utilities:
    common = utilities(quantize_includes=("products/q8_1",))
    comparison = dataclasses.replace(common.compare_weights, parameters={"BF16_SUMS": int(bf16_sums)})
    return common._replace(compare_weights=comparison)


UTILITIES, UTILITIES_WITH_BF16 = _utilities(bf16_sums=False), _utilities(bf16_sums=True)

_MATVEC_ITEMS = 256


def _matvec(tokens: int, staged_blocks: int, staged_blocks_in_ptx: int) -> MatVec:
    """NVIDIA's GPUs have 48 KiB of local memory, and are quicker with more of it."""
    arguments = reads(PLANES, "x", "ids") | RESULTS | numbers("first_expert", "E", "picks", "group_rows")
    return MatVec(
        name="matvec" if tokens == 1 else f"matvec_x{tokens}",
        entry="matvec",
        sources=("products/dot", "products/q8_1", "products/q8_1_in_quads", "products/matvec"),
        arguments=arguments | (numbers("N") if tokens > 1 else {}),
        arithmetic=Arithmetic.Q8_1,
        items=_MATVEC_ITEMS,
        tile_tokens=tokens,
        takes_ids=tokens == 1,
        parameters={"TOKENS": tokens, "STAGED_BLOCKS": staged_blocks, "STAGED_BLOCKS_IN_PTX": staged_blocks_in_ptx},
        local_bytes=tokens * (staged_blocks * _Q8_1_BYTES + 4 * _MATVEC_ITEMS),
        half_minimum_bytes=tokens * staged_blocks * _PAIR_BYTES,
    )


MATVEC = _matvec(tokens=1, staged_blocks=256, staged_blocks_in_ptx=512)
MATVEC_X2 = _matvec(tokens=2, staged_blocks=128, staged_blocks_in_ptx=448)
MATVEC_X4 = _matvec(tokens=4, staged_blocks=64, staged_blocks_in_ptx=128)
MATVEC_X8 = _matvec(tokens=8, staged_blocks=32, staged_blocks_in_ptx=64)

_TILE_BLOCKS = 4
MATMUL_DP4A = IntegerTiles(
    name="matmul_dp4a",
    entry="matmul_dp4a",
    sources=("products/dot", "products/tile", "products/matmul_dp4a"),
    arguments=_TILE_ARGUMENTS,
    # With 32-bit indices NVIDIA's compiler allots fewer registers, and large batches take up to a quarter longer.
    parameters={"STAGED_BLOCKS": _TILE_BLOCKS, "WIDE_INDICES_IN_PTX": 1},
    local_bytes=_TILE_BLOCKS * TILE_SLOTS * _Q8_1_BYTES,
    half_minimum_bytes=_TILE_BLOCKS * TILE_SLOTS * _PAIR_BYTES,
    rates=costs.DP4A,
)
MATMUL_DP4A_IMAGE = dataclasses.replace(MATMUL_DP4A, name="matmul_dp4a+image", reads_image=True)
MATMUL_DP4A_SPLIT = SplitTiles(
    name="matmul_dp4a_split",
    entry="matmul_dp4a",
    sources=MATMUL_DP4A.sources,
    arguments=_TILE_ARGUMENTS | numbers("split_blocks"),
    parameters={**MATMUL_DP4A.parameters, "SPLITS_K": 1},
    local_bytes=MATMUL_DP4A.local_bytes,
    half_minimum_bytes=MATMUL_DP4A.half_minimum_bytes,
    rates=MATMUL_DP4A.rates,
)

_MMA_ITEMS = 128
MATMUL_MMA = IntegerTiles(
    name="matmul_mma",
    entry="matmul_mma",
    sources=("products/dot", "products/tile", "products/tensor_cores", "products/fragments", "products/matmul_mma"),
    arguments=_TILE_ARGUMENTS,
    items=_MMA_ITEMS,
    parameters={"STAGED_BLOCKS": _TILE_BLOCKS},
    local_bytes=_TILE_BLOCKS * ((_MMA_ITEMS + TILE_SLOTS) * _Q8_1_BYTES + 48),
    half_minimum_bytes=_TILE_BLOCKS * (_MMA_ITEMS + TILE_SLOTS + 2) * _PAIR_BYTES,
    needs=frozenset({"mma"}),
    takes_offsets=False,
    rates=costs.MMA,
)


_ON_TENSOR_CORES = ("products/tensor_cores", "products/cooperation", "products/slots")
_IN_BF16 = (
    *("products/fetching", "products/bf16_weights", "products/bf16_weights_in_pairs", "products/bf16_weights_in_f32"),
    "products/bf16_sums",
)


def _few_tokens(tokens: int, stages: int, least_rows: int, least_rows_of_large_blocks: int | None = None) -> FewTokens:
    """Declare the product on tensor cores for tiles of so many tokens.

    Up to four are quickest in q8_1. More would spend too long on quantising, and on each block's scales.
    """
    if tokens <= 4:
        name = "matvec_mma" if tokens == 1 else f"matvec_x{tokens}"  # in place of MATVEC_X2 and MATVEC_X4
        arithmetic, rates = Arithmetic.Q8_1, costs.FEW_IN_Q8_1
        sources: tuple[str, ...] = (
            *("products/dot", "products/q8_1", "products/q8_1_in_quads", "products/fragments"),
            *("products/few/q8_1_shape", "products/few/teams", "products/fetching", "products/few/in_q8_1"),
        )
    else:
        name = f"matmul_bf16_{MOST_GROUP_ROWS}x{tokens}"
        arithmetic, rates = Arithmetic.BF16, costs.FEW_IN_BF16
        sources = ("products/bf16", "products/few/teams", *_IN_BF16, "products/few/in_bf16")
    if tokens == 1:
        of_tiles = numbers("E", "first_expert", "all_experts", "picks") | reads("ids")
    else:
        of_tiles = numbers("N", "routed", "picks") | reads("slots", "experts", "count")
    division = numbers("teams", "team_warps", "teams_in_a_warp", "log2_splits")
    return FewTokens(
        name=name,
        entry="few_tokens",
        sources=(
            *(*_ON_TENSOR_CORES, "products/few/hints", *sources),
            *("products/few/turns", "products/few/results", "products/few/product"),
        ),
        arguments=reads(PLANES, "x") | writes("boxes") | RESULTS | division | of_tiles,
        arithmetic=arithmetic,
        items=UNIT_WARPS * WARP,
        tile_tokens=tokens,
        takes_ids=tokens not in (2, 4),  # each would need a router of its own, and wider tiles serve as well
        least_rows=least_rows,
        least_rows_of_large_blocks=least_rows_of_large_blocks or least_rows,
        parameters={"TILE_SLOTS": tokens, "STAGES": stages},
        needs=frozenset({"mma"}),
        most_registers=128,
        rates=rates,
    )


FEW_TOKENS = (
    _few_tokens(1, stages=2, least_rows=16),
    _few_tokens(2, stages=2, least_rows=32),
    _few_tokens(4, stages=2, least_rows=64),
    _few_tokens(8, stages=2, least_rows=64),
    _few_tokens(16, stages=1, least_rows=64, least_rows_of_large_blocks=96),
)


def _bf16_tiles(rows: int, slots: int) -> Bf16Tiles:
    return Bf16Tiles(
        name=f"matmul_bf16_{rows}x{slots}",
        entry="matmul_bf16",
        sources=(
            *(*_ON_TENSOR_CORES, "products/bf16", "products/wide/shape", *_IN_BF16),
            *("products/wide/x_copied", "products/wide/splits", "products/wide/matmul_bf16"),
        ),
        arguments=(
            reads(PLANES, "x", "slots", "experts", "count")
            | writes("partial_sums", "arrivals")
            | RESULTS
            | numbers("N", "routed", "log2_splits", "split_runs")
        ),
        items=4 * WARP,
        tile_tokens=slots,
        group_rows=rows,
        parameters={"TILE_SLOTS": slots, "GROUP_ROWS": rows},
        needs=frozenset({"mma"}),
        most_registers=255,
    )


MATMUL_BF16 = (_bf16_tiles(128, 64), _bf16_tiles(128, 128))

_F32_TOKENS = 16
MATMUL_F32 = FloatTiles(
    name="matmul_f32",
    entry="matmul_f32",
    sources=("products/matmul_f32",),
    arguments=reads(PLANES, "x") | RESULTS | numbers("N"),
    arithmetic=Arithmetic.F32,
    tile_tokens=_F32_TOKENS,
    takes_ids=False,
    parameters={"TILE_TOKENS": _F32_TOKENS, "STAGED_BLOCKS": _TILE_BLOCKS},
    local_bytes=_TILE_BLOCKS * _F32_TOKENS * 32 * 4,
)


class Reader(NamedTuple):
    """A family's reader: cl/readers/NAME.cl, after any files that it needs of the folder of that name."""

    name: str
    takes_images: bool = False  # whether it fetches its codes by words, as an image can serve them
    before: dict[str, str] | None = None  # by type, the file with what differs for that type
    first: str | None = None  # the file on which those build
    constants: dict[str, int] | None = None  # which tell apart the families that share it


def _cpu_reader(band_rows: int, turn: int) -> Reader:
    by_type = {name: name for name in ("q4_0", "q8_0", "q1_0", "iq4_nl", "mxfp4", "q2_k", "q6_k")}
    by_type |= dict.fromkeys(("q4_k", "q5_k"), "six_bit_factors")
    return Reader("cpu", before=by_type, first="band", constants={"BAND_ROWS": band_rows, "TURN": turn})


READERS = {
    "tiled": Reader("tiled"),
    "moe": Reader("moe", takes_images=True),
    "trans4": Reader("trans4", takes_images=True),
    "noshuffle": Reader(
        "noshuffle",
        before={
            **dict.fromkeys(("q2_k", "iq3_s", "iq2_s", "iq2_xs"), "sub_scale_bytes"),
            **dict.fromkeys(("q3_k", "q4_k", "iq4_xs", "iq1_m"), "sub_scale_words"),
            "q5_k": "sub_scale_fields",
            "q6_k": "sub_scale_pairs",
        },
    ),
    "soa": Reader("soa"),
    "cpu4x4": _cpu_reader(band_rows=4, turn=4),
    "cpu4x8": _cpu_reader(band_rows=4, turn=8),
    "cpu8x4": _cpu_reader(band_rows=8, turn=4),
    "cpu8x8": _cpu_reader(band_rows=8, turn=8),
}
