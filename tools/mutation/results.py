"""What became of each mutant, kept as a file with a JSON object on each line. Such files can be concatenated."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

from mutation.mutants import Mutant


@dataclass(frozen=True)
class Setup:
    """All that decides a mutant's fate, beside the mutant."""

    seed: int = 0  # also of the containers and the workload
    device: str | None = None
    as_gpu: bool = False
    emulates_tensor_cores: bool = False
    verify: str = "full"  # or "quick" or "checksums-only"
    only_tensor: str | None = None  # of the container's tensors; much quicker, and much narrower

    def id_of(self, mutant: Mutant) -> str:
        return hashlib.sha256(repr((self, mutant)).encode()).hexdigest()[:10]


class Status(str, Enum):
    RIGHT = "right"
    WRONG = "wrong"
    CRASHED = "crashed"  # or the driver reported an error
    HUNG = "hung"
    NOT_COMPILED = "not compiled"
    NOT_RUN = "not run"


FAULTY = (Status.WRONG, Status.CRASHED, Status.HUNG)


class Outcome(NamedTuple):
    """Of the workload, or of verify."""

    status: Status
    detail: str = ""


@dataclass(frozen=True)
class Result:
    setup: Setup
    mutant: Mutant
    workload: Outcome
    verify: Outcome
    seconds: float

    @property
    def id(self) -> str:
        return self.setup.id_of(self.mutant)

    @property
    def counts(self) -> bool:
        return self.workload.status in FAULTY

    @property
    def survived(self) -> bool:
        return self.counts and self.verify.status is Status.RIGHT


def append(path: Path, result: Result) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps({"id": result.id, **dataclasses.asdict(result)}) + "\n")


def _result(fields: dict[str, Any]) -> Result:
    workload, verify = (Outcome(Status(status), detail) for status, detail in (fields["workload"], fields["verify"]))
    return Result(Setup(**fields["setup"]), Mutant(**fields["mutant"]), workload, verify, fields["seconds"])


def read(paths: Iterable[Path]) -> dict[str, Result]:
    """By id. A mutant's last result stands."""
    lines = [line for path in paths if path.exists() for line in path.read_text("utf-8").splitlines()]
    return {result.id: result for result in map(_result, map(json.loads, lines))}
