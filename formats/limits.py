"""Limits on input, far above real models, that keep a refusal quick and small. docs/reference/inputs.md lists them."""

from typing import NamedTuple

MIB = 1 << 20


class HeaderLimits(NamedTuple):
    nbytes: int
    keys: int
    key_bytes: int  # of all keys together
    strings: int  # in all arrays together
    tensors: int


SOURCE = HeaderLimits(nbytes=64 * MIB, keys=16_384, key_bytes=MIB, strings=2_000_000, tensors=16_384)
# A container has up to eight GGUF tensors, and three strings, for each tensor of its source.
CONTAINER = HeaderLimits(
    nbytes=84 * MIB, keys=16_400, key_bytes=2 * MIB, strings=2_050_000, tensors=8 * SOURCE.tensors + 2
)
STRINGS_PER_INNER_ARRAY = 8  # what an array inside another counts as, since it is that much slower to scan
NAME_BYTES = 255  # of a tensor; ggml allows 63, ComfyUI-GGUF 127 and stable-diffusion.cpp 159
AXES = 8  # ggml allows 4, and the convolutions of video models have 5
SHARDS = 4096
SOURCE_BYTES = 1 << 62  # of all shards together, so that every offset fits an int64
# A piece has at most 8 digests. Where rows are a multiple of 64, pieces hold over 2 MiB on average, apart from each
# tensor's last. So this is enough for at least 1 TB of weights.
DIGESTS = 4 * MIB
ZSTD_FRAMES = MIB
ZSTD_FRAME_BYTES = 8 * MIB
ZSTD_SMALL_FRAMES = 1024  # each frame costs a call, however little it holds
ZSTD_SMALL_BYTES = 16_384  # a frame that holds less counts as small
PLAN_BYTES = 4 * MIB
