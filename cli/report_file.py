"""Writes a result as JSON to the file that `--report` names, for a command whose stdout belongs to another program."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import repack
from repack.cli import console

_START = b'{"ok": '


def _write(path: Path, result: Mapping[str, Any]) -> None:
    try:
        if path.is_file():  # `--report model.gguf` is an easy slip
            with path.open("rb") as file:
                if file.read(len(_START)) not in (b"", _START):
                    raise repack.OutputError(
                        f"{path}: is no report, so --report does not replace it; choose another name"
                    )
        path.write_text(console.to_json(result) + "\n", encoding="utf-8")
    except OSError as error:
        raise repack.OutputError(f"{path}: cannot be written ({error.strerror}); choose another --report") from None


@contextlib.contextmanager
def reporting(name: str | None) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Give the function that writes the result. Until then the file says that there is none, however the run ends."""
    if name is None:
        yield lambda result: None
        return
    path = Path(name)
    if not path.is_fifo() and not path.is_char_device():
        _write(path, {"ok": False, "verdict": ["the run did not finish"]})
    yield lambda result: _write(path, result)
