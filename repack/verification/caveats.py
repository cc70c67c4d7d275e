"""What a verification has not shown, although a reader might think so."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from repack.formats.messages import option
from repack.kernels.device import DeviceInfo
from repack.planning.targets import is_for_a_cpu, is_for_llama_cpp
from repack.verification.reports import Verification


def why_no_gpu(info: DeviceInfo) -> str:
    if info.simulated:
        return "is a simulator"
    return "runs on the CPU" if info.type == "cpu" else "does not report its device as a GPU"


def _gpu_caveat(devices: Sequence[DeviceInfo]) -> str:
    others = [info for info in devices if info.type != "gpu"]
    if len(devices) == 1:
        reasons = [f"this driver {why_no_gpu(info)}" for info in others]
    else:
        reasons = [f"the {info.api} driver {why_no_gpu(info)}" for info in others]
    tested = "No GPU was tested" if len(others) == len(devices) else "Only some kernels ran on a GPU"
    return f"{tested}: {', and '.join(reasons)}. Verify again on the device that will run the model."


def caveats(report: Verification) -> Iterator[str]:
    target = report.target or ""
    in_a_runtime = report.device is not None and report.device.api == "ggml"
    if report.sensitivity:
        yield "Only matrix products were checked: attention and the runtime's other operations were not."
    if report.ok and not report.device:
        yield "No kernel ran, so no device was tested."
    if report.ok and is_for_llama_cpp(target) and not in_a_runtime:
        yield (
            "llama.cpp's own kernels were not run. To check them, verify again with " + option("runtime") + " and the"
            " folder of your build."
        )
    if report.device and not report.gpu_tested and not is_for_a_cpu(target, [each.layout for each in report.tensors]):
        yield _gpu_caveat(report.devices)
