"""Runs a command, and turns however it ends into a message and an exit code."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import traceback
from typing import NoReturn

import click

import repack
from repack.cli import console, handover, junit
from repack.formats.messages import for_command_line, message_of

_INTERNAL_ERROR = 70  # sysexits.h; Python's own 1 would read as a failed verification
_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]


class _Stopped(BaseException):
    """A signal, as an exception, so that drafts are removed on the way out."""

    def __init__(self, number: int) -> None:
        self.signal = signal.Signals(number)


def _stop(number: int, frame: object) -> None:
    for other in _STOP_SIGNALS:
        signal.signal(other, signal.SIG_IGN)  # a second one must not cut the cleaning short
    raise _Stopped(number)


def _fail(code: int, message: str, as_json: bool, kernel: str | None = None, log: str = "") -> int:
    message = for_command_line(message)
    # A link's failure has further lines, such as the last words of its far end.
    first, *more = (
        message.split("\n") if code in (repack.DriverError.exit_code, repack.NoDeviceError.exit_code) else [message]
    )
    console.tell([f"error: {first}", *(f"  | {line}" for line in [*more, *log.expandtabs().splitlines()])])
    if as_json:
        error = {"exit_code": code, "message": message, "kernel": kernel, "log": log}
        with contextlib.suppress(repack.OutputError):
            console.show({"ok": False, "error": error}, lines=(), as_json=True)
    return code


def run(commands: click.Group, arguments: list[str] | None) -> NoReturn:
    arguments = sys.argv[1:] if arguments is None else arguments
    own_arguments = [] if arguments[:1] == ["run"] else arguments  # not those of the user's program
    as_json = "--json" in own_arguments
    # The BLAS in NumPy would start a spinning thread for each core, and nothing here uses it.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    for number in _STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _stop)
    try:
        code = commands.main(arguments, "repack", standalone_mode=False, windows_expand_args=False)
    except click.exceptions.NoArgsIsHelpError as error:
        console.tell(error.format_message().splitlines())
        code = repack.UsageError.exit_code
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "repack"
        message = f"{error.format_message()} (see `{command} --help`)"
        junit.report_usage_error(own_arguments, message)
        code = _fail(repack.UsageError.exit_code, message, as_json)
    except repack.DriverError as error:
        code = _fail(error.exit_code, message_of(error), as_json, kernel=error.kernel, log=error.log)
    except repack.RepackError as error:
        code = _fail(error.exit_code, message_of(error), as_json)
    except _Stopped as stopped:
        code = _fail(handover.exit_code_of(-stopped.signal), f"stopped by {stopped.signal.name}", as_json)
    except Exception as error:
        message = f"unexpected {error!r}; unless the machine ran out of something, this is a bug in repack"
        code = _fail(_INTERNAL_ERROR, message, as_json, log=traceback.format_exc())
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: None)  # the work is over, and its exit code stands
    sys.exit(code)
