"""`open`: a container or a GGUF as NumPy views of the mapped file. Also packing and unpacking without files."""

from __future__ import annotations

import contextlib
import dataclasses
import mmap
import operator
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, SupportsIndex

import numpy as np

from repack.formats import packing
from repack.formats.arrays import Array
from repack.formats.container.metadata import model_keys
from repack.formats.container.records import RAW, Record, StoredTensor
from repack.formats.errors import InputError, UsageError
from repack.formats.geometry import Dims, bank_dims
from repack.formats.gguf.header import Header
from repack.formats.layouts import Layout
from repack.formats.layouts.for_raw import KERNEL_LAYOUTS, layouts_for_raw
from repack.formats.types import TYPES
from repack.kernels.indices import chosen_rows
from repack.storage.container import Container
from repack.storage.container_file import IsGgufError
from repack.storage.files import StrPath
from repack.storage.integrity import require_intact
from repack.storage.mapping import MappedContainer, MappedPlanes
from repack.storage.source import Source


def _layout(layout_id: str) -> Layout:
    if layout_id not in KERNEL_LAYOUTS:
        raise UsageError(f"there is no layout {layout_id!r}; use one of {', '.join(KERNEL_LAYOUTS)}")
    return KERNEL_LAYOUTS[layout_id]


def _plain_shape(shape: Iterable[SupportsIndex]) -> tuple[int, ...]:
    """NumPy's integers would overflow in a product."""
    return tuple(map(operator.index, shape))


def _columns(shape: tuple[int, ...]) -> int:
    return shape[-1] if shape else 1


def _dims(layout: Layout, shape: tuple[int, ...]) -> Dims:
    if len(shape) not in (2, 3) or not layout.takes(bank_dims(shape)):
        raise UsageError(f"{layout.id} cannot hold a tensor of the shape {list(shape)}")
    return bank_dims(shape)


def _flat(planes: Mapping[str, Array], name: str, nbytes: int, shape: tuple[int, ...]) -> Array:
    if name not in planes or np.asarray(planes[name]).nbytes != nbytes:
        raise UsageError(f"the shape {list(shape)} needs a plane {name!r} of {nbytes} bytes; check it and the layout")
    return np.ascontiguousarray(planes[name]).reshape(-1).view(np.uint8)


def flat_planes(
    layout_id: str, shape: tuple[int, ...], planes: Mapping[str, Array], for_kernels: bool = False
) -> tuple[Layout, Dims, dict[str, Array]]:
    """Check a caller's planes against the layout, and give them as flat bytes."""
    layout = _layout(layout_id)
    dims = _dims(layout, _plain_shape(shape))
    needed = layout.kernel_planes if for_kernels else layout.planes
    flat = {plane.name: _flat(planes, plane.name, layout.plane_bytes(plane, dims), shape) for plane in needed}
    return layout, dims, flat


def pack(blocks: Array, layout: str) -> dict[str, Array]:
    """A layout's planes, in their declared shapes, from GGUF blocks: uint8 [M, row bytes] or [E, M, row bytes]."""
    found, blocks = _layout(layout), np.asarray(blocks)
    kind = found.type
    if blocks.dtype != np.uint8 or blocks.ndim not in (2, 3) or blocks.shape[-1] % kind.nbytes:
        raise UsageError(
            f"blocks must be uint8 rows of whole {kind.nbytes}-byte blocks, not {blocks.dtype} {blocks.shape}"
        )
    columns = blocks.shape[-1] // kind.nbytes * kind.weights
    dims = _dims(found, (*blocks.shape[:-1], columns))
    blocks = np.ascontiguousarray(blocks)
    planes = packing.pack(found, dims, blocks)
    if bad := packing.find_bad_scale(found, dims, blocks, planes):
        raise InputError(f"block {bad.block}: {bad.cause}, which {layout} cannot hold; keep the tensor raw")
    return packing.as_declared(found, dims, planes)


def unpack(planes: Mapping[str, Array], layout: str, shape: tuple[int, ...]) -> Array:
    """The GGUF blocks of a tensor of `shape`, [M, K] or [E, M, K], as `pack` takes them."""
    found, dims, flat = flat_planes(layout, shape, planes)
    return packing.unpack(found, dims, flat).reshape(*shape[:-1], -1)


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    type: str
    shape: tuple[int, ...]  # outermost axis first
    layout: str  # an id, or "raw"
    planes: Mapping[str, Array] = field(repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", _plain_shape(self.shape))
        if self.type not in TYPES:
            raise UsageError(f"there is no type {self.type!r}; types are GGUF's, in lower case, such as 'q4_k'")
        if self.layout != RAW and _layout(self.layout).type.name != self.type:
            raise UsageError(f"{self.layout} cannot hold a tensor of {self.type}; use a layout of that type")

    @property
    def api(self) -> str | None:
        """The `api` that its layout is for; None for a raw tensor."""
        return None if self.layout == RAW else _layout(self.layout).api

    @property
    def apis(self) -> tuple[str, ...]:
        """The `api` of every kind of device that can load it. A raw tensor may have several, or none."""
        return tuple(layouts_by_api(self))

    def dequantize(self, rows: Any = None, expert: int | None = None) -> Array:
        """The source's weights as f32, on the host: the whole tensor, or chosen rows [len(rows), K].

        In a bank, `expert` narrows it to that expert; without it, rows are counted through all experts.
        """
        from repack.formats import decoding  # late: the gguf package is slow to import

        wanted = chosen_rows(self.shape, rows, expert)
        kind = TYPES[self.type]
        if kind.has_whole_rows(self.shape):
            weights = decoding.dequantize(kind, source_rows(self, wanted.reshape(-1)))
        else:
            weights = decoding.dequantize(kind, raw_bytes(self)).reshape(-1, _columns(self.shape))[wanted]
        return weights.reshape((*wanted.shape, *self.shape[-1:]))


def layouts_by_api(tensor: Tensor) -> dict[str, Layout]:
    """The layout that the tensor has on a device, for each API that can load it."""
    if tensor.layout == RAW:
        return layouts_for_raw(TYPES[tensor.type], tuple(tensor.shape))
    layout = _layout(tensor.layout)
    return {layout.api: layout}


def raw_bytes(tensor: Tensor) -> Array:
    """A raw tensor's plane, checked against its shape, as flat bytes."""
    return _flat(tensor.planes, RAW, TYPES[tensor.type].tensor_bytes(tensor.shape), tensor.shape)


@contextlib.contextmanager
def while_checked(tensor: Tensor, planes: Collection[str], rows: Array | None = None) -> Iterator[Tensor]:
    """The tensor, to be used while those of its planes are checked, or only their pieces with those rows.

    If it is from a container and is damaged, the end of the block raises.
    """
    if not isinstance(tensor.planes, MappedPlanes):
        yield tensor
        return
    with tensor.planes.checking(planes, rows, TYPES[tensor.type].row_bytes(_columns(tensor.shape))) as unchecked:
        yield dataclasses.replace(tensor, planes=unchecked)


def source_rows(tensor: Tensor, rows: Array) -> Array:
    """The source's bytes of some rows, counted through all experts: uint8 [rows, row bytes]."""
    kind = TYPES[tensor.type]
    row_bytes = kind.row_bytes(_columns(tensor.shape))
    if not len(rows) or not row_bytes:
        return np.empty((len(rows), row_bytes), np.uint8)
    needed = [RAW] if tensor.layout == RAW else [plane.name for plane in _layout(tensor.layout).planes]
    with while_checked(tensor, needed, rows) as usable:
        if tensor.layout == RAW:
            return raw_bytes(usable).reshape(-1, row_bytes)[rows]
        layout, dims, planes = flat_planes(usable.layout, usable.shape, usable.planes)
        return packing.unpack_rows(layout, dims, planes, rows).reshape(len(rows), row_bytes)


def release_pages(tensor: Tensor) -> None:
    """Stop counting the pages of a mapped tensor as resident. They stay readable."""
    if isinstance(tensor.planes, MappedPlanes):
        tensor.planes.release_pages()


class _Metadata(Mapping[str, Any]):
    """Decodes a value when it is asked for, since a vocabulary takes a while."""

    def __init__(self, header: Header) -> None:
        self._header = header
        self._keys = dict.fromkeys(model_keys(header))

    def __getitem__(self, key: str) -> Any:
        if key not in self._keys:
            raise KeyError(key)
        return self._header.get(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def _raw_plane(record: Record, data: Array) -> Array:
    """Numbers in the tensor's shape where NumPy has their type, else rows of bytes, unless blocks span the rows."""
    if not record.type.has_whole_rows(record.shape):
        return data
    if record.type.plain_dtype:
        return data.view(record.type.plain_dtype).reshape(record.shape)
    return data.reshape(*record.shape[:-1], record.type.row_bytes(_columns(record.shape)))


def _views(stored: StoredTensor, data: Array) -> dict[str, Array]:
    """The tensor's planes in their declared shapes. `data` holds them, from the start of the first."""
    record, start = stored.record, stored.span.start
    flat = {name: data[extent.offset - start : extent.end - start] for name, extent in stored.planes.items()}
    planes = packing.as_declared(record.layout, record.dims, flat) if record.layout else {}
    if record.keeps_raw:
        planes[RAW] = _raw_plane(record, flat[RAW])
    return planes


def _tensor(record: Record, planes: Mapping[str, Array]) -> Tensor:
    return Tensor(record.name, record.type.name, record.shape, record.layout_id, planes)


def read_tensor(container: Container, stored: StoredTensor) -> Tensor:
    """One tensor as `open` gives it, but read into memory. The caller checks its digests."""
    data = np.frombuffer(mmap.mmap(-1, len(stored.span)), np.uint8)  # on a page, like a mapped file
    container.file.read_into(container.data_start + stored.span.start, data)
    return _tensor(stored.record, _views(stored, data))


def map_tensors(container: Container, trusted: bool) -> dict[str, Tensor]:
    """The tensors as views of the mapped file. Unless they are trusted, each piece is checked before its first use."""
    mapped = MappedContainer(container)

    def tensor(stored: StoredTensor) -> Tensor:
        views = _views(stored, mapped.data[stored.span.start :])
        return _tensor(stored.record, MappedPlanes(mapped, stored, views, trusted))

    return {stored.record.name: tensor(stored) for stored in container.manifest.tensors}


def _map_gguf(source: Source) -> dict[str, Tensor]:
    shards = source.mapped()

    def tensor(record: Record) -> Tensor:
        data = shards[record.shard][record.source_offset : record.source_offset + record.nbytes]
        return _tensor(record, {RAW: _raw_plane(record, data)})

    return {record.name: tensor(record) for record in source.records}


class Model:
    """An open container or GGUF. Its planes stay valid for as long as any of them is referred to."""

    id: str | None  # None for a GGUF
    metadata: Mapping[str, Any]
    tensors: Mapping[str, Tensor]

    def __init__(self, path: StrPath, *, verify: bool | None = None) -> None:
        try:
            container = Container(path)
        except IsGgufError:
            if verify:  # a GGUF has no digests
                raise
            source = Source(path)
            self.id, self.metadata, self.tensors = None, _Metadata(source.header), _map_gguf(source)
            return
        with container:
            if verify:
                require_intact(container)
            self.tensors = map_tensors(container, trusted=verify is not None)
        self.id, self.metadata = container.id, _Metadata(container.header)

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Let go of the tensors. The file is unmapped once the caller holds none of their planes either."""
        self.tensors = {}


def open(path: StrPath, *, verify: bool | None = None) -> Model:
    """Map a container. Its header is checked now, and each piece of a tensor before its first use.

    `verify=True` checks the whole file now instead, and `verify=False` checks nothing but the header. A compressed
    container is first unpacked into the system's temporary folder.

    A plain GGUF gives raw tensors. It has no digests, so its weights are not checked, and `verify=True` refuses it.
    """
    return Model(path, verify=verify)
