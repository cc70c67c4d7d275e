"""The commands and the Python of the guides work as they are written. tests/cli/test_pipeline.py has the fourth."""

import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from support.checked_runs import write_loud_model
from support.llama_cpp import llama_cpp
from support.llama_loader import environment_with, preloading
from support.paths import ROOT
from support.requirements import posix_only
from support.tiny_models import Tiny, write_model

pytestmark = posix_only


def blocks(guide, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / guide).read_text("utf-8"), re.DOTALL)


def commands_of(guide):
    """Each command, with what the guide shows of its output."""
    steps = [step for block in blocks(guide, "console") for step in ("\n" + block).split("\n$ ")[1:]]
    return [step.partition("\n")[::2] for step in steps]


def serve_until_ready(command, **options):
    with subprocess.Popen(["sh", "-c", f"exec {command}"], **options) as server:
        is_ready = any("listening on" in line for line in server.stdout)
        server.kill()
    return subprocess.CompletedProcess(command, 0 if is_ready else 1, "")


def follow(guide, folder, **variables):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    options = {"cwd": folder, "env": environment_with({"PATH": path} | variables), "errors": "replace"}
    options |= {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    assert commands_of(guide)
    for command, shown in commands_of(guide):
        is_server = "llama-server" in command
        done = serve_until_ready(command, **options) if is_server else subprocess.run(["sh", "-c", command], **options)
        assert done.returncode == (1 if "FAILED" in shown else 0), (command, done.stdout[-3000:])
        for words in re.findall(r"^(?:repack: )?(OK:|FAILED \w+:|FAILED: the cause is an? \w+|wrote \S+)", shown, re.M):
            assert words in done.stdout, (command, done.stdout[-3000:])


@pytest.fixture
def llama():
    """The variables with which a guide finds conda-forge's llama.cpp, and a port for its server."""
    preloading()
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    folder = llama_cpp("bin/llama-server").parent
    return {"LLAMA": str(folder), "LLAMA_ARG_PORT": str(port), "LLAMA_ARG_THREADS": "1"}


def test_a_model_is_shipped_for_llama_cpp(llama, tmp_path):
    source = write_model(tmp_path / "model.gguf", Tiny("llama", "smollm"))
    follow("ship.md", tmp_path, **llama)
    assert (tmp_path / "back.gguf").read_bytes() == source.read_bytes()


def test_the_cause_of_garbage_is_found(llama, tmp_path):
    write_loud_model(tmp_path / "model.gguf")
    follow("garbage.md", tmp_path, GGML_VK_VISIBLE_DEVICES="0", **llama)


@pytest.mark.slow
@pytest.mark.usefixtures("opencl_driver")
def test_a_kernel_is_written_and_used(tmp_path):
    shutil.copy(ROOT / "samples" / "granite-sample.gguf", tmp_path / "model.gguf")
    follow("kernel.md", tmp_path)
    program = "\n".join(blocks("kernel.md", "python"))
    printed = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True
    )
    assert "the last row (66), the last 32 columns" in printed.stdout and list((tmp_path / "kernels").glob("*.cl"))
