"""Starts the runner for what `runtime` names: the one that repack ships for a build, or else the user's command."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from repack.formats.errors import NoDeviceError
from repack.formats.messages import option
from repack.kernels.device import DeviceInfo
from repack.kernels.ggml.builds import Build, find_build, link_the_runner
from repack.kernels.ggml.info import describe
from repack.kernels.ggml.staging import SharedStaging, Staging
from repack.kernels.remote.failures import RUNNER, LinkError, RefusedError
from repack.kernels.remote.link import Link, split_command
from repack.kernels.remote.protocol import RunnerKind

SHIPPED_RUNNER = Path(__file__).with_name("repack-runner")
_KNOWN_VERSIONS = "repack knows the ggml of llama.cpp b5649 to 1.0"


def _require_shipped_runner(build: Build) -> None:
    if not SHIPPED_RUNNER.exists():
        raise NoDeviceError(
            f"repack cannot load {build.library}, since it was installed without a C compiler and so has no runner;"
            " install a compiler and then repack again, or on another machine " + link_the_runner()
        )
    if not os.access(SHIPPED_RUNNER, os.X_OK):
        raise NoDeviceError(f"{SHIPPED_RUNNER} may not be executed; allow that with chmod +x, or install repack again")


def _environment(build: Build | None, for_timing: bool) -> dict[str, str]:
    environment = dict(os.environ)
    if build:
        environment |= build.search_path(environment)
    if not for_timing:  # the host needs the cores between calls, and threads that spin make that many times slower
        environment.setdefault("OMP_WAIT_POLICY", "passive")
    return environment


class Session(contextlib.ExitStack):
    """A running runner. `runtime` may end in the runner's options, also after a folder."""

    def __init__(self, runtime: str, timeout: float, for_timing: bool = False) -> None:
        super().__init__()
        is_one_path = os.path.exists(os.path.expanduser(runtime))  # whatever spaces it has
        first, *options = [runtime] if is_one_path else split_command(RUNNER, runtime)
        self._build = find_build(first)
        self._environment = _environment(self._build, for_timing)
        with contextlib.ExitStack() as cleanup:
            if self._build:
                self._start_shipped(self._build, options, timeout, cleanup)
            else:
                self.link = Link(RUNNER, [first, *options], timeout, self._environment)
                self.staging = Staging(self.link)
            cleanup.callback(self.link.close)
            self.push(cleanup.pop_all())

    def _start_shipped(self, build: Build, options: list[str], timeout: float, cleanup: contextlib.ExitStack) -> None:
        _require_shipped_runner(build)
        command = [str(SHIPPED_RUNNER), "--library", str(build.library)]
        if build.modules:
            command += ["--backends", str(build.modules)]
        if hasattr(os, "sched_getaffinity"):  # ggml's threads spin, so more of them than cores is very slow
            command += ["--threads", str(len(os.sched_getaffinity(0)))]
        shared = []
        with contextlib.suppress(AttributeError, OSError):  # not every system has such files
            shared.append(os.memfd_create("repack-staged"))
            cleanup.callback(os.close, shared[0])
            command += ["--shared", str(shared[0])]
        self.link = Link(RUNNER, command + options, timeout, self._environment, inherited=shared)
        self.staging = SharedStaging(self.link, shared[0]) if shared else Staging(self.link)

    def describe(self, index: int) -> DeviceInfo:
        return describe(self.link.ask(RunnerKind.DESCRIBE, [index]).payload)

    def devices(self) -> list[DeviceInfo]:
        try:
            count = self.link.ask(RunnerKind.LIST).value
        except RefusedError as error:
            library = self._build.library if self._build else "the runner's ggml"
            advice = f"{_KNOWN_VERSIONS}, so give " + option("runtime") + " such a build that runs on this machine"
            raise NoDeviceError(f"cannot use {library}: {error}; " + advice) from None
        if not count:
            raise NoDeviceError(
                "this ggml has no device; if its backends are modules, add the option --backends FOLDER"
            )
        return [self.describe(index) for index in range(count)]

    def no_device(self, error: LinkError) -> NoDeviceError:
        return NoDeviceError(error.explain(circumstances="", last_words=self.link.last_words()))
