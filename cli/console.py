"""Writes lines and JSON to the terminal or a pipe. Nothing is coloured."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import sys
from collections.abc import Iterable, Mapping
from typing import IO, Any

import repack
from repack.formats.messages import for_command_line


def printable(text: str) -> str:
    """Names come from files and drivers: escape whatever a terminal would act on, or that would break a line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def say(lines: Iterable[str], stream: IO[str] | None = None) -> None:
    stream = stream or sys.stdout
    if stream is None:  # started with it closed
        return
    text = "".join(printable(line) + "\n" for line in lines)
    encoding = getattr(stream, "encoding", None) or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # else Python complains again as it exits
        # A reader that has seen enough is no failure, and must not hide the verdict in the exit code.
        if stream is sys.stdout and not isinstance(error, BrokenPipeError) and os.name == "posix":
            raise repack.OutputError(
                f"the result cannot be written ({error.strerror}); check the redirection"
            ) from None


def tell(lines: Iterable[str]) -> None:
    """As `say`, on stderr."""
    if sys.stderr is not None:
        say(lines, sys.stderr)


def warn(warnings: Iterable[str]) -> None:
    tell(f"warning: {for_command_line(warning)}" for warning in warnings)


def fields(result: Any) -> dict[str, Any]:
    return {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}


def _jsonable(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return _jsonable(fields(value))
    if isinstance(value, str):
        return for_command_line(value)
    if isinstance(value, Mapping):
        return {key: _jsonable(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_jsonable(item) for item in value]
    if isinstance(value, os.PathLike) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)  # JSON has no NaN
    return value


def to_json(result: Mapping[str, Any]) -> str:
    return json.dumps(_jsonable({"ok": True, **result}))


def show(result: Mapping[str, Any], lines: Iterable[str], as_json: bool) -> int:
    """Print a result in one form or the other, and return the exit code."""
    say([to_json(result)] if as_json else lines)
    return 0 if result.get("ok", True) else 1
