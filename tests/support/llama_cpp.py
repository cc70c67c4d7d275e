"""llama.cpp as an oracle."""

import os
import re
import subprocess
import sys
from pathlib import Path

from platformdirs.unix import Unix

from support.paths import ROOT
from support.requirements import require

INTEGRATION = ROOT / "integrations" / "llama.cpp"
_PINS = dict(re.findall(r"^(\w+)=(\S+)", (INTEGRATION / "pins.sh").read_text(), re.MULTILINE))
SOURCE_VERSION, SOURCE_SHA256 = _PINS["source_version"], _PINS["source_sha256"]
CACHE = Unix("repack").user_cache_path  # as in pins.sh, which follows the XDG rules on every system

_GGML_OPENS = """
import ctypes, sys
class Parameters(ctypes.Structure):
    _fields_ = [("no_alloc", ctypes.c_bool), ("context", ctypes.c_void_p)]
read = ctypes.CDLL(sys.argv[1]).gguf_init_from_file
read.argtypes, read.restype = [ctypes.c_char_p, Parameters], ctypes.c_void_p
print(bool(read(sys.argv[2].encode(), Parameters(True, None))))
"""


def llama_cpp_prefix():
    """The folder with llama.cpp's bin, lib and include: the user's own, or the one that tools/llama-cpp made."""
    if chosen := os.environ.get("LLAMA_CPP_PREFIX"):
        require(Path(chosen).is_dir(), f"llama.cpp in LLAMA_CPP_PREFIX, {chosen}")
        return Path(chosen)
    prefix = CACHE / "llama.cpp"
    require((prefix / "complete").exists(), "llama.cpp, which `make test` installs")
    return prefix


def llama_cpp(pattern):
    prefix = llama_cpp_prefix()
    return require(next(prefix.glob(pattern), None), f"{pattern} under {prefix}")


def ggml_library():
    return llama_cpp("lib/libggml-base.*")


def ggml_opens(path):
    """In a process of its own, since ggml aborts on some files."""
    command = [sys.executable, "-S", "-c", _GGML_OPENS, ggml_library(), path]
    return subprocess.run(command, capture_output=True).stdout.strip() == b"True"
