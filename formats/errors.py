"""The one family of exceptions. Each carries the exit code that the command line gives for it."""

from __future__ import annotations


class RepackError(Exception):
    """Base of every error that repack raises. The message says what happened and what to do."""

    exit_code = 1


class DamagedError(RepackError):
    """A container's bytes do not match its digests."""

    exit_code = 1


class UsageError(RepackError, ValueError):
    """An argument is wrong, whatever the files hold."""

    exit_code = 2


class InputError(RepackError):
    """The input is missing, unreadable, malformed or unsupported."""

    exit_code = 3


class NoDeviceError(RepackError):
    """There is no usable device."""

    exit_code = 4


class OutputError(RepackError):
    """The output cannot be written."""

    exit_code = 5


class DriverError(RepackError):
    """The driver crashed, hung or could not compile a kernel, or the link to it broke."""

    exit_code = 6

    def __init__(self, message: str, kernel: str | None = None, log: str = "") -> None:
        super().__init__(message)
        self.kernel = kernel
        self.log = log
