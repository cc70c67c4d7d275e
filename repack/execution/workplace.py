"""What a worker holds between its jobs. Every command opens its devices here."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from repack.execution.options import DeviceOptions
from repack.execution.progress import Advance
from repack.formats.errors import NoDeviceError
from repack.formats.messages import command, option
from repack.kernels import discovery
from repack.kernels.device import DeviceInfo
from repack.kernels.ggml.device import GgmlDevice
from repack.kernels.steps import Step, Watch, unwatched
from repack.kernels.suite import Suite

T = TypeVar("T")


def _require_gpu(info: DeviceInfo) -> None:
    if info.type == "gpu":
        return
    if info.api == "ggml":
        remedy = "build ggml with a backend for one, or choose it with " + option("device")
    else:
        remedy = command("devices") + " lists the devices, and says how to register a driver"
    raise NoDeviceError(option("require_gpu", True) + f": {info.name!r} ({info.platform}) is no GPU; " + remedy)


class Workplace(contextlib.ExitStack):
    """A job is a function of this. It announces its steps to `watch`, and tells `advance` of what it has done."""

    def __init__(self, options: DeviceOptions, watch: Watch = unwatched, advance: Advance = lambda amount: None):
        super().__init__()
        self.options, self.watch, self.advance = options, watch, advance
        self._suites: dict[str, Suite] = {}
        self._ggml: GgmlDevice | None = None
        self._kept: dict[Callable[..., Any], tuple[tuple[Hashable, ...], Any]] = {}

    def _accept(self, info: DeviceInfo) -> None:
        if self.options.require_gpu:
            _require_gpu(info)

    def suite(self, api: str | None) -> Suite:
        """Repack's kernels on the chosen device of that API, or of the first API that has such a device."""
        if api in self._suites:
            return self._suites[api]
        options = self.options
        self.watch(Step("opening the device"))
        driver = discovery.open_device(api, options.device, options.via, options.timeout, self.watch)
        self.callback(driver.close)
        self._accept(driver.info)
        suite = self._suites[driver.info.api] = discovery.suite_for(driver, options.portable, self.watch)
        return suite

    def ggml(self, for_timing: bool = False) -> GgmlDevice:
        """The chosen device of the runtime."""
        if self._ggml is None:
            assert self.options.runtime is not None
            device = GgmlDevice(self.options.runtime, self.options.device, self.options.timeout, for_timing)
            self.callback(device.close)
            self._accept(device.info)
            self._ggml = device
        return self._ggml

    def open(self, api: str | None) -> DeviceInfo:
        """Open the runtime's device if there is a runtime, and else one for repack's kernels."""
        return self.suite(api).driver.info if self.options.runtime is None else self.ggml().info

    def kept(self, make: Callable[..., T], *arguments: Hashable) -> T:
        """Return `make(self, *arguments)`. It is kept until a job asks the same function for other arguments."""
        if make not in self._kept or self._kept[make][0] != arguments:
            self._kept.pop(make, None)  # first, to free its memory
            self._kept[make] = arguments, make(self, *arguments)
        value: T = self._kept[make][1]
        return value
