"""Runs tests/integrations/prompt.c under the check of `repack run --check`."""

import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import gguf

import repack
from support.llama_loader import built_folder, environment_with, link_with_llama, preloading
from support.paths import ROOT
from support.tiny_models import Tiny, write_model

PROMPT_SOURCE = ROOT / "tests" / "integrations" / "prompt.c"
PROMPT_LIBRARIES = ("-lllama", "-lggml", "-lggml-base")
FAULTY_BACKEND = ROOT / "tests" / "support" / "faulty_backend.c"


class CheckedRun(NamedTuple):
    check: repack.RunCheck
    logits: bytes

    @property
    def text(self):
        return "\n".join(self.check.verdict)

    def count(self, operation):
        """The nodes of that operation on the last backend that had any."""
        return [count for count in self.check.operations if count.operation == operation][-1]


def link_preloadable(code, folder):
    """Make a library that stands in for functions of the stock build's ggml."""
    flags = ["-shared", "-fPIC", "-Wl,--no-as-needed", "-lggml-cpu", "-lggml-base", "-lm"]
    return link_with_llama(code, folder, *flags, build=built_folder("stock"))


def plain_logits(program, model, *settings, **variables):
    """None if the model does not run."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "logits")
        done = subprocess.run([program, model, out, *settings], env=environment_with(variables), capture_output=True)
        return None if done.returncode else out.read_bytes()


def run_checked(program, model, *settings, check_every=None, save_failure=None, may_crash=False, **variables):
    preloading()
    with tempfile.TemporaryDirectory() as folder:
        options = {"check_every": check_every, "save_failure": save_failure, "results": folder}
        environment = repack.run_environment(check=True, base=environment_with(variables), **options)
        out = Path(folder, "logits")
        done = subprocess.run([program, model, out, *settings], env=environment, capture_output=True)
        assert may_crash or done.returncode == 0, done.stderr[-2000:]
        return CheckedRun(repack.read_run_check(folder), out.read_bytes())


def with_changed_tensors(source, path, change):
    """Copy a GGUF, and let `change` write to its tensors, which it gets by name."""
    path.write_bytes(source.read_bytes())
    reader = gguf.GGUFReader(path, "r+")
    change({tensor.name: tensor.data for tensor in reader.tensors})
    reader.data.flush()
    return path


def write_loud_model(path):
    """Its sums pass the limit of f16, as those of some real models do."""

    def amplify(tensors):
        tensors["blk.0.ffn_norm.weight"][:] *= 250

    return with_changed_tensors(write_model(path, Tiny("llama", "smollm")), path, amplify)
