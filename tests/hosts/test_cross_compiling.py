"""All of the C compiles for each system that it is meant for, and all but Python's modules links there too.

zig has the headers of macOS. Android's come only with the NDK, so zig's musl stands in for its C library, and what is
imported is held against what Android lacks. For Windows it is MinGW, whose runtime zig would take minutes to build.
"""

import importlib.util
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig

import pytest

from support import c_library
from support.agent import AGENT_SOURCE, STRICT
from support.paths import ROOT
from support.requirements import require, require_compiler

pytestmark = pytest.mark.slow
SETUP = runpy.run_path(str(ROOT / "setup.py"))
# Of the functions that musl has, those that Android 7 (API level 24) lacks, by bionic's docs/status.md.
NOT_IN_ANDROID = re.compile(
    r"aio_\w+|aligned_alloc|cat(open|gets|close)|close_range|cnd_\w+|confstr|copy_file_range|ctermid|fexecve"
    r"|f(flush|getc|gets|putc|puts|read|write)_unlocked|futimes|get(entropy|hostid|loadavg|login_r|random|subopt)"
    r"|glob(free)?|h(create|destroy|search)|iconv\w*|mblen|memfd_create|mlock2|mtx_\w+|nl_langinfo\w*|posix_spawn\w*"
    r"|p(read|write)v2|pthread_(cancel|getname_np|setcancel\w+)|reallocarray|renameat2|shm\w+|statx|strto[dfl]_l"
    r"|sync_file_range|syncfs|thrd_\w+|timespec_get|wordexp"
)


ZIG = (sys.executable, "-m", "ziglang", "cc", "-fno-sanitize=undefined", "-target")
MACOS, WINDOWS, ANDROID = "macOS", "Windows", "Android"
COMPILERS = {
    MACOS: (*ZIG, "aarch64-macos"),
    WINDOWS: ("x86_64-w64-mingw32-gcc",),
    ANDROID: (*ZIG, "aarch64-linux-musl", "-D__ANDROID__", "-dynamic"),
}


def on(*systems):
    return pytest.mark.parametrize("system", systems)


def build(system, output, *arguments):
    if system == WINDOWS:
        require_compiler(*COMPILERS[WINDOWS])
    else:
        require(importlib.util.find_spec("ziglang"), "the ziglang package")
    command = [*COMPILERS[system], *arguments, "-O0", "-Wall", "-Wextra", "-Werror", "-o", output]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    if system == ANDROID:
        assert not list(filter(NOT_IN_ANDROID.fullmatch, imports_of(output)))


def imports_of(file):
    require(shutil.which("readelf"), "readelf")
    table = subprocess.run(["readelf", "--wide", "--syms", file], check=True, capture_output=True, text=True).stdout
    return set(re.findall(r" UND (\w+)", table))


def flags_of(extension):
    macros = [f"-D{name}={value}" for name, value in extension.define_macros]
    return [*extension.extra_compile_args, *macros, *(f"-I{folder}" for folder in extension.include_dirs)]


def python_headers(system, folder):
    """Copy this Python's headers, with the few settings of that system that they cannot do without."""
    headers = shutil.copytree(sysconfig.get_path("include"), folder / "python")
    sizes = dict.fromkeys(["VOID_P", "SIZE_T", "LONG_LONG", "LONG"], 8) | {"INT": 4, "WCHAR_T": 4}
    settings = {"HAVE_SSIZE_T": 1, "HAVE_PTHREAD_H": 1, "HAVE_WCHAR_H": 1, "ALIGNOF_MAX_ALIGN_T": 16}
    if system == WINDOWS:
        sizes |= {"LONG": 4, "WCHAR_T": 2}
    settings |= {f"SIZEOF_{name}": size for name, size in sizes.items()}
    includes = "".join(f"#include <{name}.h>\n" for name in ("stdio", "sys/types", "sys/stat", "time", "sys/time"))
    (headers / "pyconfig.h").write_text(includes + "".join(f"#define {key} {settings[key]}\n" for key in settings))
    return headers


@on(MACOS, WINDOWS, ANDROID)
def test_pythons_modules_compile(system, tmp_path):
    headers = python_headers(system, tmp_path)
    for extension in SETUP["PACKER"], SETUP["REFERENCE"]:
        for source in extension.sources:
            build(system, tmp_path / "part.o", "-c", source, *flags_of(extension), "-isystem", headers)


@on(MACOS, WINDOWS, ANDROID)
def test_the_agent_builds(system, tmp_path):
    build(system, tmp_path / "agent.exe", *STRICT, AGENT_SOURCE)


@on(MACOS, ANDROID)
def test_the_shipped_runner_builds(system, tmp_path):
    build(system, tmp_path / "runner", *SETUP["RUNNER"].sources, *flags_of(SETUP["RUNNER"]))


@on(MACOS, WINDOWS, ANDROID)
def test_the_runner_that_a_user_links_with_ggml_compiles(system, tmp_path):
    build(system, tmp_path / "runner.o", "-c", *SETUP["RUNNER"].sources)


@on(MACOS, WINDOWS, ANDROID)
def test_the_c_library_builds_with_what_the_patch_adds_to_it(system, tmp_path):
    common = sorted((ROOT / "integrations" / "llama.cpp" / "common").glob("*.c"))
    build(system, tmp_path / "rpk.dll", "-std=c11", "-shared", *c_library.INCLUDES, *c_library.SOURCES, *common)


@on(ANDROID)
def test_the_preloaded_library_builds(system, tmp_path):
    library = tmp_path / "preload.so"
    build(system, library, "-shared", *SETUP["PRELOAD"].sources, *flags_of(SETUP["PRELOAD"]))
    assert "dlsym" in imports_of(library)  # so its imports were seen
