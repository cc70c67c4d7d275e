"""Makes a DeviceInfo of what the runner tells of a ggml device, and chooses among such devices."""

from __future__ import annotations

import re
import struct
from collections.abc import Sequence

from repack.formats.errors import NoDeviceError
from repack.kernels.device import DeviceInfo
from repack.kernels.discovery import is_wanted, merit

_SIZES = struct.Struct("<QQ")
_NO_LIMIT = (1 << 32) - 1, (1 << 64) - 1  # SIZE_MAX
# ggml calls every Vulkan device that it is told to use a GPU.
_SOFTWARE_DRIVERS = re.compile("llvmpipe|lavapipe|swiftshader", re.I)
_TYPES = {"gpu": "gpu", "igpu": "gpu", "cpu": "cpu"}


def _driver(description: str, backend: str, log: str) -> str:
    """ggml has no call that names the driver, but its GPU backends log what they know of it."""
    lines = [line.strip() for line in log.splitlines() if not line.startswith("register_")]
    for line in lines:
        if version := re.search(rf"{re.escape(backend)} driver: *(.+)", line, re.I):
            return f"{version[1]} on {description}"
    for line in lines:
        if description and description in line:
            return line[line.index(description) :].partition(" | ")[0]
    return description


def describe(answer: bytes) -> DeviceInfo:
    memory, max_buffer = _SIZES.unpack_from(answer)
    texts = answer[_SIZES.size :].decode(errors="replace").split("\0")
    name, description, kind, backend, version, commit, features, log = texts[:8]
    return DeviceInfo(
        api="ggml",
        platform=f"{backend} backend of ggml {version}".strip() + ("" if commit in ("", "unknown") else f" ({commit})"),
        name=name,
        driver=_driver(description.strip(), backend, log),
        type="cpu" if _SOFTWARE_DRIVERS.search(description) else _TYPES.get(kind, "other"),
        memory=memory,
        max_buffer=memory if max_buffer in _NO_LIMIT else max_buffer,
        max_image_texels=0,
        max_work_items=0,
        local_memory=0,
        compute_units=0,
        shares_host_memory=kind != "gpu",
        features=tuple(feature.removesuffix("=1") for feature in features.splitlines()),
    )


def choose(infos: Sequence[DeviceInfo], wanted: int | str | None) -> int:
    """`wanted` is ggml's name, an index, or a part of a name. The default is the best GPU, else the CPU."""
    names = [info.name.lower() for info in infos]
    if str(wanted).lower() in names:
        return names.index(str(wanted).lower())
    candidates = [index for index, info in enumerate(infos) if is_wanted(info, index, wanted)]
    if not candidates:
        raise NoDeviceError(f"this ggml has no device {wanted!r}; it has {', '.join(info.name for info in infos)}")
    gpus = [index for index in candidates if infos[index].type == "gpu"]
    if gpus:
        return max(gpus, key=lambda index: merit(infos[index]))
    return next((index for index in candidates if names[index] == "cpu"), candidates[0])
