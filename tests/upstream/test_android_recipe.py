"""The manual's static build for Android and its runner, with a stand-in for the NDK, under qemu.

Of llama.cpp, only ggml is built. A stub that needs OpenCL's library takes the place of its OpenCL backend.
"""

import shutil

import pytest
from upstream import builds
from upstream.cpus import DOTPROD, I8MM

import repack
from support.commands import command
from support.llama_cpp import CACHE
from support.ndk import PAGE_BYTES, Ndk, alignments, emulating, recipe
from support.paths import ROOT
from support.requirements import require, require_compiler
from support.tiny_models import write_mixed_model

pytestmark = pytest.mark.upstream
STUB_OF_THE_DRIVER = """
echo 'int clGetPlatformIDs(void) { return 0; }' | clang -shared -xc - -o "$NDK/sysroot/lib/libOpenCL.so"
ln -sfn /usr/include/CL "$NDK/sysroot/include/CL"
"""
STUB_OF_THE_BACKEND = """
echo 'int clGetPlatformIDs(void); void *ggml_backend_opencl_reg(void) { clGetPlatformIDs(); return 0; }' |
    clang -c -xc - -o stub.o
ar rcs ~/llama-android/build/ggml/src/ggml-opencl/libggml-opencl.a stub.o
"""


@pytest.fixture(scope="module")
def ndk():
    builds.require_host()
    require(shutil.which("aarch64-linux-gnu-g++"), "a C++ compiler for Arm (Debian's g++-aarch64-linux-gnu)")
    require_compiler("cc", headers=["CL/cl.h"])
    ndk = Ndk(builds.FOLDER / "android" / "ndk")
    ndk.run(STUB_OF_THE_DRIVER, ndk.folder)
    return ndk


@pytest.mark.parametrize("cpu", [DOTPROD, I8MM], ids=lambda cpu: cpu.name)
def test_the_runner_links_and_the_build_takes_the_layouts_of_its_target(cpu, ndk, tmp_path):
    home = builds.FOLDER / "android" / cpu.name
    variables = {"HOME": str(home), "XDG_CACHE_HOME": str(CACHE.parent)}
    build = recipe("build.sh ~/llama-android").replace(DOTPROD.arm_architecture, cpu.arm_architecture)
    without_other_targets = "ggml-base/fast ggml-cpu/fast ggml/fast"
    ndk.run(f"{build} -DCMAKE_BUILD_TYPE=None", ROOT, TARGETS=without_other_targets, **variables)
    (link_of_llama_cli,) = (home / "llama-android" / "build").rglob("llama-cli.dir/link.txt")
    needs = ["max-page-size=16384", "ggml/src/ggml-opencl/libggml-opencl.a", "-lOpenCL"]
    assert all(words in link_of_llama_cli.read_text() for words in needs)

    (tmp_path / "runner.c").write_text(command("agent", "--ggml").out)
    lines = [STUB_OF_THE_BACKEND, *map(recipe, ["TOOLS=$NDK", "$TOOLS/clang ", "$TOOLS/clang++ "])]
    ndk.run("\n".join(lines), tmp_path, **variables)
    assert alignments(tmp_path / "runner") == {PAGE_BYTES}

    runtime = f"{emulating(cpu.emulated_as)} -E LD_LIBRARY_PATH={ndk.sysroot / 'lib'} {tmp_path / 'runner'} --threads 1"
    source = write_mixed_model(tmp_path / "model.gguf")
    asked, targeted = (
        [tensor.layout for tensor in repack.convert(source, dry_run=True, **choice).container.tensors]
        for choice in ({"runtime": runtime}, {"target": cpu.target})
    )
    assert asked == targeted and set(asked) != {"raw"}
