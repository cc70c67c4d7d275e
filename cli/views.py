"""Results as lines of text for people."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence

import repack
from repack.cli.console import printable
from repack.formats.messages import for_command_line

_MOST_FAILURES = 20
_MOST_NAMES = 3
_MOST_LOG_LINES = 5


def size(nbytes: int) -> str:
    for unit, scale, decimals in (("GB", 1e9, 2), ("MB", 1e6, 1), ("kB", 1e3, 1)):
        if nbytes >= scale:
            return f"{nbytes / scale:.{decimals}f} {unit}"
    return f"{nbytes} B"


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def _shape(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape))


def _table(heads: Sequence[str], rows: Iterable[Sequence[object]], right: Container[str]) -> Iterator[str]:
    """The columns whose heads are in `right` are aligned to the right."""
    lines = [list(heads), *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = [
            cell.rjust(width) if head in right else cell.ljust(width)
            for head, cell, width in zip(heads, line, widths, strict=True)
        ]
        yield "  ".join(cells).rstrip()


def _stored_bytes(tensor: repack.TensorSummary) -> int:
    return sum(plane.nbytes for plane in tensor.planes)


def _tensors(container: repack.Inspection) -> Iterator[str]:
    rows = (
        (tensor.name, tensor.type, _shape(tensor.shape), tensor.layout, size(_stored_bytes(tensor)), tensor.reason)
        for tensor in container.tensors
    )
    yield from _table(["tensor", "type", "shape", "layout", "size", "why"], rows, right={"size"})
    yield ""


def _summary_row(layout: str, tensors: list[repack.TensorSummary], why_raw: str = "") -> Sequence[object]:
    source_bytes = sum(tensor.source_bytes for tensor in tensors)
    stored_bytes = sum(_stored_bytes(tensor) for tensor in tensors)
    return layout, len(tensors), size(source_bytes), size(stored_bytes), why_raw


def _summary(container: repack.Inspection) -> Iterator[str]:
    by_layout = defaultdict(list)
    raw_by_reason = defaultdict(list)
    for tensor in container.tensors:
        if tensor.layout == "raw":
            raw_by_reason[tensor.reason].append(tensor)
        else:
            by_layout[tensor.layout].append(tensor)
    rows = [
        *(_summary_row(layout, by_layout[layout]) for layout in sorted(by_layout)),
        *(_summary_row("raw", raw_by_reason[reason], reason) for reason in sorted(raw_by_reason)),
        ("total", len(container.tensors), size(container.source_bytes), size(container.container_bytes), ""),
    ]
    yield from _table(["layout", "tensors", "in", "out", "why raw"], rows, right={"tensors", "in", "out"})
    yield ""
    yield f"on the device: {size(container.device_bytes)}, largest plane {size(container.largest_plane_bytes)}"


def _notes(notes: Iterable[str]) -> Iterator[str]:
    return (f"note: {for_command_line(note)}" for note in notes)


def inspection(container: repack.Inspection) -> Iterator[str]:
    yield from _tensors(container)
    yield from _summary(container)
    yield from _notes(container.notes)
    if container.id:
        yield f"{container.path}: format {container.format_version}, target {container.target}, id {container.id}"
    else:
        yield f"{container.path} is a GGUF; this is what target {container.target} would make of it"


def conversion(result: repack.Conversion) -> Iterator[str]:
    if result.output_bytes is None:
        yield from _tensors(result.container)
    yield from _summary(result.container)
    yield f"read by: {for_command_line(result.read_by)}"
    yield from _notes(result.notes)
    if result.output_bytes is None:
        yield f"would write {result.output}: {result.container.container_bytes} bytes, uncompressed"
        return
    if result.verification:
        yield from ("", *verification(result.verification), "")
    verb = "wrote" if result.ok else "kept the failed container as"
    yield f"{verb} {result.output} ({size(result.output_bytes)}), id {result.container.id}"


def restoration(result: repack.Restoration) -> Iterator[str]:
    yield from (f"wrote {path}" for path in result.outputs)
    yield f"{size(result.nbytes)}, identical to the source by its recorded digests"


def _device(info: repack.DeviceInfo, label: str = "device:") -> str:
    return f"{label:8} {info.name} ({info.type.upper()}, {info.api}), platform {info.platform}, driver {info.driver}"


def _place(failure: repack.Failure) -> str:
    column = "" if failure.column is None else f", column {failure.column}"
    values = f"expected {failure.expected:.9g}, got {failure.actual:.9g}"
    return f"expert {failure.expert}, row {failure.row}{column}: {values}"


def describe_failure(failure: repack.Failure) -> str:
    text = f"[{failure.check}] {for_command_line(failure.message)}"
    if failure.row is not None:
        text += f": {_place(failure)}"
    if failure.kernel and failure.check != "driver":  # whose message names it
        text += f" (kernel {failure.kernel})"
    return text


def _failure(subject: str, failure: repack.Failure) -> str:
    return f"FAILED {subject}{describe_failure(failure)}"


def _advice_on_faults(report: repack.Verification) -> str:
    wrong_types = list(dict.fromkeys(kind for fault in report.faults for kind in fault.types))
    advice = "The file is sound, and the runtime is wrong"
    if {tensor.type for tensor in report.tensors} - set(wrong_types):
        advice += f" only for {', '.join(wrong_types)}"
    if any(fault.saved for fault in report.faults):
        return f"{advice}. Send what was saved to its authors."
    return f"{advice}. For a report to its authors, --save-failure DIR writes the smallest GGUF that still fails."


def _advice(report: repack.Verification, failures: list[repack.Failure], portable: bool) -> str:
    checks = {failure.check for failure in failures}
    if checks & {"id", "source"}:
        return "Check that these are the files you meant, or convert the model again."
    if "bytes" in checks and report.id is None:  # it did not open, and the failure says what to do
        return "Nothing else was checked."
    if "bytes" in checks:
        advice = "The container is damaged: fetch or convert it again."
        in_a_tensor = any(failure.check == "bytes" for tensor in report.tensors for failure in tensor.failures)
        if in_a_tensor and "source" not in report.checks:
            advice += " With --source MODEL.gguf, verify names the first wrong weight."
        return advice
    if "health" in checks:
        advice = "The model is damaged: fetch the GGUF again, and check it against its publisher's checksum"
        return advice + (", then convert it again." if report.id else ".")
    if "coverage" in checks:
        return "All that was checked is right, but too little of the model was proved on a device."
    if report.faults:
        return _advice_on_faults(report)
    remedy = "try another driver" if portable else "try --portable to narrow it down, or another driver"
    return f"If --checksums-only passes, the container is right and the wrong values arise on the device: {remedy}."


def _some_tensors(names: Sequence[str]) -> str:
    more = ", ..." if len(names) > _MOST_NAMES else ""
    return f"{_count(len(names), 'tensor')} ({', '.join(names[:_MOST_NAMES])}{more})"


def _fault(fault: repack.Fault) -> Iterator[str]:
    example = fault.example
    yield f"FAILED: {fault.description}"
    untried = f"; {len(fault.suspects):,} more of their kinds did not meet all those calls" if fault.suspects else ""
    yield f"  tensors: {_some_tensors(fault.tensors)}{untried}"
    if example.extent:
        yield f"  extent:  {example.extent.description}"
    yield f"  example: {fault.tensors[0]}: {example.message if example.row is None else _place(example)}"
    yield f"  remedy:  {fault.remedy}"
    if fault.saved:
        yield f"  saved:   {fault.saved}, and its command in {fault.saved.with_suffix('.txt').name}"


def _coverage(report: repack.Verification) -> Iterator[str]:
    if not report.calls and (report.tensors or report.ok):
        covered = f"{_count(len(report.tensors), 'tensor')}, {size(report.bytes_checked)} of {size(report.bytes_total)}"
        if report.weights_checked:
            covered += f", {report.weights_checked:,} of {report.weights_total:,} weights on the device"
        yield f"checked: {', '.join(report.checks)}; {covered}"
    if as_stored := sum(tensor.took_planes for tensor in report.tensors):
        rest = len(report.tensors) - as_stored
        yield f"planes:  the backend took {_count(as_stored, 'tensor')} as stored, and {rest} as GGUF blocks"
    if report.left_out and not report.calls:
        yield f"left out: {_some_tensors(report.left_out)}"
    by_reason = defaultdict(list)
    for tensor in report.not_checked:
        by_reason[tensor.reason].append(tensor.name)
    by_reason.pop("a vector", None)  # every model has them, and the verdict gives their share
    for reason, names in by_reason.items():
        yield f"not checked: {_some_tensors(names)}: {reason}"


def _loading(loading: repack.Loading) -> Iterator[str]:
    total = loading.mapped_bytes + loading.uploaded_bytes + loading.rebuilt_bytes + loading.unmappable_bytes

    def share(nbytes: int) -> str:
        return f"{nbytes / total:.1%} ({size(nbytes)})" if nbytes else "nothing"

    parts = [f"maps {share(loading.mapped_bytes)}"]
    if loading.uploaded_bytes:
        parts.append(f"uploads {share(loading.uploaded_bytes)}")
    if loading.unmappable_bytes:
        parts.append(f"converts {share(loading.unmappable_bytes)} to a form that no container can hold")
    yield f"load:    under `repack run` this build {', '.join(parts)} and rebuilds {share(loading.rebuilt_bytes)}"
    if loading.remedy:
        yield f"         to mend that: {for_command_line(loading.remedy)}"


def verification(report: repack.Verification, portable: bool = False) -> Iterator[str]:
    yield from map(_device, report.devices)
    if report.dot_product:
        yield f"kernels: {len(report.kernels)} run; integer dot product: {report.dot_product}"
    yield from _coverage(report)
    if report.loading:
        yield from _loading(report.loading)
    failures = [("", failure) for failure in report.failures]
    if report.faults:
        for fault in report.faults:
            yield from _fault(fault)
    else:
        failures += [(f"{tensor.name} ", failure) for tensor in report.tensors for failure in tensor.failures]
    for subject, failure in failures[:_MOST_FAILURES]:
        yield _failure(subject, failure)
    if len(failures) > _MOST_FAILURES:
        yield f"... and {len(failures) - _MOST_FAILURES} more; --json lists them all"
    if report.conclusion:
        yield f"OK: {report.path}. {for_command_line(report.conclusion)}"
        if report.calls:
            yield report.calls.description
    else:
        yield f"FAILED: {report.path}. {_advice(report, [failure for _, failure in failures], portable)}"
    caveats = [for_command_line(caveat) for caveat in report.caveats]
    yield from [" ".join(caveats)] if report.calls and caveats else caveats


def _selftest_verdict(report: repack.SelfTest) -> str:
    results = Counter(verdict.result for verdict in report.layouts)
    unchecked = f"; {results['not checked']} were not checked" if results["not checked"] else ""
    if report.ok:
        return f"OK: {_count(results['passed'], 'layout')} passed with every kernel{unchecked}."
    failed = f"{results['failed']} of {_count(len(report.layouts), 'layout')}{unchecked}"
    return f"FAILED: {failed}. On this driver, use only the kernels that are listed as safe."


def selftest(report: repack.SelfTest) -> Iterator[str]:
    yield _device(report.device)
    for verdict in report.layouts:
        for failure in verdict.failures:
            first, *log = _failure(f"{verdict.layout} ", failure).split("\n")
            yield from (first, *(f"  | {line}" for line in log[-_MOST_LOG_LINES:]))
    yield ""
    rows = ((verdict.layout, verdict.result, ", ".join(verdict.safe_kernels) or "none") for verdict in report.layouts)
    yield from _table(["layout", "result", "safe kernels"], rows, right=())
    yield ""
    yield _selftest_verdict(report)
    yield from report.caveats


def device_list(found: repack.DeviceList) -> Iterator[str]:
    rows = []
    for index, info in enumerate(found.devices):
        memory = size(info.memory) if info.memory else "?"
        kind = "unusable" if info.unusable else info.type
        rows.append((index, info.api, kind, info.name, info.platform, info.driver, memory, size(info.max_buffer)))
    heads = ["#", "api", "type", "device", "platform", "driver", "memory", "largest buffer"]
    return _table(heads, rows, right={"#", "memory", "largest buffer"})


def _ms(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e3:.4f}"


def _own_cells(timing: repack.Timing) -> list[object]:
    speeds = [_ms(timing.seconds), f"{timing.gb_per_second:.1f}", f"{timing.share_of_copy:.0%}"]
    calls = [_ms(timing.call_seconds), _ms(timing.numpy_call_seconds)]
    return [timing.layout, _shape(timing.shape), timing.tokens, timing.kernel, *speeds, *calls]


def _runtime_cells(timing: repack.Timing) -> list[object]:
    if timing.runtime_seconds is None:
        return ["declined", "", ""]
    ratio = timing.seconds / timing.runtime_seconds
    return [timing.runtime_buffer_type, _ms(timing.runtime_seconds), f"{ratio:.2f}"]


def benchmark(result: repack.Benchmark) -> Iterator[str]:
    yield _device(result.device)
    if result.runtime_device:
        yield _device(result.runtime_device, label="runtime:")
    yield f"copy:    {result.copy_gb_per_second:.1f} GB/s, read plus written; integer dot product: {result.dot_product}"
    yield ""
    heads = ["layout", "shape", "tokens", "kernel", "ms", "GB/s", "of copy", "call ms", "NumPy ms"]
    rows = [_own_cells(timing) for timing in result.timings]
    if result.runtime_device:
        heads += ["runtime", "its ms", "ms / its ms"]
        rows = [row + _runtime_cells(timing) for row, timing in zip(rows, result.timings, strict=True)]
    yield from _table(heads, rows, right=set(heads) - {"layout", "shape", "kernel", "runtime"})
    yield from (_failure("", failure) for failure in result.failures)
