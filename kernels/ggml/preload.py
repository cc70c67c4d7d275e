"""Finds the library that makes a stock llama.cpp run containers, and tells whether a program can be given it."""

from __future__ import annotations

import mmap
import os
import stat
import sys
from collections.abc import Mapping
from pathlib import Path

from repack.formats.errors import NoDeviceError

_LIBRARY = Path(__file__).resolve().with_name("librepack-preload.so")
_USE_THE_PATCH = "build llama.cpp with repack's patch (docs/reference/llama-cpp-patch.md), which reads containers"
_ELF = b"\x7fELF"
_ELF_KIND = (4, 5, 18, 19)  # the bytes of its header that give the word size, the byte order and the processor
_IN_GGML = b"invalid magic characters"  # a message of its GGUF reader, which stays in a stripped program
_IN_THE_PATCH = b"repack.format_version"


def library() -> Path:
    if sys.platform not in ("linux", "android"):
        raise NoDeviceError(f"repack can preload its library only on Linux and Android; here, {_USE_THE_PATCH}")
    if not _LIBRARY.exists():
        raise NoDeviceError(
            f"this installation lacks {_LIBRARY.name}, since it was made without a C compiler; install one (Debian's"
            " gcc), and then repack again with pip's --force-reinstall --no-cache-dir"
        )
    return _LIBRARY


def _appended(item: str, items: str | None) -> str:
    if not items:
        return item
    return items if item in items.split(":") else f"{items}:{item}"


def preloading_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that add the library to what `environment` preloads."""
    path = library()
    if any(separator in str(path) for separator in ":;\n"):
        raise NoDeviceError(
            f"the system cannot preload {path}, for the colon, semicolon or line break in that path; install repack in"
            " another folder"
        )
    if " " not in str(path):
        return {"LD_PRELOAD": _appended(str(path), environment.get("LD_PRELOAD"))}
    # LD_PRELOAD is split at spaces too, and the search path is not.
    return {
        "LD_PRELOAD": _appended(path.name, environment.get("LD_PRELOAD")),
        "LD_LIBRARY_PATH": _appended(str(path.parent), environment.get("LD_LIBRARY_PATH")),
    }


def _changes_identity(status: os.stat_result) -> bool:
    sets_user = status.st_mode & stat.S_ISUID and status.st_uid != os.getuid()
    sets_group = status.st_mode & stat.S_ISGID and status.st_gid != os.getgid()
    return bool(sets_user or sets_group)


def _is_for_this_processor(contents: mmap.mmap) -> bool:
    with library().open("rb") as file:
        own = file.read(_ELF_KIND[-1] + 1)
    return all(contents[index : index + 1] == own[index : index + 1] for index in _ELF_KIND)


def _why_not_preloadable(program: Path, for_check: bool) -> str | None:
    with program.open("rb") as file:
        if file.read(len(_ELF)) != _ELF:
            return None  # a script, which passes the library on to what it starts
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
            if contents.find(_IN_GGML) >= 0:
                if contents.find(_IN_THE_PATCH) >= 0 and not for_check:
                    return None
                other_way = "check its products with repack verify --runtime" if for_check else _USE_THE_PATCH
                return (
                    "is a static build, whose calls to ggml no library can take; use a build with shared libraries"
                    f" (CMake's -DBUILD_SHARED_LIBS=ON), or {other_way}"
                )
            if not _is_for_this_processor(contents):
                return "is for another processor than repack's library; build that for it (docs/reference/llama-cpp.md)"
    if _changes_identity(program.stat()):
        return "runs as another user, so the system preloads nothing into it; put it in front, as in: sudo repack run"
    return None


def require_preloadable(program: Path, for_check: bool) -> None:
    """Raise if the library would not reach the program's ggml. Without it, llama.cpp blames the model."""
    try:
        reason = _why_not_preloadable(program, for_check)
    except PermissionError:
        return  # a program may be run without being read
    if reason:
        raise NoDeviceError(f"{program}: {reason}")
