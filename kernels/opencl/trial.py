"""Recognises a driver that cannot build even a trivial kernel, as an old PoCL cannot on a new processor."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from repack.formats.errors import DriverError
from repack.kernels.device import DeviceInfo, Driver, Program, complaint_in
from repack.kernels.steps import Step, Watch

# On some processors such a PoCL builds nothing, and on others it aborts at a conversion of vectors.
_PROGRAM = Program(
    source="kernel void trial(global float16 *x) {  // @start\n *x = convert_float16(as_int16(*x)); }",
    entry="trial",
    label="a trivial kernel",
)
_BYTES = 64

# Why each device that was tried is unusable, or None. A supervisor adds those that its child died of.
FLAWS: dict[DeviceInfo, str | None] = {}


def cannot_build(cause: str) -> str:
    return f"its driver cannot build a trivial kernel ({cause})"


def _run_trivial_kernel(driver: Driver) -> None:
    kernel, memory = driver.compile(_PROGRAM), driver.allocate(_BYTES)
    driver.launch(kernel, (1, 1), 1, [memory])  # PoCL generates code only now
    driver.finish()


def open_if_usable(info: DeviceInfo, open_device: Callable[[], Driver], watch: Watch) -> Driver | None:
    """None if the device has a flaw, which is then in FLAWS."""
    if FLAWS.get(info):
        return None
    watch(Step(f"trying {info.name!r}", on_trial=info))
    try:
        driver = open_device()
    except DriverError as error:
        FLAWS[info] = f"its driver cannot open it ({error})"
        return None
    if info not in FLAWS:
        try:
            _run_trivial_kernel(driver)
        except DriverError as error:
            FLAWS[info] = cannot_build(complaint_in(error.log))
            with contextlib.suppress(DriverError):
                driver.close()
            return None
        FLAWS[info] = None
    watch(Step("opening the device"))
    return driver
