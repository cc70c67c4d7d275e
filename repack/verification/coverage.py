"""How much of a model a verification proved on a device, and the check `coverage`: whether that is enough."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction

from repack.formats.messages import joined, option
from repack.planning.planner import OVERRIDDEN
from repack.planning.shares import count_weights, percent, readable_by_target, readable_weights
from repack.planning.targets import is_for_llama_cpp
from repack.verification.findings import Findings
from repack.verification.reports import Failure


@dataclass(frozen=True)
class Coverage:
    """Counts of weights."""

    total: int
    proved: int
    raw: int  # in the raw tensors that repack's kernels do not read
    left_out: int

    def is_enough(self, weights: int, minimum: float) -> bool:
        share = Fraction(100 * weights, self.total) if self.total else 0
        return share >= Fraction(str(minimum))  # by its decimals: the float nearest to 99.9 is a little more


def _in_a_runtime(findings: Findings) -> bool:
    return findings.options.on.runtime is not None


def count_coverage(findings: Findings) -> Coverage:
    chosen = [record for record in findings.records if record.name in findings.tensors]
    raw = [record for record in chosen if not record.layout and "weights" not in findings.tensors[record.name].checks]
    return Coverage(
        total=count_weights(findings.records),
        proved=sum(tensor.weights_checked for tensor in findings.tensors.values()),
        raw=0 if _in_a_runtime(findings) else count_weights(raw),
        left_out=count_weights(findings.records) - count_weights(chosen),
    )


def _describe_proved(coverage: Coverage, findings: Findings) -> str:
    if findings.calls:
        right = "multiplied right by " + " and ".join(findings.calls.backends)
    else:
        right = "proved right on this device" if len(findings.devices) == 1 else "proved right on these devices"
    if coverage.proved == coverage.total:
        return f"Every weight (100%) is {right}."
    if coverage.proved:
        return f"{percent(coverage.proved, coverage.total)} of the weights are {right}."
    return "0% of the weights are proved on a device."


def _what_a_runtime_left(findings: Findings) -> str:
    chosen = [(record, findings.tensors[record.name]) for record in findings.records if record.name in findings.tensors]
    left = [record for record, found in chosen if found.weights_checked < record.weights]
    matrices = [findings.tensors[record.name] for record in left if len(record.shape) > 1]
    if any(found.why_unchecked for found in matrices):
        return "were not checked"
    return "are vectors or rows of zeros" if matrices else "are vectors"


def _describe_rest(coverage: Coverage, findings: Findings) -> str:
    others = coverage.total - coverage.proved - coverage.raw - coverage.left_out
    shares = [
        (others, _what_a_runtime_left(findings) if _in_a_runtime(findings) else "are stored in layouts and intact"),
        (coverage.raw, "are stored unchanged (raw) and intact"),
        (
            coverage.left_out,
            "were left out by " + joined(" and ", findings.options.narrowing) + " and not checked at all",
        ),
    ]
    shares = [(count, words) for count, words in shares if count]
    if len(shares) == 1:
        return ("The rest " if coverage.proved else "All of them ") + shares[0][1] + "."
    return joined("; ", (f"{percent(count, coverage.total)} " + words for count, words in shares)) + "."


def describe(coverage: Coverage, findings: Findings) -> str:
    """Say what became of every weight, in a verification that passed."""
    if not coverage.total:
        return "The model has no weights."
    sentences = [_describe_proved(coverage, findings)]
    rest = [_describe_rest(coverage, findings)] if coverage.proved < coverage.total else []
    what_could_pass = [findings.what_could_pass] if findings.what_could_pass else []
    # After "not checked at all", it would seem to speak of those weights too.
    sentences += [*what_could_pass, *rest] if coverage.left_out else [*rest, *what_could_pass]
    return joined(" ", sentences)


def _remedy_for_a_runtime(coverage: Coverage, findings: Findings, minimum: float) -> str:
    if coverage.is_enough(coverage.proved + coverage.left_out, minimum):
        return "drop " + joined(" and ", findings.options.narrowing)
    return "lower it, or use a backend that takes the tensors that were not checked"


def _remedy_for_own_kernels(coverage: Coverage, findings: Findings, minimum: float) -> str:
    total, records, target = coverage.total, findings.records, findings.target or ""
    if not total:
        return "the model has no weights, so drop " + option("min_coverage")
    narrowing = findings.options.narrowing
    widening = "drop " + joined(" and ", narrowing)
    readable = readable_weights(records, target)
    if narrowing and coverage.is_enough(readable, minimum):
        return widening + f" to prove {percent(readable, total)}"
    if is_for_llama_cpp(target):
        cause = f"repack's kernels run only on the {percent(readable, total)} that llama.cpp wants in a layout"
        return cause + ", so prove llama.cpp's own with " + option("runtime") + ", or lower " + option("min_coverage")

    by_target = readable_by_target(findings.header, records, target)
    sufficient = [
        option("target", name) + f" ({percent(weights, total)})"
        for name, weights in by_target.items()
        if coverage.is_enough(weights, minimum)
    ]
    if not sufficient:
        best = max(by_target, key=lambda name: by_target[name])
        limit = f"this container allows {percent(readable, total)}"
        if by_target[best] > readable:
            limit += ", and " + option("target", best) + f" {percent(by_target[best], total)}"
        advice = "lower " + option("min_coverage") + ", or use a quantisation of which more is converted"
        return "no target for repack's kernels converts that much of this model (" + limit + "), so " + advice

    remedy: str = "convert it again with " + joined(" or ", sufficient)
    if any(record.reason == OVERRIDDEN for record in records):
        remedy += ", without " + option("layouts", flag="--layout")
    if narrowing:
        remedy += ", and " + widening
    return remedy


def too_little_proved(coverage: Coverage, findings: Findings, minimum: float) -> Failure | None:
    if coverage.is_enough(coverage.proved, minimum):
        return None
    remedy = _remedy_for_a_runtime if _in_a_runtime(findings) else _remedy_for_own_kernels
    shortfall = f"{percent(coverage.proved, coverage.total)} of the weights were proved on a device, and "
    asked = option("min_coverage") + f" asks for {str(minimum).removesuffix('.0')}%; "
    return Failure("coverage", shortfall + asked + remedy(coverage, findings, minimum))
