"""Limits on input, far above real models, that keep a refusal quick and small. docs/usage.md lists them."""

from typing import NamedTuple

MIB = 1 << 20


class HeaderLimits(NamedTuple):
    nbytes: int
    keys: int
    strings: int  # in all arrays together
    tensors: int


SOURCE = HeaderLimits(nbytes=64 * MIB, keys=16_384, strings=2_000_000, tensors=16_384)
# A container has up to eight GGUF tensors, and three strings, for each tensor of its source.
CONTAINER = HeaderLimits(nbytes=84 * MIB, keys=16_400, strings=2_050_000, tensors=8 * SOURCE.tensors + 2)
KEY_BYTES = 65_535  # GGUF's own limit
NAME_BYTES = 63  # ggml's own limit
SHARDS = 4096
DIGESTS = 4 * MIB  # enough for about 2 TB of weights
ZSTD_FRAMES = 2 * MIB
ZSTD_FRAME_BYTES = 8 * MIB
PLAN_BYTES = 8 * MIB
