"""Sums the findings of a verification up as its report."""

from __future__ import annotations

from collections.abc import Collection

from repack.formats.container.records import Record
from repack.planning.shares import count_weights
from repack.verification.coverage import count_coverage, describe, too_little_proved
from repack.verification.findings import Findings, TensorFindings
from repack.verification.options import VerifyOptions
from repack.verification.reports import Failure, TensorVerdict, Unchecked, Verification

_CHECKS = ("id", "source", "bytes", "health", "weights", "kernels", "coverage")


def _in_order(checks: Collection[str]) -> tuple[str, ...]:
    return tuple(check for check in _CHECKS if check in checks)


def _verdict(record: Record, found: TensorFindings) -> TensorVerdict:
    # A failure that names its place says the most, so it comes first.
    failures = sorted(found.failures.values(), key=lambda failure: failure.row is None)
    return TensorVerdict(
        name=record.name,
        ok=not failures,
        layout=record.layout_id,
        checks=_in_order(found.checks),
        failures=tuple(failures),
        buffer_type=found.buffer_type,
        took_planes=found.took_planes,
        type=record.type.name,
    )


def unopened(options: VerifyOptions, failure: Failure) -> Verification:
    """Report a container that is too damaged to open."""
    return Verification(ok=False, path=options.path, id=None, failures=(failure,), checks=(failure.check,))


def turned_away(findings: Findings) -> Verification:
    """Report a container that is not the one meant, so that none of its tensors was looked at."""
    return Verification(
        ok=False,
        path=findings.options.path,
        id=findings.id,
        failures=tuple(findings.failures),
        checks=_in_order({failure.check for failure in findings.failures}),
        weights_total=count_weights(findings.records),
        target=findings.target,
    )


def summarize(findings: Findings) -> Verification:
    chosen = [(record, findings.tensors[record.name]) for record in findings.records if record.name in findings.tensors]
    checks = findings.checks.union(*(found.checks for _, found in chosen))
    coverage, failures, ok = count_coverage(findings), list(findings.failures), not findings.has_failures
    if ok and findings.options.min_coverage is not None:  # a fault lowers the share too, and has another remedy
        checks.add("coverage")
        if shortfall := too_little_proved(coverage, findings, findings.options.min_coverage):
            failures.append(shortfall)
            ok = False
    return Verification(
        ok=ok,
        path=findings.options.path,
        id=findings.id,
        failures=tuple(failures),
        tensors=tuple(_verdict(record, found) for record, found in chosen if not found.why_unchecked),
        left_out=tuple(record.name for record in findings.records if record.name not in findings.tensors),
        checks=_in_order(checks),
        device=findings.devices[0] if findings.devices else None,
        devices=tuple(findings.devices),
        gpu_tested=bool(findings.devices) and all(info.type == "gpu" for info in findings.devices),
        dot_product=findings.dot_product,
        kernels=tuple(findings.kernels),
        bytes_checked=findings.bytes_checked,
        bytes_total=findings.bytes_total,
        weights_checked=coverage.proved,
        fit=findings.fit,
        warnings=tuple(findings.warnings),
        weights_total=coverage.total,
        weights_raw=coverage.raw,
        weights_left_out=coverage.left_out,
        conclusion=describe(coverage, findings) if ok else None,
        not_checked=tuple(
            Unchecked(record.name, found.why_unchecked) for record, found in chosen if found.why_unchecked
        ),
        sensitivity=findings.sensitivity if ok else None,
        target=findings.target,
        loading=findings.loading,
        calls=findings.calls,
        faults=tuple(findings.faults),
        overflows=tuple(findings.overflows),
    )
