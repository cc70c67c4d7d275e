"""For the tests of files and of the command line: small models, llama.cpp as an oracle, and a quick way to run."""

import contextlib
import io
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import Run, entry, require, weights, write_gguf

import repack
from repack.cli.main import main

_GGML_OPENS = """
import ctypes, sys
class Parameters(ctypes.Structure):
    _fields_ = [("no_alloc", ctypes.c_bool), ("context", ctypes.c_void_p)]
read = ctypes.CDLL(sys.argv[1]).gguf_init_from_file
read.argtypes, read.restype = [ctypes.c_char_p, Parameters], ctypes.c_void_p
print(bool(read(sys.argv[2].encode(), Parameters(True, None))))
"""
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals, terminals or links")


def llama_cpp(pattern):
    prefix = require(os.environ.get("LLAMA_CPP_PREFIX"), "llama.cpp's prefix in LLAMA_CPP_PREFIX")
    return require(next(Path(prefix).glob(pattern), None), f"{pattern} under LLAMA_CPP_PREFIX")


def ggml_library():
    return llama_cpp("lib/libggml-base.*")


def ggml_opens(path):
    """In a process of its own, since ggml aborts on some files."""
    command = [sys.executable, "-S", "-c", _GGML_OPENS, ggml_library(), path]
    return subprocess.run(command, capture_output=True).stdout.strip() == b"True"


def small_tensors():
    return [
        weights("blk.0.attn_norm.weight", "f32", [67]),
        weights("blk.0.attn_q.weight", "q4_k", [64, 256]),
        weights("blk.0.ffn_up_exps.weight", "q5_0", [2, 64, 96]),
        weights("output.weight", "f16", [3, 5]),
    ]


def small_model(folder, name="model.gguf"):
    return write_gguf(folder / name, small_tensors())


def write_shards(folder, groups, stem="model", suffix=".gguf"):
    paths = []
    for index, tensors in enumerate(groups):
        entries = [entry("general.architecture", 8, "llama")] * (index == 0)
        entries += [entry("split.no", 2, index), entry("split.count", 2, len(groups))]
        entries += [entry("split.tensors.count", 5, sum(map(len, groups)))]
        paths.append(write_gguf(folder / f"{stem}-{index + 1:05d}-of-{len(groups):05d}{suffix}", tensors, entries))
    return paths


def round_trip(*shards, given=0, **options):
    """Convert, check and restore, and require the very same bytes."""
    result = repack.convert(shards[given], force=True, **options)
    report = repack.verify(result.output, checksums_only=True, source=shards[0])
    assert report.ok, report
    back = shards[0].parent / "back"
    back.mkdir(exist_ok=True)
    restored = repack.restore(result.output, back, force=True).outputs
    assert [path.read_bytes() for path in restored] == [path.read_bytes() for path in shards]
    return result


def flip(path, offset, bit=0):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1 << bit]))


def names_in(folder):
    return sorted(os.listdir(folder))


def command(*arguments):
    """Run the command line in this process."""
    out, err = io.StringIO(), io.StringIO()
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    try:
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) != handler:
                signal.signal(number, handler)
    return Run(stopped.value.code, out.getvalue(), err.getvalue())


def at_startup(folder, code):
    """The environment in which every Python process, the driver's included, runs `code` first."""
    folder.mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}
