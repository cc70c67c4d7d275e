"""`run --check`: waits for the program, and then gives the verdict that the preloaded library has left."""

from __future__ import annotations

import signal
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence

import repack
from repack.cli import console, handover, junit, report_file

_REQUESTS_TO_STOP = (signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM))
_NOTHING_CHECKED = (
    "nothing was checked, since the program computed no graph through a ggml that repack could reach; give it a model"
    " and a prompt, and use a build with shared libraries"
)


def _has_ended_well(status: int) -> bool:
    """Whether it ran to its end or was asked to stop. llama.cpp exits as a shell would report the signal."""
    return status == 0 or any(status in (-number, handover.exit_code_of(-number)) for number in _REQUESTS_TO_STOP)


def _describe_ending(status: int) -> str:
    how = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"ended with exit code {status}"
    return f"the program {how}"


def _trouble(check: repack.RunCheck, status: int) -> str | None:
    """What keeps a run without faults from passing."""
    if not _has_ended_well(status):
        covered = "the verdict covers only what it computed before" if check.checked_graphs else "nothing was checked"
        return f"{_describe_ending(status)}, and {covered}"
    return None if check.ok or check.faults else _NOTHING_CHECKED


def run_checked(
    command: Sequence[str],
    environment_for: Callable[[str], Mapping[str, str]],
    report: str | None,
    junit_file: str | None,
) -> int:
    """Run the command, give its verdict, and return the exit code. `environment_for` takes the folder for results."""
    with (
        junit.reporting(junit_file, "run") as write_junit,
        report_file.reporting(report) as write_report,
        tempfile.TemporaryDirectory(prefix="repack-") as results,
    ):
        started = time.monotonic()
        status = handover.wait_for(command, environment_for(results))
        check = repack.read_run_check(results)
        trouble = _trouble(check, status)
        lines = list(check.verdict) if check.ok or check.faults else []
        if trouble:
            lines.append(trouble)
        console.tell(["", *(f"repack: {line}" for line in lines)])
        write_junit(junit.checked_run(check, trouble, time.monotonic() - started))
        program_exit_code = handover.exit_code_of(status)
        write_report(
            console.fields(check)
            | {"ok": check.ok and not trouble, "verdict": lines, "program_exit_code": program_exit_code}
        )
    if check.faults:
        return 1
    return program_exit_code or (0 if check.ok else repack.NoDeviceError.exit_code)
