"""The commands of docs/pipeline.md work as they are written."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import repack
from support.gguf_files import write_gguf
from support.llama_loader import built_folder
from support.paths import ROOT
from support.requirements import posix_only, require
from support.tensors import weights
from support.thoroughness import thorough

SCRIPT = "\n".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "pipeline.md").read_text("utf-8"), re.DOTALL))
RELEASING, QUALIFYING = re.split("(?=repack selftest)", SCRIPT)
# As the guide's table has it, but for --require-gpu.
FOR_OWN_KERNELS = RELEASING.replace('--runtime "$LLAMA"', "--target opencl-full", 1).replace(' --runtime "$LLAMA"', "")

pytestmark = posix_only


def run(script, folder):
    for program in "jq", "zstd":
        require(shutil.which(program), program)
    write_gguf(folder / "model.gguf", [weights("blk.0.attn_q.weight", "q4_k", (64, 256))])
    env = os.environ | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
    env["LLAMA"] = str(built_folder("stock") / "build" / "bin")
    return subprocess.run(["sh", "-euc", script], cwd=folder, env=env, capture_output=True, text=True)


@thorough
def test_a_sound_device_is_qualified(tmp_path):
    done = run(QUALIFYING, tmp_path)
    assert done.returncode == 0 and "ggml.q4_k" in done.stdout, done


@pytest.mark.usefixtures("opencl_driver")
@pytest.mark.parametrize(
    "script", [pytest.param(RELEASING, id="llama.cpp"), pytest.param(FOR_OWN_KERNELS, id="own", marks=pytest.mark.slow)]
)
def test_a_sound_model_is_released(script, tmp_path):
    done = run(script, tmp_path)
    assert done.returncode == 0, done
    assert json.loads((tmp_path / "quick.json").read_text())["id"] == repack.inspect(tmp_path / "release/model.rpk").id
    assert ElementTree.parse(tmp_path / "verify.xml").find("testsuite").get("failures") == "0"


def test_a_copy_that_was_damaged_on_its_way_stops_the_release(tmp_path):
    damage = "printf x | dd of=release/model.rpk bs=1 seek=16384 conv=notrunc\ncode=0\n"
    done = run(RELEASING.replace("code=0\n", damage), tmp_path)
    assert done.returncode == 1 and "blk.0.attn_q.weight: plane" in done.stdout
    assert not (tmp_path / "quick.json").exists()


def test_a_container_that_llama_cpp_would_rebuild_stops_the_release(tmp_path):
    done = run(RELEASING.replace('--runtime "$LLAMA"', "--target opencl-full", 1), tmp_path)
    assert done.returncode == 1 and json.loads((tmp_path / "verify.json").read_text())["ok"]
    assert not (tmp_path / "quick.json").exists()
