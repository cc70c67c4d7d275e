"""Advice names a flag on the command line, and an argument in Python. A Message holds both wordings.

Join its pieces with `+`: an f-string or `str.join` keeps only Python's wording.
"""

from __future__ import annotations

import shlex
from collections.abc import Iterable


class Message(str):
    """A string in the words of the library, which also knows those of the command line."""

    command_line: str

    def __new__(cls, python: str, command_line: str) -> Message:
        message = super().__new__(cls, python)
        message.command_line = command_line
        return message

    def __reduce__(self) -> tuple[type[Message], tuple[str, str]]:
        return Message, (str(self), self.command_line)

    def __add__(self, other: str) -> Message:
        return joined("", [self, other])

    def __radd__(self, other: str) -> Message:
        return joined("", [other, self])


def for_command_line(text: str) -> str:
    return text.command_line if isinstance(text, Message) else text


def joined(separator: str, texts: Iterable[str]) -> Message:
    texts = list(texts)
    return Message(separator.join(texts), separator.join(map(for_command_line, texts)))


def option(name: str, value: object = None, *, flag: str | None = None) -> Message:
    """An argument, by its Python name: alone, switched on with True, or with a value."""
    flag = flag or "--" + name.replace("_", "-")
    if value is None:
        return Message(f"`{name}`", flag)
    if value is True:
        return Message(f"{name}=True", flag)
    return Message(f"{name}={value!r}", f"{flag} {shlex.quote(str(value))}")


def command(name: str, function: str | None = None) -> Message:
    """A command, and the library's function for it where that has another name."""
    return Message(f"`repack.{function or name}()`", f"`repack {name}`")


def invocation(name: str, path: str, **arguments: object) -> Message:
    """A whole command on a file, ready to run. Arguments that are None are left out."""
    options = [option(key, value) for key, value in arguments.items() if value is not None]
    words = [f"repack {name} {shlex.quote(path)}", *map(for_command_line, options)]
    return Message(f"repack.{name}({', '.join([repr(path), *options])})", " ".join(words))


def message_of(error: BaseException) -> str:
    """As `str(error)`, which would drop the command line's wording."""
    if len(error.args) == 1 and isinstance(error.args[0], Message):
        return error.args[0]
    return str(error)
