"""Starts the user's program so that it keeps the streams, the signals and the exit code."""

from __future__ import annotations

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import repack

_FROM_THE_KERNEL = 0x80  # Linux's SI_KERNEL


def environment_at_start() -> Mapping[str, str]:
    """The variables that the user gave. Python has since added some of its own, such as LC_CTYPE in the C locale."""
    try:
        entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    except OSError:
        return os.environ
    pairs = (os.fsdecode(entry).partition("=") for entry in entries)
    return {name: value for name, equals, value in pairs if name and equals}


def _cannot_start(command: Sequence[str], error: OSError) -> repack.UsageError:
    return repack.UsageError(f"{command[0]}: cannot be started ({error.strerror}); see whether it runs without repack")


def become(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores these, and the program would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        raise _cannot_start(command, error) from None


def wait_for(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Run the program as a child, pass signals on to it, and return its status as `subprocess` gives it.

    The signals stay blocked afterwards, so that a second Ctrl-C cannot cut off what this process has still to say.
    """
    passed_on = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
    awaited = {*passed_on, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # while it is ignored, a child leaves no status
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)

    def restore_mask() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    try:
        program = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=restore_mask)
    except OSError as error:
        raise _cannot_start(command, error) from None
    while (status := program.poll()) is None:
        received = signal.sigwaitinfo(awaited)
        # A terminal sends its keys' signals to the program too, but a hang-up only to the session's leader.
        is_from_a_key = received.si_code == _FROM_THE_KERNEL and received.si_signo != signal.SIGHUP
        if received.si_signo in passed_on and not is_from_a_key:
            program.send_signal(received.si_signo)
    return status


def exit_code_of(status: int) -> int:
    """Turn a status of `subprocess` into a shell's exit code, which for a signal is 128 plus its number."""
    return status if status >= 0 else 128 - status
