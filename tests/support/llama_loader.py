"""Finds the patched and the stock llama.cpp that tools/llama-loader builds, runs them, and judges their runs."""

import json
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np

import repack
from support.llama_cpp import CACHE, INTEGRATION, llama_cpp_prefix
from support.requirements import require

LOGITS_SOURCE = INTEGRATION / "logits.c"
LOAD_MODES = [f"-l {mode}" for mode in ("mmap", "none", "dio", "mlock", "mmap+mlock")]  # as options of logits.c
SKIP_CHECKS = {"REPACK_SKIP_WEIGHT_CHECKS": "1"}
_LIBRARIES = ("-lllama", "-lggml")


class Run(NamedTuple):
    logits: bytes | None  # None if it failed, and empty if it only loaded
    log: str
    figures: dict

    def count(self, words):
        """The number in the log's line that has `words`, in which N stands for it. 0 if there is no such line."""
        numbers = re.findall("repack: " + words.replace("N", r"(\d+)"), self.log)
        assert len(numbers) <= 1
        return int(numbers[0]) if numbers else 0

    @property
    def routes(self):
        """How many tensors were taken as they are stored, rebuilt, and converted by the backend."""
        return tuple(map(self.count, ["taking N", "rebuilding N", "the backend converts N"]))

    @property
    def said(self):
        """The lines that are repack's own."""
        return [line for line in re.findall(r"repack: .*", self.log) if not line.startswith("repack: repack tensor")]

    @property
    def repacked(self):
        """The layouts that ggml's CPU backend says it made at load, by tensor."""
        logged = re.findall(r"repack tensor (\S+) with (\w+)_(\d+x\d+)", self.log)
        return {name: f"cpu{form}.{kind.lower()}" for name, kind, form in logged}


def built_folder(kind="loader"):
    """`kind` is "loader" for the patched build, or "stock"."""
    if chosen := os.environ.get(f"LLAMA_{kind.upper()}_FOLDER"):
        return Path(chosen)
    folder = CACHE / f"llama.cpp-{kind}"
    require((folder / "complete").exists(), f"{folder.name}, which `make test` builds")
    return folder


def link_with_llama(code, folder, *flags, build=None, compiler="cc"):
    """Compile a C file into a program in the folder. `build` is a folder of build.sh's, by default the tests' own."""
    build = build or built_folder()
    headers = [build / "llama.cpp" / "include", build / "llama.cpp" / "ggml" / "include"]
    return link(code, folder, headers, build / "build" / "bin", *(flags or _LIBRARIES), compiler=compiler)


def link_with_unpatched_llama(code, folder, *flags):
    prefix = llama_cpp_prefix()
    return link(code, folder, [prefix / "include"], prefix / "lib", *(flags or _LIBRARIES))


def link(code, folder, headers, libraries, *flags, compiler="cc"):
    program = folder / code.stem
    places = [*(f"-I{place}" for place in headers), f"-L{libraries}", f"-Wl,-rpath,{libraries}"]
    subprocess.run([compiler, code, "-o", program, *places, *flags], check=True)
    return program


def environment_with(variables):
    """This process's, less the settings of llama.cpp and its loader, which would change what is being compared."""
    settings = ("GGML_", "LLAMA_ARG_", "REPACK_WRITE_PLAN", "REPACK_SKIP_WEIGHT_CHECKS", "REPACK_REQUIRE_MAPPED")
    return {name: value for name, value in os.environ.items() if not name.startswith(settings)} | variables


def preloading():
    """The variables of `repack run`."""
    try:
        return repack.run_environment(base={})
    except repack.NoDeviceError as error:
        require(False, f"the library of `repack run`: {error}")


def run_logits(command, model, out, *, plan="", **variables):
    """Run the program of logits.c, whose options are part of `command`. If `out` is None, it only loads the model."""
    environment = environment_with({"REPACK_WRITE_PLAN": str(plan)} | variables)
    done = subprocess.run([*command, model, *([out] if out else [])], env=environment, capture_output=True)
    log = done.stderr.decode(errors="replace")
    assert done.returncode in (0, 1), log[-2000:]  # never a crash
    if done.returncode:
        return Run(None, log, {})
    return Run(out.read_bytes() if out else b"", log, json.loads(done.stdout))


def assert_telling_logits(run):
    """Logits that are NaN or all alike would be equal whatever the weights."""
    assert run.logits, run.log[-2000:]
    logits = np.frombuffer(run.logits, np.float32)
    assert np.isfinite(logits).all() and logits.std() > 0.1


def assert_same_logits(run, expected):
    same = run.logits == expected.logits  # not in the assert, where pytest would compare them byte by byte
    assert run.logits and same, run.log[-2000:]


def assert_refused(run, *phrases):
    is_refused = run.logits is None
    assert is_refused and all(phrase in run.log for phrase in phrases), run.log[-2000:]
