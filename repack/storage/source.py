"""A GGUF model on disk, in one file or in shards."""

from __future__ import annotations

import contextlib
import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from repack.formats import limits
from repack.formats.container.copies import refuse_copies
from repack.formats.container.extents import SourceExtent
from repack.formats.container.metadata import marks_a_container
from repack.formats.container.records import Record
from repack.formats.errors import InputError
from repack.formats.gguf.header import ARRAY, MAGIC, Header, align, quoted
from repack.formats.gguf.scanning import checked_header, scan_listing
from repack.formats.gguf.table import first_displaced
from repack.formats.messages import command
from repack.storage.files import InputFile, StrPath, is_zstd, opening, read_bytes
from repack.storage.shards import FOREIGN, check_split_keys, check_tensor_count, find_shards, split_of

if TYPE_CHECKING:
    from repack.formats.arrays import Array

_GGUF_STARTS = (MAGIC + b"\2\0\0\0", MAGIC + b"\3\0\0\0")  # with its version


class MayBeContainerError(InputError):
    """The file is no plain GGUF, but a container or compressed like one."""


def records_of(header: Header, shard: int) -> list[Record]:
    return [
        Record(info.name, info.type, info.shape, shard=shard, source_offset=header.data_start + info.offset)
        for info in header.tensors
    ]


def _next_gguf(file: InputFile, header: Header) -> int | None:
    """Where another GGUF starts, right after this one's data."""
    end = max((info.offset + info.nbytes for info in header.tensors), default=0)
    for start in (header.data_start + end, header.data_start + align(end, header.alignment)):
        if start + len(_GGUF_STARTS[0]) <= file.size and read_bytes(file, start, len(_GGUF_STARTS[0])) in _GGUF_STARTS:
            return start
    return None


def _oddities(header: Header, next_gguf: int | None) -> Iterator[str]:
    """What converts, but may not be what the user expects."""
    if next_gguf:
        yield (
            f"another GGUF follows from byte {next_gguf:,}, and is kept but not converted; to convert it, cut it out"
            f" with `tail -c +{next_gguf + 1} FILE > NEXT.gguf`"
        )
    if displaced := first_displaced(header.tensors, header.alignment):
        yield (
            f"tensor {displaced.name!r} does not follow the one before it, so llama.cpp cannot open this file; if it"
            " was made for llama.cpp, check it against its publisher's checksum"
        )
    if nested := [key for key, entry in header.entries.items() if entry.type == ARRAY]:
        yield f"ggml cannot read nested arrays, so keys such as {quoted(nested[0])} are kept only for restoring"


class _Scanned(NamedTuple):
    header: Header
    file: InputFile  # closed; for its size and identity
    warnings: list[str]


def _scan(path: Path) -> _Scanned:
    with contextlib.closing(InputFile(path)) as file, opening(path):
        if is_zstd(file):
            raise MayBeContainerError("is compressed; unpack a GGUF with `zstd -d FILE -o NEW.gguf`")
        listing = scan_listing(partial(read_bytes, file), file.size, limits.SOURCE)
        refuse_copies(listing)
        if marks_a_container(listing.entries):
            raise MayBeContainerError("is a container, not a GGUF; get the GGUF back with " + command("restore"))
        header = checked_header(listing, file.size)
        next_gguf = _next_gguf(file, header)
        if next_gguf and split_of(header).has_several:
            raise InputError(
                f"is a shard after which another GGUF follows, from byte {next_gguf:,}, as when shards are joined with"
                " `cat`; use the shards unjoined, under their own names, and name any one of them"
            )
        return _Scanned(header, file, [f"{path}: {oddity}" for oddity in _oddities(header, next_gguf)])


class ModelSource(ABC):
    """A GGUF model, wherever its bytes lie."""

    stem: str  # its name
    paths: list[Path]  # the file that holds each shard
    sizes: list[int]  # of each shard
    records: list[Record]
    warnings: list[str]

    @property
    @abstractmethod
    def header(self) -> Header:
        """That of the first shard, which has the metadata."""

    @abstractmethod
    def read_into(self, extents: Iterable[SourceExtent], out: Any) -> None:
        """Read the extents, one after another. Many threads may do so at once."""

    @abstractmethod
    def check_unchanged(self) -> None:
        """Raise if what has been read may stem from several versions of the files."""

    def read_tensor(self, record: Record, part: range) -> Array:
        """Some of a tensor's bytes."""
        import numpy as np  # late: a dry run needs no NumPy

        data = np.empty(len(part), np.uint8)
        self.read_into([SourceExtent(record.shard, record.source_offset + part.start, len(part))], data)
        return data


class Source(ModelSource):
    """One in GGUF files. Shards are opened for each read, so there may be more of them than a process may hold open."""

    def __init__(self, path: StrPath) -> None:
        given = Path(path)
        given_scan = _scan(given)
        split = split_of(given_scan.header)
        self.stem, self.paths, warning = find_shards(given, given_scan.header)
        if missing := [shard for shard in self.paths if not os.path.exists(shard)]:
            raise InputError(f"{missing[0]}: this shard is missing ({len(missing)} of {len(self.paths)} are); fetch it")
        is_split = len(self.paths) > 1
        self.warnings = [warning] if warning else []
        self.records = []
        self._files: list[InputFile] = []
        names: set[str] = set()
        for index, shard in enumerate(self.paths):
            header, file, warnings = given_scan if shard == given else _scan(shard)
            if is_split:
                check_split_keys(shard, header, split._replace(number=index))
            if index == 0:
                self._header = header
            self.warnings += warnings
            self._files.append(file)
            self.records += records_of(header, index)
            if len(self.records) > limits.SOURCE.tensors:
                raise InputError(
                    f"{given}: its shards pass the limit of {limits.SOURCE.tensors:,} tensors; repack cannot take it"
                )
            names.update(info.name for info in header.tensors)
            if len(names) < len(self.records):
                raise InputError(f"{shard}: has duplicate names of an earlier shard's tensors, so it {FOREIGN}")
        if is_split:
            check_tensor_count(given, split.tensors, len(self.records))
        self.sizes = [file.size for file in self._files]

    @property
    def header(self) -> Header:
        return self._header

    @contextlib.contextmanager
    def _unchanged(self, shard: int) -> Iterator[InputFile]:
        with contextlib.closing(InputFile(self.paths[shard])) as file:
            if file.identity != self._files[shard].identity:
                raise file.changed()
            yield file

    def read_into(self, extents: Iterable[SourceExtent], out: Any) -> None:
        start = 0
        for extent in extents:
            with self._unchanged(extent.shard) as file:
                file.read_into(extent.offset, out[start : start + extent.nbytes])
            start += extent.nbytes

    def mapped(self) -> list[Array]:
        """Map each shard into memory, as read-only bytes."""
        import numpy as np  # late: a dry run needs no NumPy

        shards = []
        for shard in range(len(self.paths)):
            with self._unchanged(shard) as file:
                shards.append(np.frombuffer(mmap.mmap(file.fileno(), file.size, access=mmap.ACCESS_READ), np.uint8))
        return shards

    def check_unchanged(self) -> None:
        for shard in range(len(self.paths)):
            with self._unchanged(shard):
                pass
