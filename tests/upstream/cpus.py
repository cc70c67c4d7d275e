"""The kinds of CPU that have a target, and how to build for and run as each on an x86-64 host with AVX2."""

import shutil
import subprocess
from typing import NamedTuple

from upstream import builds

from support.llama_cpp import INTEGRATION
from support.llama_loader import link_with_llama
from support.requirements import require

_ARM_PREFIX = "aarch64-linux-gnu-"
_ARM_ROOT = "/usr/aarch64-linux-gnu"  # of Debian's cross compiler


class Cpu(NamedTuple):
    name: str  # as in its target
    arm_architecture: str = ""  # ggml chooses its forms by this, when it is compiled
    emulated_as: str = ""  # qemu's name for a core with no more than those instructions

    @property
    def target(self):
        return f"llama.cpp-{self.name}"

    def build(self, library, make=builds.patched):
        """Build one of llama.cpp's libraries, and return its folder. `make` may be `builds.stock`."""
        if not self.arm_architecture:
            return make(self.name, library, "-DGGML_OPENCL=OFF", "-DGGML_AVX2=ON")
        require(shutil.which(f"{_ARM_PREFIX}g++"), "a C++ compiler for Arm (Debian's g++-aarch64-linux-gnu)")
        require(shutil.which("qemu-aarch64"), "qemu-aarch64 (Debian's qemu-user)")
        options = [
            "-DGGML_OPENCL=OFF",
            "-DCMAKE_SYSTEM_NAME=Linux",
            "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
            f"-DCMAKE_C_COMPILER={_ARM_PREFIX}gcc",
            f"-DCMAKE_CXX_COMPILER={_ARM_PREFIX}g++",
            f"-DGGML_CPU_ARM_ARCH={self.arm_architecture}",
        ]
        return make(self.name, library, *options)

    def preload(self, folder):
        """Build the library of `repack run` by the recipe for another processor."""
        library = folder / "librepack-preload.so"
        subprocess.run(["env", f"CC={_ARM_PREFIX}gcc", INTEGRATION / "build-preload.sh", library], check=True)
        return library

    def command(self, code, folder, build, *flags):
        """Compile a C file against a build, and return the command that runs it."""
        if not self.arm_architecture:
            return [link_with_llama(code, folder, *flags, build=build)]
        program = link_with_llama(code, folder, *flags, build=build, compiler=f"{_ARM_PREFIX}gcc")
        return ["qemu-aarch64", "-L", _ARM_ROOT, "-cpu", self.emulated_as, program]


AVX2 = Cpu("avx2")
DOTPROD = Cpu("dotprod", "armv8.2-a+dotprod", emulated_as="cortex-a76")
I8MM = Cpu("i8mm", "armv8.6-a+dotprod+i8mm", emulated_as="max,sve=off,pauth=off")
