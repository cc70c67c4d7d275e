"""A stand-in for Android's NDK, made of Debian's compilers for Arm, and the manual's commands for it."""

import os
import re
import shutil
import subprocess
import sys

from support.paths import ROOT
from support.requirements import require, require_compiler

PAGE_BYTES = 16384  # of recent phones, whose linker refuses a file that is aligned to less
# The NDK before r28 aligns to 4 KiB unless it is told otherwise, where Debian's linker would take 64 KiB.
_COMPILER = """#!/bin/sh
for word; do
    shift
    case $word in --target=aarch64-linux-android*) ;; *) set -- "$@" "$word" ;; esac
done
exec aarch64-linux-gnu-{compiler} -Wl,-z,max-page-size=4096 -I{sysroot}/include -L{sysroot}/lib "$@"
"""
_TOOLCHAIN = """set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER {tools}/clang)
set(CMAKE_CXX_COMPILER {tools}/clang++)
set(OpenCL_INCLUDE_DIR {sysroot}/include CACHE PATH "")
set(OpenCL_LIBRARY {sysroot}/lib/libOpenCL.so CACHE FILEPATH "")
"""


def recipe(words):
    """Find the manual's one command with these words, with its continued lines."""
    text = "\n".join(page.read_text("utf-8") for page in sorted((ROOT / "docs").rglob("*.md")))
    lines = text.replace("\\\n", " ").replace("`", "\n").splitlines()
    (line,) = {line.strip() for line in lines if words in line}
    return line


def alignments(file):
    """Of the segments that are loaded."""
    headers = subprocess.run(["readelf", "--wide", "--segments", file], check=True, capture_output=True, text=True)
    return {int(number, 16) for number in re.findall(r"^ +LOAD .* (0x\w+)$", headers.stdout, re.MULTILINE)}


def emulating(cpu="max"):
    require(shutil.which("qemu-aarch64"), "qemu-aarch64")
    return f"qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu {cpu}"


class Ndk:
    def __init__(self, folder):
        require_compiler("aarch64-linux-gnu-gcc")
        self.folder, self.sysroot = folder, folder / "sysroot"
        self.tools = folder / "toolchains" / "llvm" / "prebuilt" / "linux-x86_64" / "bin"
        toolchain = folder / "build" / "cmake" / "android.toolchain.cmake"
        for made in self.tools, toolchain.parent, self.sysroot / "include", self.sysroot / "lib":
            made.mkdir(parents=True, exist_ok=True)
        toolchain.write_text(_TOOLCHAIN.format(tools=self.tools, sysroot=self.sysroot))
        for name, compiler in ("clang", "gcc"), ("aarch64-linux-android28-clang", "gcc"), ("clang++", "g++"):
            (self.tools / name).write_text(_COMPILER.format(compiler=compiler, sysroot=self.sysroot))
            (self.tools / name).chmod(0o755)

    def run(self, script, cwd, **variables):
        path = os.pathsep.join([str(self.tools), os.environ["PATH"]])
        environment = os.environ | {"NDK": str(self.folder), "PATH": path, "PYTHON": sys.executable} | variables
        done = subprocess.run(["sh", "-ec", script], cwd=cwd, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
