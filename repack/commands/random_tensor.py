"""`random_tensor`: weights on which to try a kernel, without a model."""

from __future__ import annotations

import numbers
from collections.abc import Iterable

import numpy as np

from repack.formats.container.records import RAW
from repack.formats.errors import UsageError
from repack.formats.layouts.for_raw import KERNEL_LAYOUTS
from repack.formats.types import TYPES, BlockType
from repack.model import Tensor, pack
from repack.verification.on_host.weights import is_checkable
from repack.verification.synthetic import random_blocks


def _type(name: str) -> BlockType:
    known: dict[str, BlockType] = {kind.name: kind for kind in TYPES.values() if is_checkable(kind)}
    if name not in known:
        raise UsageError(f"there are no random weights of the type {name!r}; use one of {', '.join(known)}")
    return known[name]


def _shape(given: Iterable[int], kind: BlockType) -> tuple[int, ...]:
    sizes = list(given) if isinstance(given, Iterable) else []
    if len(sizes) not in (2, 3) or not all(isinstance(size, numbers.Integral) and size > 0 for size in sizes):
        raise UsageError(f"the shape must be (M, K) or (E, M, K), such as (67, 768), not {given!r}")
    if sizes[-1] % kind.weights:
        raise UsageError(f"a row of {kind.name} is whole blocks of {kind.weights} weights, and K is {sizes[-1]}")
    return tuple(map(int, sizes))


def _layout_id(given: str, kind: BlockType) -> str:
    of_type = [layout for layout in KERNEL_LAYOUTS.values() if layout.type == kind]
    for layout in of_type:
        if given in (layout.id, layout.family):
            return layout.id
    families = ", ".join([RAW, *(layout.family for layout in of_type)])
    raise UsageError(f"{kind.name} has no layout {given!r}; use one of {families}")


def random_tensor(type: str, shape: Iterable[int], *, layout: str = RAW, seed: int = 0) -> Tensor:
    """Make a matrix or a bank of random weights. `layout` is a family, such as "tiled", or an id.

    The same type, shape and seed give the same weights in every layout.
    """
    kind = _type(type)
    sizes = _shape(shape, kind)
    layout_id = RAW if layout == RAW else _layout_id(layout, kind)
    blocks = random_blocks(kind, sizes, np.random.default_rng(seed))
    if layout_id == RAW:
        planes = {RAW: blocks.view(kind.plain_dtype) if kind.plain_dtype else blocks}
    else:
        planes = pack(blocks, layout_id)
    return Tensor("random", kind.name, sizes, layout_id, planes)
