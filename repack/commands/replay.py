"""`replay`: checks the nodes that `run --check` has saved, on any build and without the model."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
from typing import TYPE_CHECKING

from repack.commands.run import run_environment
from repack.formats.errors import DriverError, InputError, NoDeviceError
from repack.formats.messages import option
from repack.kernels.ggml.builds import find_build
from repack.verification.of_a_run import RunCheck, read_run_check

if TYPE_CHECKING:
    from repack.storage.files import StrPath

# The work is done in the preloaded library, and in a process of its own since a faulty kernel may crash.
_CALL_THE_LIBRARY = """
import ctypes, os, sys
os._exit(ctypes.CDLL(None).repack_replay(*(os.fsencode(word) or None for word in sys.argv[1:])))
"""
_OWN_WORDS = "repack: "


def _require_readable(path: StrPath) -> None:
    try:
        with open(path, "rb"):
            pass
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}); name a file that --save-failure wrote") from None


def _raise_for(done: subprocess.CompletedProcess[str], path: StrPath) -> None:
    said = [line.removeprefix(_OWN_WORDS) for line in done.stderr.splitlines() if line.startswith(_OWN_WORDS)]
    if done.returncode == InputError.exit_code:
        raise InputError(
            f"{path}: is no failure that `repack run --check --save-failure` wrote, or is damaged, or has an operation"
            " or a type that this ggml lacks"
        )
    if done.returncode > 0 and said:
        raise NoDeviceError(said[-1])
    if done.returncode:
        how = signal.Signals(-done.returncode).name if done.returncode < 0 else f"exit code {done.returncode}"
        raise DriverError(f"{path}: ggml ended with {how} on these nodes", log=done.stderr[-2000:])


def replay(path: StrPath, *, runtime: StrPath, device: str | None = None) -> RunCheck:
    """Run and judge a saved failure's nodes in the build that `runtime` names, by default on the device that failed."""
    _require_readable(path)
    build = find_build(os.fspath(runtime))
    if not build:
        raise NoDeviceError(
            f"{runtime}: is no llama.cpp; give " + option("runtime") + " its folder, or one of its programs"
        )
    with tempfile.TemporaryDirectory(prefix="repack-") as results:
        environment = run_environment(check=True, results=results)
        environment |= build.search_path(environment)
        words = [os.fspath(path), str(build.library), str(build.modules or ""), device or ""]
        command = [sys.executable, "-I", "-S", "-c", _CALL_THE_LIBRARY, *words]
        _raise_for(subprocess.run(command, env=environment, capture_output=True, errors="replace", check=False), path)
        return read_run_check(results)
