"""Finds, chooses and opens devices. OpenCL's come first in the numbering, then Vulkan's."""

from __future__ import annotations

import contextlib
import dataclasses
import numbers
import os
import sys
from collections.abc import Callable, Sequence

from repack.formats.errors import NoDeviceError, OutputError, UsageError
from repack.formats.messages import command, joined, option
from repack.kernels.device import DeviceInfo, Driver
from repack.kernels.forks import user_of_drivers
from repack.kernels.opencl import caches, trial
from repack.kernels.steps import Watch, unwatched
from repack.kernels.suite import Suite

APIS = ("opencl", "vulkan")
_MISSING_PACKAGE = {
    "opencl": "pyopencl is not installed; install it, or where it has no wheel reach the device with " + option("via"),
    "vulkan": "wgpu is not installed; on Python 3.11 or later, install the `vulkan` extra or `pip install wgpu`",
}
_MISSING_DRIVER = {
    "opencl": "install your GPU's OpenCL driver, or for the CPU PoCL: Debian's pocl-opencl-icd, or repack's `pocl`"
    " extra (pip install pocl-binary-distribution)",
    "vulkan": "install your GPU's Vulkan driver, or for the CPU Debian's mesa-vulkan-drivers and libvulkan1",
}
_NO_VULKAN_ON_MACOS = (
    "on macOS repack reaches no Vulkan device, since wgpu has only Metal there; use an OpenCL target, or verify Vulkan"
    " layouts on Linux or Windows"
)
_NEWER_DRIVER = (
    "install a newer driver; for the CPU that is Debian's pocl-opencl-icd or conda-forge's pocl, since the PoCL of"
    " repack's `pocl` extra does not know recent processors"
)
# They show a GPU a second time, and may claim more memory for it than its own driver does.
_LAYERS_ON_DIRECT3D = ("OpenCLOn12", "Dozen")
Found = list[tuple[DeviceInfo, Callable[[], Driver]]]


def _find(api: str) -> Found | None:
    """None without the API's Python package."""
    user_of_drivers().require()
    try:
        if api == "opencl":
            caches.arrange()
            from repack.kernels.opencl.device import find
        else:
            from repack.kernels.vulkan.device import find
    except ModuleNotFoundError:
        return None
    except (ImportError, OSError):  # the package is there, and a library of the system's that it needs is not
        return []
    return find()


def load_drivers(api: str) -> None:
    """Do the part of opening a device that processes can do side by side."""
    _find(api)


def _nvidia_hint(opencl: Sequence[DeviceInfo]) -> list[str]:
    if sys.platform != "linux" or any("nvidia" in info.platform.lower() for info in opencl):
        return []
    if not any(map(os.path.exists, ("/proc/driver/nvidia/version", "/dev/nvidiactl"))):
        return []
    return [
        "an NVIDIA driver is installed but not registered with OpenCL; register it with: sudo mkdir -p"
        " /etc/OpenCL/vendors && echo libnvidia-opencl.so.1 | sudo tee /etc/OpenCL/vendors/nvidia.icd"
    ]


def _advice(api: str, found: Found | None) -> list[str]:
    """What the user might install or register to get more devices of this API."""
    if api == "vulkan" and not found and sys.platform == "darwin":
        return [_NO_VULKAN_ON_MACOS]
    if found is None:
        return [_MISSING_PACKAGE[api]]
    hints = _nvidia_hint([info for info, _ in found]) if api == "opencl" else []
    if not found:
        hints.append(_MISSING_DRIVER[api])
    if not found and api == "opencl" and not caches.has_room():  # PoCL then shows no device
        hints.append("if PoCL is installed: " + caches.no_room())
    return hints


def _open_if_usable(info: DeviceInfo, open_it: Callable[[], Driver], watch: Watch) -> Driver | None:
    if info.api != "opencl":
        return open_it()
    return None if caches.hinder(info) else trial.open_if_usable(info, open_it, watch)


def _tried(info: DeviceInfo, open_it: Callable[[], Driver], watch: Watch) -> DeviceInfo:
    if info.api == "opencl" and (driver := _open_if_usable(info, open_it, watch)):
        driver.close()
    return dataclasses.replace(info, unusable=caches.no_room() if caches.hinder(info) else trial.FLAWS.get(info))


def _is_unusable(info: DeviceInfo) -> str:
    return f"{info.name!r} (driver {info.driver}) is unusable: {trial.FLAWS[info]}"


def list_devices(via: str | None, timeout: float, watch: Watch = unwatched) -> tuple[list[DeviceInfo], list[str]]:
    """The devices, and advice."""
    if via is not None:
        from repack.kernels import remote

        return remote.list_devices(via, timeout), []
    found = {api: _find(api) for api in APIS}
    everything = [one for devices in found.values() for one in devices or ()]
    infos = [_tried(info, open_it, watch) for info, open_it in everything]
    # Without wgpu there is nothing to say, as long as OpenCL works.
    wanting = APIS if not infos else APIS[:1]
    hints = [hint for api in wanting for hint in _advice(api, found[api])]
    hints += [f"{_is_unusable(info)}; {_NEWER_DRIVER}" for info, _ in everything if trial.FLAWS.get(info)]
    if any(map(caches.hinder, infos)):
        hints.append(caches.no_room())
    return infos, hints


def is_wanted(info: DeviceInfo, index: int, wanted: int | str | None) -> bool:
    if wanted is None or wanted == "":
        return True
    text = str(wanted)
    if isinstance(wanted, numbers.Integral) or (text.isdecimal() and len(text) <= 2):  # "4090" is a name
        return index == int(wanted)
    return text.lower() in f"{info.platform} {info.name}".lower()


def merit(info: DeviceInfo) -> tuple[int, ...]:
    """A GPU before all else, then a vendor's own driver, then memory of its own, then the most memory.

    Last, of two drivers for one GPU, the one with more of the optional instructions.
    """
    rank, is_native = ("cpu", "other", "gpu").index(info.type), info.platform not in _LAYERS_ON_DIRECT3D
    if info.type == "cpu":
        return rank, is_native, not info.shares_host_memory
    return rank, is_native, not info.shares_host_memory, info.memory, len(info.features)


def ranked(infos: Sequence[DeviceInfo], api: str, wanted: int | str | None, first_index: int = 0) -> list[int]:
    """`wanted` is an index among all APIs' devices, or a part of a name. The best GPU comes first, and CPUs last."""
    candidates = [index for index, info in enumerate(infos) if is_wanted(info, first_index + index, wanted)]
    if not candidates:
        raise NoDeviceError(f"no {api} device matches {wanted!r}; " + command("devices") + " lists those there are")
    return sorted(candidates, key=lambda index: merit(infos[index]), reverse=True)


def open_device(
    api: str | None, wanted: int | str | None, via: str | None, timeout: float, watch: Watch = unwatched
) -> Driver:
    """The best usable one. Without an API, of the first that has such a device."""
    if api is None:
        try:
            return open_device("opencl", wanted, via, timeout, watch)
        except NoDeviceError:
            if via is None:
                with contextlib.suppress(NoDeviceError):
                    return open_device("vulkan", wanted, via, timeout, watch)
            raise
    if api not in APIS:
        raise UsageError(f"there is no API {api!r}; use one of {', '.join(APIS)}")
    if via is not None:
        from repack.kernels import remote

        if api != "opencl":
            raise NoDeviceError(f"the agent reaches only OpenCL devices; verify {api} layouts without " + option("via"))
        return remote.open_device(via, lambda infos: ranked(infos, api, wanted)[0], timeout)
    found = _find(api)
    if not found:
        raise NoDeviceError(f"there is no {api} device: " + joined("; or ", _advice(api, found)))
    before = APIS[: APIS.index(api)] if wanted is not None else ()
    first_index = sum(len(_find(other) or ()) for other in before)
    candidates = [found[index] for index in ranked([info for info, _ in found], api, wanted, first_index)]
    for info, open_it in candidates:
        if driver := _open_if_usable(info, open_it, watch):
            return driver
    if any(caches.hinder(info) for info, _ in candidates):
        raise OutputError(caches.no_room())
    raise NoDeviceError("; ".join([*(_is_unusable(info) for info, _ in candidates), _NEWER_DRIVER]))


def suite_for(device: Driver, portable: bool = False, watch: Watch | None = None) -> Suite:
    if device.info.api == "vulkan":
        from repack.kernels.vulkan.suite import VulkanSuite

        return VulkanSuite(device, portable, watch)
    from repack.kernels.opencl.suite import OpenCLSuite

    return OpenCLSuite(device, portable, watch)
