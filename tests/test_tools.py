"""The kernels under oclgrind, and the C packer under sanitizers. Each tool is first shown a planted fault."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest
from support import ROOT, container_of, require

from repack.formats.layouts import LAYOUTS

# The kernels are the same for all layouts, so the suite takes a few that between them take each reader's main paths.
SOME_LAYOUTS = ["tiled.q6_k", "moe.q5_0", "trans4.q4_k"]
VERIFY = """
import ast, sys
from support import Borrowed, verify_on
from repack.kernels import discovery
device = discovery.open_device("opencl", "oclgrind", None, 120)
print(verify_on(Borrowed(device, ast.literal_eval(sys.argv[2])), sys.argv[1]).ok)
"""
PACK = """
import importlib.util, sys
import numpy as np
from repack.formats import packing
from repack.formats.layouts import LAYOUTS, Dims
packing.native = importlib.util.module_from_spec(importlib.util.spec_from_file_location("_native", sys.argv[1]))
for layout in LAYOUTS.values():
    for rows, blocks in (1, 1), (17, 3), (65, 7), (70, 130):
        dims = Dims(2 if layout.takes_banks else 1, rows, blocks * layout.type.weights)
        source = np.random.default_rng(0).integers(0, 256, layout.type.tensor_bytes(dims), np.uint8)
        assert (packing.unpack(layout, dims, packing.pack(layout, dims, source)) == source).all()
"""


def python(code, *arguments, before=(), env=None):
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests")} | (env or {})
    command = [*before, sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, env=env, capture_output=True, text=True)


def under_oclgrind(folder, layout, edits=()):
    oclgrind = [require(shutil.which("oclgrind"), "oclgrind"), "--data-races", "--uniform-writes", "--max-errors", "3"]
    matrix = (3, 256 if LAYOUTS[layout].type.weights == 256 else 96)
    path, _ = container_of(folder, layout, *([(2, *matrix)] * LAYOUTS[layout].takes_banks), matrix)
    return python(VERIFY, path, list(edits), before=oclgrind)


@pytest.mark.parametrize("layout", LAYOUTS if os.environ.get("REPACK_TEST_THOROUGH") else SOME_LAYOUTS)
def test_no_race_and_no_stray_access(layout, tmp_path):
    if LAYOUTS[layout].api != "opencl":
        pytest.skip("oclgrind runs OpenCL")
    done = under_oclgrind(tmp_path, layout)
    assert (done.stdout, done.stderr) == ("True\n", "")


@pytest.mark.parametrize(
    ("edit", "report"),
    [
        (("matvec", "barrier(CLK_LOCAL_MEM_FENCE);", ""), "data race"),
        (("matvec", "const bool wanted = m < M &&", "const bool wanted ="), "Invalid read"),
    ],
)
def test_oclgrind_sees_a_planted_fault(edit, report, tmp_path):
    assert report in under_oclgrind(tmp_path, "noshuffle.q4_0", [edit]).stderr


def build_packer(folder, compiler, *flags, edit=("", "")):
    require(shutil.which(compiler) and sys.platform == "linux", f"{compiler} on Linux")
    source, library = (ROOT / "formats" / "_native.c").read_text().replace(*edit), folder / "_native.so"
    flags = [*flags, "-shared", "-fPIC", "-Wall", "-Werror", f"-I{sysconfig.get_paths()['include']}"]
    subprocess.run([compiler, *flags, "-xc", "-", "-o", library], input=source.encode(), check=True)
    return library


@pytest.mark.parametrize("planted", [False, True])
def test_the_c_packer_under_sanitizers(planted, tmp_path):
    edit = ("row_blocks * widest", "row_blocks * widest - 1") if planted else ("", "")
    library = build_packer(tmp_path, "gcc", "-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover", edit=edit)
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    done = python(PACK, library, env={"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"})
    assert ("heap-buffer-overflow" in done.stderr) if planted else (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_the_c_packer_with_a_distributions_flags(compiler, tmp_path):
    done = python(PACK, build_packer(tmp_path, compiler, "-O3", "-U_FORTIFY_SOURCE", "-D_FORTIFY_SOURCE=3"))
    assert (done.returncode, done.stderr) == (0, "")
