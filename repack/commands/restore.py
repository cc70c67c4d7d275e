"""`restore`: from a container back to the source, byte for byte."""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path

from repack.execution.progress import Advance, Meter, Progress
from repack.execution.threads import Arena, writer_count
from repack.formats.container.manifest import Manifest
from repack.formats.container.pieces import Piece
from repack.storage.container_file import ContainerFile
from repack.storage.drafts import Draft, check_destination, output_path
from repack.storage.files import StrPath
from repack.storage.pieces import PieceThreads
from repack.storage.shards import shard_name
from repack.storage.stored_source import StoredSource, source_bytes


@dataclass(frozen=True)
class Restoration:
    outputs: tuple[Path, ...]
    nbytes: int
    warnings: tuple[str, ...] = ()  # that the container's header was edited, which the source does not show


def _output_paths(source: StoredSource, output: StrPath | None) -> list[Path]:
    """Names come from the container's own name or from the caller, never from inside the file."""
    path = output_path(output, default=source.container.path.with_name(f"{source.stem}.gguf"))
    count = len(source.sizes)
    if count == 1:
        return [path]
    stem = re.sub(r"(-\d{5}-of-\d{5})?(\.gguf)?$", "", path.name, count=1, flags=re.I)
    return [path.with_name(shard_name(stem, index, count)) for index in range(count)]


def _pieces_by_shard(manifest: Manifest) -> list[list[Piece]]:
    """List the pieces that hold each shard's bytes. One that holds headers and padding may serve several shards."""
    by_shard: list[list[Piece]] = [[] for _ in manifest.shard_sizes]
    for piece in manifest.pieces():
        for shard in {extent.shard for extent in manifest.source_extents(piece)}:
            by_shard[shard].append(piece)
    return by_shard


def _write_shard(
    container: ContainerFile, shard: int, pieces: list[Piece], draft: Draft, threads: PieceThreads, advance: Advance
) -> None:
    manifest = container.manifest
    first_byte = bytearray(1)  # written last, so that what a killed run leaves does not look like a model

    def restore_piece(piece: Piece, arena: Arena) -> None:
        unwritten = source_bytes(container, piece, arena)
        for extent in manifest.source_extents(piece):
            if extent.shard == shard:
                if extent.offset == 0:
                    first_byte[0], unwritten[0] = unwritten[0], 0
                draft.write(extent.offset, unwritten[: extent.nbytes])
            unwritten = unwritten[extent.nbytes :]

    draft.create(manifest.shard_sizes[shard])
    threads.run(restore_piece, pieces, advance)
    draft.write(0, first_byte)
    draft.finish()


def _write_shards(container: ContainerFile, drafts: list[Draft], meter: Meter) -> None:
    """One after another, since there may be more of them than a process may hold open."""
    memory = container.manifest.piece_memory()
    threads = PieceThreads(writer_count(None, memory), memory)
    for shard, pieces in enumerate(_pieces_by_shard(container.manifest)):
        _write_shard(container, shard, pieces, drafts[shard], threads, meter.advance)


def restore(
    path: StrPath, output: StrPath | None = None, *, force: bool = False, progress: Progress | None = None
) -> Restoration:
    """Rebuild the source of a container, checked against its recorded digests. A split model comes back as shards."""
    with ContainerFile(path) as container, contextlib.ExitStack() as cleanup:
        source = StoredSource.checked(container)
        paths = _output_paths(source, output)
        total = sum(source.sizes)
        check_destination(paths, total, force, [container.path])
        drafts = [cleanup.enter_context(Draft(final)) for final in paths]
        _write_shards(container, drafts, Meter(progress, "restoring", total))
        for draft in drafts:
            draft.publish(force)
    return Restoration(tuple(paths), total, tuple(source.warnings))
