"""Writes past the page cache, where the system allows it. Filling the cache can take longer than packing."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import sys
import threading
from pathlib import Path

from repack.formats.limits import MIB
from repack.storage.files import Positional

_PAGE = mmap.PAGESIZE  # a direct write needs its offset, its length and its memory aligned
_LEAST_BYTES = 32 * 1024  # less is not worth the wait for the disk
_STAGING_BYTES = 4 * MIB
_OFFSETS_HAVE_64_BITS = sys.maxsize > 1 << 32  # on a 32-bit system, `fallocate` may take narrower ones


def _is_aligned(data: memoryview) -> bool:
    return not data.readonly and ctypes.addressof(ctypes.c_char.from_buffer(data)) % _PAGE == 0


def reserve_blocks(descriptor: int, nbytes: int) -> None:
    """So that direct writes need not take turns at finding room. A file system that cannot do it is left as it is.

    Not `os.posix_fallocate`, which would then write to every block.
    """
    if sys.platform == "linux" and _OFFSETS_HAVE_64_BITS:
        ctypes.CDLL(None).fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(nbytes))


def _open_directly(path: Path) -> Positional | None:
    """Open a file for direct writes, unless the system or the file system has none."""
    if not hasattr(os, "O_DIRECT"):
        return None
    try:
        return Positional(open(os.open(path, os.O_WRONLY | os.O_DIRECT), "wb", buffering=0))
    except OSError:
        return None


class _Staging(threading.local):
    """Aligned memory for each thread that needs it."""

    @functools.cached_property
    def memory(self) -> memoryview:
        memory = mmap.mmap(-1, _STAGING_BYTES, access=mmap.ACCESS_COPY)
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # from a kernel without huge pages
                memory.madvise(mmap.MADV_HUGEPAGE)  # a virtual disk can take scattered small pages at half the speed
        return memoryview(memory)


class DirectWriter:
    """Takes only whole pages, so no page is written both directly and through the cache at once."""

    def __init__(self, path: Path) -> None:
        self._staging = _Staging()
        self._file = _open_directly(path)
        self._works = True

    def close(self) -> None:
        if self._file:
            self._file.file.close()

    def write_pages(self, offset: int, data: memoryview) -> range:
        """Returns which bytes of `data` were written. The rest, which may be all, is left to the caller."""
        first = -offset % _PAGE
        pages = range(first, first + (len(data) - first) // _PAGE * _PAGE)
        if not self._file or not self._works or len(pages) < _LEAST_BYTES:
            return range(0)
        try:
            self._write(self._file, offset + first, data[pages.start : pages.stop])
        except OSError:  # file systems refuse in many ways, and a real failure meets the caller's own write too
            self._works = False
            return range(0)
        return pages

    def _write(self, file: Positional, offset: int, pages: memoryview) -> None:
        if _is_aligned(pages):
            file.write(offset, pages)
            return
        for start in range(0, len(pages), _STAGING_BYTES):
            piece = pages[start : start + _STAGING_BYTES]
            staged = self._staging.memory[: len(piece)]
            staged[:] = piece
            file.write(offset + start, staged)
