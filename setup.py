"""Builds the package's C. Every part is optional, so that repack installs without a compiler."""

import os
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

PRELOAD_FOLDERS = [f"integrations/llama.cpp/{name}" for name in ("preload", "check", "common")]
PACKING_STEPS = ["formats/packing/c/ops.c", "formats/packing/c/steps.c"]


def files(*patterns):
    root = Path(__file__).parent
    return sorted(path.relative_to(root).as_posix() for pattern in patterns for path in root.glob(pattern))


PACKER = Extension(
    "repack.formats.packing._native",
    sources=["formats/packing/_native.c", *PACKING_STEPS],
    depends=files("formats/packing/c/*.h"),
    extra_compile_args=["-O3"],
    optional=True,
)
REFERENCE = Extension(
    "repack.verification.on_host._reference",
    sources=files("repack/verification/on_host/_reference.c", "repack/verification/on_host/c/*.c"),
    depends=files("repack/verification/on_host/c/*.h"),
    extra_compile_args=["-O3", "-fno-wrapv"],  # Python's own -fwrapv keeps loops from being vectorised
    optional=True,
)
PRELOAD = Extension(
    "repack.kernels.ggml.preload",
    sources=[*files("integrations/llama.cpp/*/*.c", "integrations/c/*.c"), *PACKING_STEPS],
    depends=files("integrations/llama.cpp/*/*.h", "integrations/c/*.h", "formats/packing/c/*.h", "kernels/ggml/*.h"),
    include_dirs=[*PRELOAD_FOLDERS, "integrations/c", "formats/packing/c", "kernels/ggml"],
    extra_compile_args=["-O3", "-fno-wrapv", "-std=c11", "-fvisibility=hidden", "-funwind-tables", "-pthread"],
    extra_link_args=["-pthread"],
    libraries=["dl", "m"],
    optional=True,
)
RUNNER = Extension(
    "repack.kernels.ggml.runner_program",
    sources=["kernels/ggml/runner/main.c"],
    depends=files("kernels/ggml/runner/*.h", "kernels/ggml/*.h", "kernels/remote/*.h"),
    define_macros=[("LOADS_GGML", "1")],
    extra_compile_args=["-O2", "-pthread"],
    extra_link_args=["-pthread"],
    libraries=["dl"],
    optional=True,
)
EXTENSIONS = [
    PACKER,
    REFERENCE,
    *([PRELOAD] if sys.platform in ("linux", "android") else []),
    *([RUNNER] if os.name == "posix" else []),
]
# These are no Python modules, so their files have names of their own.
FILE_NAMES = {"preload": "librepack-preload.so", "runner_program": "repack-runner"}


class BuildC(build_ext):
    def get_ext_filename(self, fullname):
        *package, name = fullname.split(".")
        return os.path.join(*package, FILE_NAMES[name]) if name in FILE_NAMES else super().get_ext_filename(fullname)

    def build_extension(self, ext):
        if ext.name != RUNNER.name:
            return super().build_extension(ext)
        objects = self.compiler.compile(
            ext.sources, self.build_temp, ext.define_macros, extra_postargs=ext.extra_compile_args, depends=ext.depends
        )
        return self.compiler.link_executable(
            objects, self.get_ext_fullpath(ext.name), libraries=ext.libraries, extra_postargs=ext.extra_link_args
        )


if __name__ == "__main__":
    setup(ext_modules=EXTENSIONS, cmdclass={"build_ext": BuildC})
