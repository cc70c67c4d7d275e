"""What the preloaded library found in a program's run. It leaves a file for each process that computed."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from repack.storage.files import StrPath


@dataclass(frozen=True)
class NodeFault:
    """The first of some nodes that failed with one cause, operation, backend and types."""

    cause: str
    node: str
    operation: str
    backend: str
    weights: str | None
    types: str
    shapes: str
    detail: str
    error: float | None
    count: int
    least_tokens: int
    most_tokens: int
    remedy: str | None
    saved: str | None


@dataclass(frozen=True)
class OperationCount:
    """The nodes of one operation on one backend."""

    backend: str
    operation: str
    right: int
    wrong: int
    not_checked: int
    closest: float


@dataclass(frozen=True)
class RunCheck:
    ok: bool
    verdict: Sequence[str]
    faults: Sequence[NodeFault]
    operations: Sequence[OperationCount]
    graphs: int
    checked_graphs: int
    diverged_graphs: int
    groups: int


def _together(counts: Sequence[OperationCount]) -> OperationCount:
    return OperationCount(
        counts[0].backend,
        counts[0].operation,
        right=sum(count.right for count in counts),
        wrong=sum(count.wrong for count in counts),
        not_checked=sum(count.not_checked for count in counts),
        closest=max(count.closest for count in counts),
    )


def _operations(processes: Sequence[Any]) -> list[OperationCount]:
    alike: dict[tuple[str, str], list[OperationCount]] = {}
    for process in processes:
        for fields in process["operations"]:
            alike.setdefault((fields["backend"], fields["operation"]), []).append(OperationCount(**fields))
    return [_together(counts) for counts in alike.values()]


def read_run_check(results: StrPath) -> RunCheck:
    """Read what the processes of a checked run have left in the folder `results`."""
    # A node's name may be any bytes, or cut off within a character.
    processes = [json.loads(file.read_text("utf-8", "replace")) for file in sorted(Path(results).glob("*.json"))]
    processes.sort(key=lambda process: bool(process["faults"]))  # so that the last line tells of any fault
    faults = [NodeFault(**fields) for process in processes for fields in process["faults"]]
    operations = _operations(processes)
    totals = {
        name: sum(process[name] for process in processes)
        for name in ("graphs", "checked_graphs", "diverged_graphs", "groups")
    }
    has_judged = totals["groups"] > 0 or any(count.right for count in operations)
    verdict = [line for process in processes for line in process["verdict"].rstrip("\n").split("\n")]
    return RunCheck(has_judged and not faults, verdict, faults, operations, **totals)
