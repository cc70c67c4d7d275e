"""Finds a user's ggml from what they name: a folder of theirs, or one of llama.cpp's programs."""

from __future__ import annotations

import mmap
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from repack.formats.errors import NoDeviceError
from repack.formats.messages import Message, option
from repack.kernels.remote.failures import RUNNER

# Where the libraries lie under a build folder, a prefix, a checkout, or the package llama-cpp-python.
_PLACES = (
    *(".", "bin", "lib", "lib64", "lib/*-linux-*", "src", "build/bin", "build/src", "*build*/bin"),
    *("llama_cpp/lib", "lib/python*/site-packages/llama_cpp/lib"),
)
_PLACES_BESIDE_BIN = ("../lib", "../lib64", "../lib/*-linux-*")
_PLACES_OF_MODULES = (".", "../bin", "ggml", "ggml/backends*", "../libexec")  # from the libraries' folder
_LIBRARY_NAMES = ("libggml.so", "libggml.so.*", "libggml.dylib", "libggml.*.dylib")
_STATIC_LIBRARIES = ("libggml.a", "*/libggml.a", "ggml/src/libggml.a", "*build*/ggml/src/libggml.a")
_LOADED_LIBRARY = re.compile(r"^\s*libggml\.so\S* => (/.*) \(0x", re.MULTILINE)
_LDD_SECONDS = 20
_LIBRARY_PATH = "DYLD_LIBRARY_PATH" if sys.platform == "darwin" else "LD_LIBRARY_PATH"

_SIGNS_OF_A_PEER = (b"repack-runner protocol", b"repack-agent protocol")
_SIGNS_OF_SHARED_GGML = (b"\0libggml.so", b"\0libggml-base.so", b"\0libllama", b"/libggml.", b"/libllama")
_SIGNS_OF_STATIC_GGML = (b"GGML_ASSERT(",)


class Build(NamedTuple):
    library: Path  # libggml, which brings the others
    modules: Path | None  # the folder of its backends, which it loads from there unless it is linked with them

    def search_path(self, environment: Mapping[str, str]) -> dict[str, str]:
        """Return the variable that puts its folder first. A moved build would else load from where it was made."""
        folders = [str(self.library.parent), *filter(None, [environment.get(_LIBRARY_PATH)])]
        return {_LIBRARY_PATH: os.pathsep.join(folders)}


def link_the_runner() -> Message:
    """Advise what serves any build."""
    return "link the runner that " + RUNNER.source + " with it, and give " + option("runtime") + " that program"


def _matches(folder: Path, patterns: Iterable[str]) -> Iterator[Path]:
    for pattern in patterns:
        yield from [folder] if pattern == "." else sorted(folder.glob(pattern))


def _holds(file: Path, signs: Iterable[bytes]) -> bool:
    """Tell whether a compiled program holds any of these bytes."""
    try:
        with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return data[:2] != b"#!" and any(data.find(sign) >= 0 for sign in signs)
    except (OSError, ValueError):  # such as an empty file
        return False


def _build_with(library: Path, program: Path | None = None) -> Build:
    folders = [*([program.parent] if program else []), *_matches(library.parent, _PLACES_OF_MODULES)]
    return Build(library, next((folder for folder in folders if any(folder.glob("libggml-cpu*"))), None))


def _library_under(folder: Path) -> Path | None:
    for place in (*_PLACES, *(_PLACES_BESIDE_BIN if folder.name == "bin" else ())):
        found = [
            library for each in _matches(folder, [place]) if (library := next(_matches(each, _LIBRARY_NAMES), None))
        ]
        if len(found) > 1:
            folders = ", ".join(str(library.parent) for library in found)
            raise NoDeviceError(f"{folder}: holds several builds of ggml ({folders}); name one of them")
        if found:
            return found[0]
    return None


def _library_loaded_by(program: Path) -> Path | None:
    """Ask the system's loader, since only it knows of search paths and of LD_LIBRARY_PATH."""
    try:
        listing = subprocess.run(["ldd", program], capture_output=True, timeout=_LDD_SECONDS, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = _LOADED_LIBRARY.search(listing.decode(errors="surrogateescape"))
    return Path(found[1]) if found else None


def _static_build(path: Path) -> NoDeviceError:
    return NoDeviceError(
        f"{path}: is a static build, so it has no ggml that repack can load; build it with -DBUILD_SHARED_LIBS=ON, or "
        + link_the_runner()
    )


def _is_static_program(file: Path) -> bool:
    return not _holds(file, _SIGNS_OF_SHARED_GGML) and _holds(file, _SIGNS_OF_STATIC_GGML)


def _build_in_folder(folder: Path) -> Build:
    if library := _library_under(folder):
        return _build_with(library)
    program = next(_matches(folder, ("llama-*", "bin/llama-*", "build/bin/llama-*")), None)
    if any(_matches(folder, _STATIC_LIBRARIES)) or (program and _is_static_program(program)):
        raise _static_build(folder)
    if program and (library := _library_loaded_by(program)):
        return _build_with(library, program)
    if any(_matches(folder, ("ggml.dll", "bin/ggml.dll"))):
        raise NoDeviceError(f"{folder}: is a build for Windows, for which repack has no runner; " + link_the_runner())
    is_source = (folder / "CMakeLists.txt").exists()
    remedy = "build it first" if is_source else "name the folder that has libggml, or one of llama.cpp's programs"
    raise NoDeviceError(f"{folder}: holds no ggml library; {remedy}")


def _build_of_program(program: Path) -> Build:
    library = _library_loaded_by(program) or _library_under(program.parent)
    if not library:
        raise NoDeviceError(
            f"{program}: needs libggml, which is neither beside it nor where the system looks; name its folder"
        )
    return _build_with(library, program)


def find_build(name: str) -> Build | None:
    """Find the build that a folder, a library or a program belongs to. Return None for any other program."""
    path = Path(name).expanduser()
    is_a_path = path.name != name
    on_path = None if is_a_path else shutil.which(name)
    if path.is_dir() and not on_path:
        return _build_in_folder(path.resolve())
    file = Path(on_path or path).resolve()
    if not file.exists():
        missing = "there is no such folder or file" if is_a_path else "it is no folder, and no program on the PATH"
        remedy = "give " + option("runtime") + " the folder of your llama.cpp build, or one of its programs"
        raise NoDeviceError(f"cannot start {name}: {missing}; " + remedy)
    if file.name.startswith(("libggml", "libllama")):
        return _build_in_folder(file.parent)
    if _holds(file, _SIGNS_OF_A_PEER):
        return None
    if _is_static_program(file):
        raise _static_build(file)
    return _build_of_program(file) if _holds(file, _SIGNS_OF_SHARED_GGML) else None
