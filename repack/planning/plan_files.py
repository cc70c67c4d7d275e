"""Reads the plan that llama.cpp writes on a device: a target that is a list instead of a rule."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from repack.formats import limits
from repack.formats.container.records import RAW, Record
from repack.formats.container.versions import written_format
from repack.formats.errors import InputError
from repack.formats.gguf.header import quoted
from repack.formats.layouts import LAYOUTS
from repack.planning.roles import ModelFacts
from repack.planning.targets import Choice, Target
from repack.storage.files import InputFile, StrPath, read_bytes

_FORMAT = "repack-plan"
_VERSION = 1
_JSON_WORDS = {str: "a string", list: "a list", bool: "true or false"}
_ENTRY_MEMBERS = {"name": str, "type": str, "shape": list, "layout": str, "cpu": bool}


class _Entry(NamedTuple):
    name: str
    type: str
    shape: list[Any]
    layout: str
    cpu: bool  # llama.cpp needs the source's bytes on the CPU


class Plan(NamedTuple):
    target: Target
    warnings: list[str]


def _incomplete(path: Path, fault: str) -> InputError:
    return InputError(
        f"{path}: is not a whole plan: {fault}; correct that, or have llama.cpp write it again under `repack run`,"
        " with REPACK_WRITE_PLAN set (docs/reference/llama-cpp.md)"
    )


def _parse(path: Path) -> Any:
    with contextlib.closing(InputFile(path)) as file:
        if file.size > limits.PLAN_BYTES:
            raise InputError(f"{path}: is past a plan's limit of {limits.PLAN_BYTES:,} bytes; check the path")
        text = read_bytes(file, 0, file.size)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise _incomplete(path, f"line {error.lineno}, column {error.colno} is not JSON ({error.msg})") from None
    except UnicodeDecodeError as error:
        line = text.count(b"\n", 0, error.start) + 1
        raise _incomplete(path, f"line {line} is not {error.encoding.upper()}") from None
    except (ValueError, RecursionError):
        raise _incomplete(path, "it has too long a number, or is nested too deeply") from None


def _check_members(path: Path, found: Any, members: Mapping[str, type], what: str) -> None:
    if type(found) is not dict:
        raise _incomplete(path, f"{what} is not a JSON object")
    for key, json_type in members.items():
        if type(found.get(key)) is not json_type:
            raise _incomplete(path, f'{what} needs "{key}" with {_JSON_WORDS[json_type]}')


def _version(path: Path, key: str, value: Any) -> int:
    """Some tools write 1 as 1.0."""
    if type(value) not in (int, float) or not 1 <= value < math.inf or value != int(value):
        raise _incomplete(path, f'its "{key}" is no version number')
    return int(value)


def _load(path: Path) -> list[_Entry]:
    plan = _parse(path)
    if type(plan) is not dict or plan.get("format") != _FORMAT:
        raise _incomplete(path, f'it lacks "format": "{_FORMAT}"')
    version = _version(path, "version", plan.get("version"))
    if version > _VERSION:
        raise InputError(f"{path}: is a plan of the newer version {version}; upgrade repack")
    _check_members(path, plan, {"tensors": list}, "it")
    if "container_format" not in plan:
        raise _incomplete(path, 'it lacks "container_format", as do those of repack 0.1\'s patch')
    newest = _version(path, "container_format", plan["container_format"])
    if newest < written_format().version:
        raise InputError(
            f"{path}: is from a llama.cpp that reads only container format {newest}, which repack no longer writes;"
            " have the plan written again under `repack run`, or by a llama.cpp with this release's patch"
        )
    entries = []
    for number, found in enumerate(plan["tensors"], start=1):
        name = found.get("name") if type(found) is dict else None
        _check_members(path, found, _ENTRY_MEMBERS, f"tensor {quoted(name) if type(name) is str else number}")
        entries.append(_Entry(**{key: found[key] for key in _ENTRY_MEMBERS}))
    return entries


def _without_leading_ones(shape: Sequence[Any]) -> list[Any]:
    return list(itertools.dropwhile(lambda size: size == 1, shape))


def _mismatch(entry: _Entry, tensor: Record | None) -> str | None:
    """How the model differs from the one that the entry was made for."""
    name = quoted(entry.name)
    if tensor is None:
        return f"another model: it lists {name}, which this one lacks"
    if _without_leading_ones(entry.shape) != _without_leading_ones(tensor.shape):
        return f"other shapes: {name} is {entry.shape!s:.80} there, and {list(tensor.shape)} in this model"
    if entry.type != tensor.type.name:
        return f"other types: {name} is {quoted(entry.type)} there, and {tensor.type.name!r} in this model"
    return None


def _choice(entry: _Entry, tensor: Record) -> Choice | None:
    """None if the tensor cannot have the entry's layout."""
    if entry.layout == RAW:
        return Choice(None, "the plan keeps it on the CPU" if entry.cpu else "the plan keeps its bytes")
    layout = LAYOUTS.get(entry.layout)
    if not layout:
        return Choice(None, "the plan has a layout that repack lacks")
    if not tensor.can_have(layout, written_format()):
        return None
    if entry.cpu:
        return Choice(layout, "the plan, which also keeps it on the CPU", keeps_raw=True)
    return Choice(layout, "the plan")


def _warnings(entries: Sequence[_Entry], records: Sequence[Record]) -> Iterator[str]:
    """Names what stays raw although the plan does not say so."""
    if unknown := [entry for entry in entries if entry.layout != RAW and entry.layout not in LAYOUTS]:
        yield (
            f"the plan gives {len(unknown)} of the tensors a layout that repack lacks, such as"
            f" {quoted(unknown[0].layout)} for {unknown[0].name!r}, so they stay raw; unless llama.cpp wrote that,"
            " correct its spelling"
        )
    listed = {entry.name for entry in entries}
    if unlisted := [record.name for record in records if record.name not in listed]:
        yield (
            f"the plan lacks {len(unlisted)} of the model's tensors, such as {unlisted[0]!r}, so they stay raw;"
            " unless llama.cpp never loads them, it was made for another model"
        )


def read_plan(path: StrPath, records: list[Record]) -> Plan:
    tensors = {record.name: record for record in records}
    choices: dict[str, Choice] = {}
    entries = _load(Path(path))
    for entry in entries:
        if mismatch := _mismatch(entry, tensors.get(entry.name)):
            raise InputError(f"{path}: was made for {mismatch}; make a plan with this model")
        if entry.name in choices:
            raise InputError(f"{path}: has a second entry for {entry.name!r}; remove one, or make the plan again")
        choice = _choice(entry, tensors[entry.name])
        if not choice:
            raise InputError(
                f'{path}: gives {entry.name!r} the impossible layout {entry.layout}; put "raw" in its place, or make'
                " the plan again"
            )
        choices[entry.name] = choice

    def follow_plan(tensor: Record, model: ModelFacts) -> Choice:
        return choices.get(tensor.name, Choice(None, "not in the plan"))

    return Plan(follow_plan, list(_warnings(entries, records)))
