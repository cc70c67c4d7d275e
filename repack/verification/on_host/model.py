"""Leads `verify` through a model with a runtime's kernels."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence

from repack.execution.progress import Meter, Progress
from repack.execution.workplace import Workplace
from repack.formats.container.records import Record
from repack.formats.errors import DamagedError, NoDeviceError, UsageError
from repack.formats.messages import invocation, message_of, option
from repack.kernels.ggml.device import DeclinedError, GgmlDevice
from repack.planning.loading import count_loading
from repack.planning.shares import Loading
from repack.planning.wishes import Wishes
from repack.storage.source import Source
from repack.verification.findings import Findings
from repack.verification.on_host.checker import BATCHES
from repack.verification.on_host.design import OutOfRangeError
from repack.verification.on_host.ggml_examiner import Examined, GgmlExaminer, kind_of
from repack.verification.on_host.model_file import ModelFile, open_model_file
from repack.verification.on_host.precision import F16, F32
from repack.verification.on_host.wording import describe_sensitivity
from repack.verification.options import VerifyOptions
from repack.verification.reports import Failure, Sensitivity, Verification
from repack.verification.selection import chosen_records
from repack.verification.stored.container import StoredChecks
from repack.verification.stored.health import check_plain_gguf
from repack.verification.summary import summarize, turned_away, unopened


def _refuse_options_for_containers(options: VerifyOptions) -> None:
    if options.source or options.expect:
        argument = option("source" if options.source else "expect")
        raise UsageError(f"{options.path}: is a plain GGUF, and " + argument + " is about a container; drop it")


def _worst(sensitivities: Sequence[Sensitivity]) -> Sensitivity:
    return Sensitivity(
        precision=F16.name if any(one.precision == F16.name for one in sensitivities) else F32.name,
        unseen_error=max(one.unseen_error for one in sensitivities),
        unseen_error_at_other_batches=max(one.unseen_error_at_other_batches for one in sensitivities),
        weights_unresolved=sum(one.weights_unresolved for one in sensitivities),
    )


def _add_tensor(findings: Findings, record: Record, examined: Examined) -> None:
    found = findings.tensors[record.name]
    found.checks.update(examined.checks)
    found.add(examined.failures)
    found.buffer_type, found.took_planes = examined.buffer_type, examined.took_planes
    found.weights_checked = 0 if examined.failures else record.weights


def _nothing_checked(findings: Findings, device: GgmlDevice) -> NoDeviceError:
    reasons = dict.fromkeys(filter(None, (found.why_unchecked for found in findings.tensors.values())))
    problem = f"no chosen tensor could be checked on {device.info.name} ({'; '.join(reasons) or 'the model has none'})"
    remedy = "choose other " + option("tensors", flag="--tensor") + " or another " + option("device")
    return NoDeviceError(f"{findings.options.path}: {problem}; " + remedy)


def _multiply_all(
    findings: Findings, model: ModelFile, chosen: Sequence[Record], device: GgmlDevice, progress: Progress | None
) -> None:
    examiner, examined, reasons = GgmlExaminer(device), {}, model.why_unchecked()
    wanted = [record for record in chosen if record.name not in reasons]
    meter = Meter(progress, "multiplying", sum(record.nbytes for record in wanted))
    for seed, record in enumerate(wanted):
        try:
            examined[record] = examiner.examine(model.spec(record), model.read(record), kind_of(record), seed)
            _add_tensor(findings, record, examined[record])
        except (DeclinedError, OutOfRangeError) as error:
            reasons[record.name] = str(error)
        meter.advance(record.nbytes)
    for name, found in findings.tensors.items():
        found.why_unchecked = reasons.get(name)
    if not examined:
        raise _nothing_checked(findings, device)

    findings.devices, findings.kernels = [device.info], list(examiner.labels_run)
    findings.warnings += examiner.warnings
    findings.sensitivity = _worst([found.sensitivity for found in examined.values()])
    batches = set(BATCHES).intersection(*(found.batches for found in examined.values()))
    has_codes = any(record.type.is_described for record in examined)
    findings.what_could_pass = describe_sensitivity(findings.sensitivity, batches, has_codes)


def _loading(model: ModelFile, device: GgmlDevice, options: VerifyOptions) -> Loading:
    loading = count_loading(model.records, Wishes(device, model.header, model.records))
    if not loading.rebuilt_bytes:
        return loading
    path, on = options.path, options.on
    stem = path.name.removesuffix(".zst").removesuffix(".rpk")
    arguments = {"output": str(path.with_name(f"{stem}-here.rpk")), "runtime": on.runtime, "device": on.device}
    return dataclasses.replace(loading, remedy=invocation("convert", str(path), **arguments))


def verify_in_runtime(options: VerifyOptions, progress: Progress | None) -> Verification:
    """Verify a model with a runtime. The host checks the file first, so the runtime is never blamed for damage."""
    with contextlib.ExitStack() as cleanup:
        try:
            model = cleanup.enter_context(open_model_file(options.path))
        except DamagedError as error:
            return unopened(options, Failure("bytes", message_of(error)))
        chosen = chosen_records(model.records, options, kind_of)
        device = cleanup.enter_context(Workplace(options.on)).ggml()
        if isinstance(model.file, Source):
            _refuse_options_for_containers(options)
            findings = check_plain_gguf(model.file, options, chosen, progress)
        else:
            stored = StoredChecks(model.file, options, chosen)
            findings = stored.findings
            if findings.failures:
                return turned_away(findings)
            stored.check_on_host(progress)
            findings.loading = _loading(model, device, options)
        if not findings.has_failures:
            _multiply_all(findings, model, chosen, device, progress)
    return summarize(findings)
