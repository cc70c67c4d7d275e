"""Leads `verify` through a model with a runtime's kernels."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Hashable, Sequence
from functools import partial
from pathlib import Path

from repack.execution.progress import Meter, Progress
from repack.execution.threads import in_order
from repack.execution.workplace import Workplace
from repack.formats.container.records import Record
from repack.formats.errors import DamagedError, DriverError, NoDeviceError, OutputError
from repack.formats.messages import invocation, message_of, option
from repack.kernels.ggml.calls import Where
from repack.kernels.ggml.device import DeclinedError, GgmlDevice
from repack.planning.loading import count_loading
from repack.planning.shares import Loading
from repack.planning.wishes import Wishes
from repack.storage.source import Source
from repack.verification.findings import Findings
from repack.verification.on_host.checker import worst_sensitivity
from repack.verification.on_host.design import OutOfRangeError
from repack.verification.on_host.faults import causes_of, describe_cause, way_around
from repack.verification.on_host.ggml_examiner import Examined, GgmlExaminer, Specimen, kind_of, prepare_specimen
from repack.verification.on_host.model_file import ModelFile, open_model_file
from repack.verification.on_host.routes import Symptom
from repack.verification.on_host.saving import save_failure
from repack.verification.on_host.verdict import calls_made, overflow_warnings, what_would_show
from repack.verification.options import VerifyOptions
from repack.verification.reports import Failure, Verification
from repack.verification.selection import chosen_records
from repack.verification.stored.container import StoredChecks
from repack.verification.stored.health import check_plain_gguf
from repack.verification.summary import summarize, turned_away, unopened


def _kind_of_record(model: ModelFile, record: Record) -> Hashable:
    spec = model.specs.get(record.name)
    return kind_of(spec) if spec else (record.type, record.shape)


class _ModelRun:
    """Multiplies the chosen tensors, and adds what that shows to the findings."""

    def __init__(self, findings: Findings, model: ModelFile, device: GgmlDevice) -> None:
        self._findings, self._options, self._model, self._device = findings, findings.options, model, device
        self._examiner = GgmlExaminer(device, self._options.tokens, diagnoses=True)
        self._examined: dict[str, Examined] = {}

    def run(self, chosen: Sequence[Record], progress: Progress | None) -> None:
        try:
            self._multiply_all(chosen, progress)
        except DriverError as error:
            if symptom := self._examiner.fatal_symptom:
                report = message_of(error)
                error.args = (report + self._advice_after(symptom, report),)
            raise
        self._sum_up()

    def _advice_after(self, symptom: Symptom, report: str) -> str:
        specs, advice = self._model.specs, ""
        of_its_kind = [name for name, spec in specs.items() if kind_of(spec) == kind_of(symptom.spec)]
        if remedy := way_around(symptom.route, of_its_kind, specs, most_tokens=symptom.tokens):
            advice += f"\nTo avoid that kernel, {remedy}."
        if saved := self._save(symptom, report):
            advice += f"\nThe smallest GGUF that still fails is {saved}, with its command beside it."
        return advice

    def _prepare(self, numbered: tuple[int, Record]) -> Specimen | str:
        """Return the tensor ready for the examiner, or why it cannot be checked."""
        seed, record = numbered
        try:
            specimen = prepare_specimen(self._model.specs[record.name], self._model.read(record), seed)
        except OutOfRangeError as error:
            return str(error)
        return specimen if specimen.design.weights_shown else "its weights are all zero, which proves nothing"

    def _multiply_all(self, chosen: Sequence[Record], progress: Progress | None) -> None:
        for record in chosen:
            self._findings.tensors[record.name].why_unchecked = self._model.why_unchecked(record)
        wanted = [record for record in chosen if not self._findings.tensors[record.name].why_unchecked]
        meter = Meter(progress, "multiplying", sum(record.nbytes for record in wanted))
        # The host works on the next tensor while the runtime has this one.
        with contextlib.closing(in_order(self._prepare, enumerate(wanted), workers=1, ahead=1)) as specimens:
            for record, specimen in zip(wanted, specimens, strict=True):
                why_unchecked = specimen if isinstance(specimen, str) else self._examine(specimen)
                self._findings.tensors[record.name].why_unchecked = why_unchecked
                meter.advance(record.nbytes)

    def _examine(self, specimen: Specimen) -> str | None:
        """Return why the tensor does not count as checked on the device, if it does not."""
        try:
            examined = self._examiner.examine(specimen)
        except DeclinedError as error:
            return self._examine_on_host(specimen, why_declined=str(error))
        self._add(specimen.spec.name, examined)
        if not examined.failures:
            self._findings.tensors[specimen.spec.name].weights_checked = specimen.design.weights_shown
        return None

    def _examine_on_host(self, specimen: Specimen, why_declined: str) -> str | None:
        """llama.cpp gives the CPU what the device declines. That can fail a model, but proves nothing of the device."""
        try:
            examined = self._examiner.examine(specimen, Where.ON_HOST)
        except DeclinedError:
            return why_declined
        self._add(specimen.spec.name, examined)
        return None if examined.failures else f"{why_declined}; the CPU gets it, and is right"

    def _add(self, name: str, examined: Examined) -> None:
        self._examined[name], found = examined, self._findings.tensors[name]
        found.checks.update(examined.checks)
        found.add(examined.failures)
        found.buffer_type, found.took_planes = examined.buffer_type, examined.took_planes

    def _nothing_checked(self) -> NoDeviceError:
        reasons = dict.fromkeys(filter(None, (found.why_unchecked for found in self._findings.tensors.values())))
        why = "; ".join(reasons) or "the model has none"
        problem = f"no chosen tensor could be checked on {self._device.info.name} ({why})"
        remedy = "choose other " + option("tensors", flag="--tensor") + " or another " + option("device")
        return NoDeviceError(f"{self._options.path}: {problem}; " + remedy)

    def _sum_up(self) -> None:
        findings, everywhere = self._findings, self._examined.values()
        counted = {name: one for name, one in self._examined.items() if not findings.tensors[name].why_unchecked}
        if not counted:
            raise self._nothing_checked()
        findings.devices = [self._device.info]
        findings.kernels = list(dict.fromkeys(trial.route.label for one in everywhere for trial in one.trials))
        findings.calls = calls_made(counted.values())
        findings.overflows = [overflow for one in everywhere for overflow in one.overflows]
        findings.warnings += [*self._examiner.warnings, *overflow_warnings(findings.overflows)]
        by_tensor = [worst_sensitivity(one.sensitivities, unresolved=min) for one in counted.values()]
        findings.sensitivity = worst_sensitivity(by_tensor, unresolved=sum)
        has_codes = any(self._model.specs[name].type.is_described for name in counted)
        findings.what_could_pass = what_would_show(findings.sensitivity, has_codes)
        for cause in causes_of(self._examined):
            fault = describe_cause(cause, self._examined, self._model.specs)
            example = fault.tensors[0]
            symptom = Symptom(self._model.specs[example], cause.trials[example].route, min(fault.example.batches))
            findings.faults.append(dataclasses.replace(fault, saved=self._save(symptom, fault.description)))

    def _save(self, symptom: Symptom, report: str) -> Path | None:
        """Trouble with this must not cost the report, so it is only a warning."""
        folder, info = self._options.save_failure, self._device.info
        if not folder:
            return None
        on = dataclasses.replace(self._options.on, device=info.name)
        try:
            saved = save_failure(folder, self._model, on, symptom, f"{info.platform}, on {info.driver}\n{report}")
        except (OutputError, NoDeviceError) as error:
            self._findings.warnings.append("the failure was not saved: " + message_of(error))
            return None
        if not saved:
            self._findings.warnings.append(f"{symptom.spec.name} was not saved, since it did not fail again by itself")
        return saved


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
        chosen = chosen_records(model.records, options, partial(_kind_of_record, model))
        device = cleanup.enter_context(Workplace(options.on)).ggml()
        if isinstance(model.file, Source):
            findings = check_plain_gguf(model.file, options, chosen, progress)
        else:
            stored = StoredChecks(model.file, options, chosen)
            findings = stored.findings
            if findings.failures:
                return turned_away(findings)
            stored.check_on_host(progress)
            findings.loading = _loading(model, device, options)
        if not findings.has_failures:
            _ModelRun(findings, model, device).run(chosen, progress)
    return summarize(findings)
