"""Output that appears under its name only when it is whole and synced."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from repack.formats.container.extents import Runs
from repack.formats.errors import OutputError, UsageError
from repack.formats.messages import Message, option
from repack.storage.direct import DirectWriter, reserve_blocks
from repack.storage.files import Positional, StrPath

_EARLY_WRITE_BYTES = 256 * 1024  # a shorter run is not worth a call to start its write-back
_WITH_FLAG = Message(python="", command_line=" with -o")  # the library's functions name that argument variously


@contextlib.contextmanager
def writing(path: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "check the folder"
        raise OutputError(
            f"{path}: cannot be written ({error.strerror}); {remedy}, or choose another" + _WITH_FLAG
        ) from None


def output_path(output: StrPath | None, default: Path) -> Path:
    """`output` may name a file or a folder."""
    if output is None:
        return default
    if not os.fspath(output):
        raise UsageError("the output's name is empty; name a file or a folder, or drop " + option("output", flag="-o"))
    is_folder = os.fspath(output).endswith(("/", os.sep)) or os.path.isdir(output)
    return Path(output) / default.name if is_folder else Path(output)


def _exists(path: Path) -> OutputError:
    return OutputError(
        f"{path}: exists; pass " + option("force", True) + " to replace it, or choose another name" + _WITH_FLAG
    )


def check_destination(paths: Sequence[Path], nbytes: int, force: bool, inputs: Iterable[Path]) -> None:
    """Refuse now what would fail, or do harm, after the work."""
    protected = list(inputs)
    for path in paths:
        with writing(path):
            if path.exists() and any(path.samefile(source) for source in protected):
                raise OutputError(f"{path}: is the input, which is never replaced; choose another name" + _WITH_FLAG)
            if path.exists() and not path.is_file():
                raise OutputError(f"{path}: is not a regular file; choose another name" + _WITH_FLAG)
            if os.path.lexists(path) and not force:
                raise _exists(path)
    with writing(paths[0]):
        usage = shutil.disk_usage(paths[0].parent)
    if usage.total and usage.free < nbytes:  # some network file systems report no size at all
        raise OutputError(
            f"{paths[0]}: needs {nbytes:,} bytes of disk, and {usage.free:,} are free;"
            " free some space, or choose another folder" + _WITH_FLAG
        )


def _set_size(file: IO[bytes], nbytes: int) -> None:
    if sys.platform == "win32":  # where `truncate` would first write all of it in zeros
        import ctypes
        import msvcrt

        file.seek(nbytes)
        if not ctypes.windll.kernel32.SetEndOfFile(ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))):
            raise ctypes.WinError()
    else:
        file.truncate(nbytes)


def _flush_to_medium(descriptor: int) -> None:
    """On macOS, `fsync` leaves the data in the drive's own cache."""
    if sys.platform == "darwin":
        import fcntl

        with contextlib.suppress(OSError):  # some file systems lack it
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


class Draft:
    """A file under a private name beside `final`. Leaving the `with` block removes it unless it was published.

    It stays open from `create` to `finish`, and is synced only then. A bucket that is mounted with FUSE uploads the
    whole file at each close and each sync that follows a write.
    """

    _file: Positional

    def __init__(self, final: Path, read_next: bool = False) -> None:
        """A draft that is read next stays in the page cache."""
        self.final = final
        self.path = final.with_name(f".repack-{os.urandom(8).hex()}.part")
        self._read_next = read_next
        self._direct: DirectWriter | None = None
        self._open_files = contextlib.ExitStack()
        self._is_open = False

    def __enter__(self) -> Draft:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._is_open:
            with contextlib.suppress(OSError), self._open_files:
                self._file.file.truncate(0)  # so that closing it uploads nothing
        with contextlib.suppress(OSError):
            self.path.unlink()

    def create(self, nbytes: int) -> None:
        with writing(self.final):
            file = self._open_files.enter_context(self.path.open("xb", buffering=0))
            self._file, self._is_open = Positional(file), True
            _set_size(file, nbytes)
            if not self._read_next:
                reserve_blocks(file.fileno(), nbytes)
                self._direct = self._open_files.enter_context(contextlib.closing(DirectWriter(self.path)))

    def write(self, offset: int, data: Any) -> None:
        view = memoryview(data)
        written = self._direct.write_pages(offset, view) if self._direct else range(0)
        for start, stop in ((0, written.start), (written.stop, len(view))):
            if start < stop:
                self._write_cached(Runs.single(offset + start, stop - start), view[start:stop])

    def write_runs(self, runs: Runs, data: Any) -> None:
        if len(runs.starts) == 1:
            self.write(runs.starts[0], data)
        else:  # short runs, which the cache joins with their neighbours
            self._write_cached(runs, data)

    def _write_cached(self, runs: Runs, data: Any) -> None:
        with writing(self.final):
            for offset, run in runs.paired_with(memoryview(data)):
                self._file.write(offset, run)
            if len(runs.starts) == 1 and runs.length >= _EARLY_WRITE_BYTES and hasattr(os, "posix_fadvise"):
                # On Linux this starts the write-back and keeps the dirty pages, so the disk works while we pack.
                os.posix_fadvise(self._file.file.fileno(), runs.starts[0], runs.length, os.POSIX_FADV_DONTNEED)

    def finish(self) -> None:
        """Sync the file and close it. Either may be the first to report that a write has failed."""
        with writing(self.final):
            _flush_to_medium(self._file.file.fileno())
            self._is_open, self._direct = False, None
            self._open_files.close()

    def publish(self, force: bool) -> None:
        """Give the finished file its name. Without `force`, another run's output is left alone."""
        with writing(self.final):
            if force:
                os.replace(self.path, self.final)
            elif not _link(self.path, self.final):
                if os.path.lexists(self.final):
                    raise _exists(self.final)
                os.rename(self.path, self.final)
        _sync_folder(self.final.parent)


def _link(existing: Path, new: Path) -> bool:
    """Give a file a second name, which unlike renaming never replaces another. Returns whether that worked."""
    if not hasattr(os, "link"):  # on Android
        return False
    try:
        os.link(existing, new)
    except OSError:  # the name is taken, or the file system has no hard links
        return False
    return True


def _sync_folder(path: Path) -> None:
    with contextlib.suppress(OSError):  # not every system can
        folder = os.open(path, os.O_RDONLY)
        try:
            _flush_to_medium(folder)
        finally:
            os.close(folder)
