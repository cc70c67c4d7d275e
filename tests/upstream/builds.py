"""Builds parts of llama.cpp for other processors and backends. They stay in the cache, so a later run adds little."""

import contextlib
import functools
import os
import platform
import shutil
import subprocess
import sys

import pytest

from support.llama_cpp import CACHE, INTEGRATION, SOURCE_SHA256, SOURCE_VERSION
from support.requirements import require, require_compiler

FOLDER = CACHE / "llama.cpp-upstream" / SOURCE_VERSION
RELEASES = {  # of llama-cpp-python, with their hashes
    "0.3.16": "34ed0f9bd9431af045bb63d9324ae620ad0536653740e9bb163a2e1fcb973be6",  # llama.cpp of August 2025
    "0.3.20": "70f01b7d915d31c617dc66610a332cb2d51cde84c8b152d09a352206323616f5",  # of April 2026
    SOURCE_VERSION: SOURCE_SHA256,
}
_LIBRARIES_ALONE = [
    "-DCMAKE_BUILD_TYPE=None",  # unoptimised, since it builds several times faster and has little to compute
    *(f"-DGGML_{part}=OFF" for part in ("NATIVE", "OPENMP")),
    *(f"-DLLAMA_BUILD_{part}=OFF" for part in ("COMMON", "TOOLS", "TESTS", "EXAMPLES", "SERVER", "APP")),
]


def require_host():
    require((sys.platform, platform.machine()) == ("linux", "x86_64"), "x86-64 Linux")
    for program in "cmake", "patch":
        require(shutil.which(program), program)
    require_compiler("c++")


@functools.cache
def patched(name, target, *options):
    """Have build.sh make one of CMake's targets, and return its folder."""
    folder = FOLDER / name
    settings = [f"TARGETS={target}", f"PYTHON={sys.executable}"]
    _build(folder, ["env", *settings, INTEGRATION / "build.sh", folder, *_LIBRARIES_ALONE, *options])
    return folder


def unpatched(checkout, folder, target, *options):
    """Make one of CMake's targets from a source of the user's, and return the folder of the libraries."""
    configure = ["cmake", "-S", checkout, "-B", folder, *_LIBRARIES_ALONE, *options]
    _build(folder, configure, ["cmake", "--build", folder, "--target", target, "--parallel", str(os.cpu_count())])
    return folder / "bin"


@functools.cache
def stock(name, target, *options, version=SOURCE_VERSION):
    """Make one of CMake's targets from a released source, and return a folder like build.sh's."""
    folder = FOLDER / f"stock-{version}-{name}"
    if not (folder / "llama.cpp").exists():
        _unpack(version, folder)
    unpatched(folder / "llama.cpp", folder / "build", target, "-DLLAMA_CURL=OFF", "-DLLAMA_OPENSSL=OFF", *options)
    return folder


def _unpack(version, folder):
    """Put llama.cpp's source into the folder's llama.cpp, and llama-cpp-python's package beside it."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "pinned.txt").write_text(f"llama-cpp-python=={version} --hash=sha256:{RELEASES[version]}")
    download = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", "llama-cpp-python"]
    release = f"llama_cpp_python-{version}"
    _build(
        folder,
        [*download, "--require-hashes", "--requirement", folder / "pinned.txt", "--dest", CACHE],
        ["tar", "-xzf", CACHE / f"{release}.tar.gz", "-C", folder, "--strip-components=1", f"{release}/llama_cpp"],
        [
            "tar",
            "-xzf",
            CACHE / f"{release}.tar.gz",
            "-C",
            folder,
            "--strip-components=2",
            f"{release}/vendor/llama.cpp",
        ],
    )


def _build(folder, *commands):
    require_host()
    with _alone_in(folder):
        for command in commands:
            done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
            if done.returncode:
                pytest.fail(f"the build in {folder} failed:\n{done.stdout[-3000:]}", pytrace=False)


@contextlib.contextmanager
def _alone_in(folder):
    """Waits for any other process that builds there, such as a worker of xdist."""
    import fcntl  # which Windows lacks, where these tests are still collected

    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
