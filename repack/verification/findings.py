"""What a verification has found so far. Its checks add to this, and summary.py makes the report of it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from repack.formats.container.records import Record
from repack.formats.gguf.header import Header
from repack.kernels.device import DeviceInfo
from repack.planning.shares import Loading
from repack.storage.health import Signs
from repack.verification.options import VerifyOptions
from repack.verification.reports import Calls, Failure, Fault, Fit, Overflow, Sensitivity


class ProofResult(NamedTuple):
    """What a job has found that tries kernels on generated weights."""

    failure: Failure | None = None
    warnings: tuple[str, ...] = ()
    was_declined: bool = False  # by a runtime or a compiler, so that nothing was tried
    kernels: tuple[str, ...] = ()  # the labels of those that its worker has run so far


@dataclass
class TensorFindings:
    checks: set[str] = field(default_factory=set)  # those that ran
    failures: dict[str, Failure] = field(default_factory=dict)  # the first of each check
    signs: list[Signs] = field(default_factory=list)  # of its health
    weights_checked: int = 0  # on a device
    buffer_type: str | None = None  # where a runtime put it
    took_planes: bool = False
    why_unchecked: str | None = None  # if a runtime did not multiply it

    def add(self, failures: Iterable[Failure | None]) -> None:
        for failure in filter(None, failures):
            self.failures.setdefault(failure.check, failure)


@dataclass
class Findings:
    options: VerifyOptions
    header: Header
    records: list[Record]  # all that the model has
    bytes_total: int
    bytes_checked: int = 0
    id: str | None = None  # these two are a container's
    target: str | None = None
    tensors: dict[str, TensorFindings] = field(default_factory=dict)  # the chosen ones, by name
    failures: list[Failure] = field(default_factory=list)  # of the file as a whole
    checks: set[str] = field(default_factory=set)  # that ran on the file as a whole
    warnings: list[str] = field(default_factory=list)
    devices: list[DeviceInfo] = field(default_factory=list)  # on which kernels ran
    kernels: list[str] = field(default_factory=list)
    dot_product: str | None = None
    fit: Fit | None = None
    loading: Loading | None = None
    calls: Calls | None = None
    faults: list[Fault] = field(default_factory=list)
    overflows: list[Overflow] = field(default_factory=list)
    sensitivity: Sensitivity | None = None
    what_could_pass: str | None = None  # the sensitivity, in words

    @property
    def has_failures(self) -> bool:
        return bool(self.failures) or any(tensor.failures for tensor in self.tensors.values())
