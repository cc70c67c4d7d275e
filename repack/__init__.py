"""Rewrite a GGUF model into the layouts that GPU kernels read, and prove every weight on the device.

The names in `__all__` are the public interface; docs/reference/api.md describes it. Submodules are private. They are
imported on first use, since NumPy, gguf and pyopencl take most of a second to load.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from repack.formats import release

__version__ = release.VERSION

if TYPE_CHECKING:
    from repack.benchmark.reports import Benchmark, KernelTiming, Timing
    from repack.commands.bench import bench
    from repack.commands.check import check
    from repack.commands.convert import Conversion, convert
    from repack.commands.devices import DeviceList, devices
    from repack.commands.export import agent_source, export_kernels
    from repack.commands.inspect import Inspection, PlaneSummary, TensorSummary, inspect
    from repack.commands.random_tensor import random_tensor
    from repack.commands.replay import replay
    from repack.commands.restore import Restoration, restore
    from repack.commands.run import run_environment
    from repack.commands.selftest import selftest
    from repack.commands.time_kernel import time_kernel
    from repack.commands.verify import verify
    from repack.device import Device, open_device
    from repack.formats.errors import (
        DamagedError,
        DriverError,
        InputError,
        NoDeviceError,
        OutputError,
        RepackError,
        UsageError,
    )
    from repack.formats.packing import packer
    from repack.kernels.device import DeviceInfo
    from repack.kernels.matrix import DeviceMatrix
    from repack.model import Model, Tensor, open, pack, unpack
    from repack.planning.shares import Loading
    from repack.verification.of_a_run import NodeFault, OperationCount, RunCheck, read_run_check
    from repack.verification.reports import (
        Calls,
        CheckReport,
        Extent,
        Failure,
        Fault,
        Fit,
        Indices,
        LayoutVerdict,
        Overflow,
        SelfTest,
        Sensitivity,
        TensorVerdict,
        Unchecked,
        Verification,
    )

_HOMES = {
    "benchmark.reports": "Benchmark KernelTiming Timing",
    "commands.bench": "bench",
    "commands.check": "check",
    "commands.convert": "Conversion convert",
    "commands.devices": "DeviceList devices",
    "commands.export": "agent_source export_kernels",
    "commands.inspect": "Inspection PlaneSummary TensorSummary inspect",
    "commands.random_tensor": "random_tensor",
    "commands.replay": "replay",
    "commands.restore": "Restoration restore",
    "commands.run": "run_environment",
    "commands.selftest": "selftest",
    "commands.time_kernel": "time_kernel",
    "commands.verify": "verify",
    "device": "Device open_device",
    "formats.errors": "DamagedError DriverError InputError NoDeviceError OutputError RepackError UsageError",
    "formats.packing": "packer",
    "kernels.device": "DeviceInfo",
    "kernels.matrix": "DeviceMatrix",
    "model": "Model Tensor open pack unpack",
    "planning.shares": "Loading",
    "verification.of_a_run": "NodeFault OperationCount RunCheck read_run_check",
    "verification.reports": (
        "Calls Fault Overflow "
        "CheckReport Extent Failure Fit Indices LayoutVerdict SelfTest Sensitivity TensorVerdict Unchecked Verification"
    ),
}

__all__ = [
    "Benchmark",
    "Calls",
    "CheckReport",
    "Conversion",
    "DamagedError",
    "Device",
    "DeviceInfo",
    "DeviceList",
    "DeviceMatrix",
    "DriverError",
    "Extent",
    "Failure",
    "Fault",
    "Fit",
    "Indices",
    "InputError",
    "Inspection",
    "KernelTiming",
    "LayoutVerdict",
    "Loading",
    "Model",
    "NoDeviceError",
    "NodeFault",
    "OperationCount",
    "OutputError",
    "Overflow",
    "PlaneSummary",
    "RepackError",
    "Restoration",
    "RunCheck",
    "SelfTest",
    "Sensitivity",
    "Tensor",
    "TensorSummary",
    "TensorVerdict",
    "Timing",
    "Unchecked",
    "UsageError",
    "Verification",
    "agent_source",
    "bench",
    "check",
    "convert",
    "devices",
    "export_kernels",
    "inspect",
    "open",
    "open_device",
    "pack",
    "packer",
    "random_tensor",
    "read_run_check",
    "replay",
    "restore",
    "run_environment",
    "selftest",
    "time_kernel",
    "unpack",
    "verify",
]

if not TYPE_CHECKING:  # so that type checkers still catch a misspelt name

    def __getattr__(name: str) -> Any:
        for module, names in _HOMES.items():
            if name in names.split():
                return getattr(importlib.import_module(f"repack.{module}"), name)
        raise AttributeError(f"module 'repack' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
