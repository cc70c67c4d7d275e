"""The check `health`: the model itself has no holes, and no numbers that are not finite."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from repack.execution.progress import Meter, Progress
from repack.formats.container.records import Record
from repack.formats.errors import UsageError
from repack.formats.messages import option
from repack.storage.health import Damage, Hole, read_and_diagnose
from repack.storage.source import Source
from repack.verification.findings import Findings, TensorFindings
from repack.verification.options import VerifyOptions
from repack.verification.reports import Failure


def add_damage(findings: Findings, damage: Iterable[Damage]) -> None:
    for one in damage:
        for span in (span for span in one.spans if span.record.name in findings.tensors):
            its_part = Hole([span]) if isinstance(one, Hole) else one
            findings.tensors[span.record.name].add([Failure("health", "in the source, " + its_part.describe())])


def check_plain_gguf(
    model: Source, options: VerifyOptions, chosen: Sequence[Record], progress: Progress | None
) -> Findings:
    """Check a GGUF's health. It has no digests, so that is all that the host can check."""
    if options.source or options.expect:
        argument = option("source" if options.source else "expect")
        raise UsageError(f"{options.path}: is a plain GGUF, and " + argument + " is about a container; drop it")
    findings = Findings(
        options,
        model.header,
        model.records,
        bytes_total=sum(record.nbytes for record in model.records),
        bytes_checked=sum(record.nbytes for record in chosen),
        tensors={record.name: TensorFindings(checks={"health"}) for record in chosen},
        checks={"health"},
    )
    add_damage(findings, read_and_diagnose(chosen, model, Meter(progress, "verifying", findings.bytes_checked)))
    return findings
