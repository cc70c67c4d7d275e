"""Results as JUnit XML, which CI servers show as test cases."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import repack
from repack.cli import views
from repack.cli.console import printable
from repack.formats.messages import for_command_line, message_of


class XmlCase(NamedTuple):
    group: str
    name: str
    outcome: str | None = None  # "failure", "error" or "skipped"; None if it passed
    text: str = ""


class XmlSuite(NamedTuple):
    cases: Sequence[XmlCase]
    properties: Mapping[str, object]
    seconds: float
    warnings: Sequence[str] = ()
    caveats: Sequence[str] = ()
    subject: str = ""  # what was checked, and on which device


def _judged(group: str, name: str, failures: Sequence[repack.Failure]) -> XmlCase:
    if not failures:
        return XmlCase(group, name)
    outcome = "error" if all(failure.check in ("driver", "limits") for failure in failures) else "failure"
    return XmlCase(group, name, outcome, "\n".join(map(views.describe_failure, failures)))


def _about(device: repack.DeviceInfo | None) -> dict[str, object]:
    return {"device": device.name, "platform": device.platform, "driver": device.driver} if device else {}


def _on(device: repack.DeviceInfo | None) -> str:
    return f" on {device.name}" if device else ""


def _of_tensor(tensor: repack.TensorVerdict) -> XmlCase:
    if tensor.ok and "kernels" not in tensor.checks and not tensor.buffer_type:
        return XmlCase("tensors", tensor.name, "skipped", "no device checked it; its bytes are intact")
    return _judged("tensors", tensor.name, tensor.failures)


def verification(report: repack.Verification) -> XmlSuite:
    cases = [_judged("file", report.path.name, report.failures)]
    cases += map(_of_tensor, report.tensors)
    cases += [XmlCase("tensors", tensor.name, "skipped", tensor.reason) for tensor in report.not_checked]
    cases += [XmlCase("tensors", name, "skipped", "left out by --quick or --tensor") for name in report.left_out]
    properties = {"id": report.id, "target": report.target, "gpu_tested": report.gpu_tested} | _about(report.device)
    subject = report.path.name + _on(report.device)
    return XmlSuite(cases, properties, report.seconds, report.warnings, report.caveats, subject)


def selftest(report: repack.SelfTest) -> XmlSuite:
    cases = [
        XmlCase("layouts", verdict.layout, "skipped", "the backend declines it, or the device was lost before its turn")
        if verdict.result == "not checked"
        else _judged("layouts", verdict.layout, verdict.failures)
        for verdict in report.layouts
    ]
    properties = {"gpu_tested": report.gpu_tested} | _about(report.device)
    return XmlSuite(cases, properties, report.seconds, report.warnings, report.caveats, _on(report.device))


def _of_operation(count: repack.OperationCount) -> XmlCase:
    name = f"{count.operation} on {count.backend}"
    if count.wrong:
        return XmlCase("operations", name, "failure", f"{count.wrong} nodes are wrong, and {count.right} right")
    if not count.right:
        return XmlCase("operations", name, "skipped", f"none of its {count.not_checked} nodes could be checked")
    return XmlCase("operations", name)


def checked_run(check: repack.RunCheck, trouble: str | None, seconds: float) -> XmlSuite:
    """`trouble` is why a run has no whole verdict."""
    verdict = "\n".join([*check.verdict[-1:], *check.verdict[:-1]])  # its last line names the cause
    cases = [XmlCase("run", "verdict", "failure", verdict) if check.faults else XmlCase("run", "verdict")]
    if trouble and not check.faults:
        cases = [XmlCase("run", "verdict", "error", trouble)]
    cases += map(_of_operation, check.operations)
    return XmlSuite(cases, {"graphs": check.graphs, "checked_graphs": check.checked_graphs}, seconds)


def _place_of(path: Path) -> str:
    """Name a report's file so that it differs from all others of a job, and is the same in the next pipeline."""
    if _is_stream(path):
        return ""
    project = Path(os.environ.get("CI_PROJECT_DIR", os.curdir)).resolve()  # GitLab's checkout, which moves
    path = path.resolve()
    return (path.relative_to(project) if path.is_relative_to(project) else path).as_posix()


def _xml(command: str, suite: XmlSuite, run: str) -> bytes:
    """XML 1.0 cannot hold most control characters, even as references, so they are escaped as for a terminal."""
    outcomes = Counter(case.outcome for case in suite.cases)
    root = Element("testsuites")
    element = SubElement(root, "testsuite", name=f"repack {command}{run}", tests=str(len(suite.cases)))
    for attribute, outcome in ("failures", "failure"), ("errors", "error"), ("skipped", "skipped"):
        element.set(attribute, str(outcomes[outcome]))
    element.set("time", f"{suite.seconds:.3f}")
    properties = SubElement(element, "properties")
    for name, value in {"repack_version": repack.__version__, **suite.properties}.items():
        if value is not None:
            SubElement(properties, "property", name=name, value=printable(str(value)))
    for case in suite.cases:
        classname = f"{command}.{case.group}{run}"
        testcase = SubElement(element, "testcase", classname=classname, name=printable(case.name))
        if case.outcome:
            lines = [printable(line) for line in case.text.split("\n")]
            SubElement(testcase, case.outcome, message=lines[0]).text = "\n".join(lines)
    warnings = ["warning: " + warning for warning in suite.warnings]
    for tag, texts in ("system-out", suite.caveats), ("system-err", warnings):
        if texts:
            SubElement(element, tag).text = "\n".join(printable(for_command_line(text)) for text in texts)
    indent(root)
    return bytes(tostring(root, encoding="utf-8", xml_declaration=True)) + b"\n"


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise repack.OutputError(f"{path}: cannot be written ({error.strerror}); choose another --junit") from None


def _refuse_other_files(path: Path) -> None:
    """`verify --junit model.rpk` is an easy slip."""
    if path.is_file():
        with path.open("rb") as file:
            if file.read(1) not in (b"", b"<"):
                raise repack.OutputError(f"{path}: is no XML file, so --junit does not replace it; choose another name")


def _is_stream(path: Path) -> bool:
    """What goes into a pipe or to a terminal cannot be replaced later."""
    with _writing(path):
        return path.is_fifo() or path.is_char_device()


def _write(name: str, command: str, suite: XmlSuite) -> None:
    """GitLab keeps one of a job's cases that have the same class and name, so each class also names its run.

    Two phones of a kind differ only in where their reports go.
    """
    path = Path(name)
    with _writing(path):
        _refuse_other_files(path)
        run = ", ".join(filter(None, [suite.subject.strip(), _place_of(path)]))
        path.write_bytes(_xml(command, suite, f" ({printable(run)})" if run else ""))


def _write_error(name: str, command: str, text: str) -> None:
    _write(name, command, XmlSuite([XmlCase("run", command, "error", text)], properties={}, seconds=0))


def report_usage_error(arguments: Sequence[str], message: str) -> None:
    """Replaces an earlier result in each file that `--junit` names, among arguments that did not parse."""
    names = [name for flag, name in itertools.pairwise(arguments) if flag == "--junit" and not name.startswith("-")]
    names += [argument.removeprefix("--junit=") for argument in arguments if argument.startswith("--junit=")]
    for name in names:
        with contextlib.suppress(repack.OutputError):
            _write_error(name, "selftest" if "selftest" in arguments else "verify", message)


@contextlib.contextmanager
def reporting(name: str | None, command: str) -> Iterator[Callable[[XmlSuite], None]]:
    """Gives the function that writes the result. Until then the file says that there is none, however the run ends."""
    if name is None:
        yield lambda suite: None
        return
    if not _is_stream(Path(name)):
        _write_error(name, command, "the run did not finish")
    try:
        yield functools.partial(_write, name, command)
    except repack.RepackError as error:
        log = error.log if isinstance(error, repack.DriverError) else ""
        with contextlib.suppress(repack.OutputError):
            _write_error(name, command, f"{for_command_line(message_of(error))}\n{log}".strip())
        raise
