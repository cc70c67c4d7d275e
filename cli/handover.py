"""Puts the user's program in the place of this process, so that it keeps the streams, the signals and the exit code."""

from __future__ import annotations

import os
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import repack


def environment_at_start() -> Mapping[str, str]:
    """The variables that the user gave. Python has since added some of its own, such as LC_CTYPE in the C locale."""
    try:
        entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    except OSError:
        return os.environ
    pairs = (os.fsdecode(entry).partition("=") for entry in entries)
    return {name: value for name, equals, value in pairs if name and equals}


def become(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores these, and the program would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        raise repack.UsageError(
            f"{command[0]}: cannot be started ({error.strerror}); see whether it runs without repack"
        ) from None
