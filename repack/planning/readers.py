"""Says what reads a container of each target, and what to do for another program."""

from __future__ import annotations

from collections.abc import Iterable

from repack.formats.messages import option
from repack.planning.targets import PLAN, RUNTIME, api_of, is_for_a_cpu, is_for_llama_cpp

_API_NAMES = {"opencl": "OpenCL", "vulkan": "Vulkan"}
_PROCESSORS = {
    "llama.cpp-avx2": "an x86 CPU with AVX2",
    "llama.cpp-dotprod": "an Arm CPU with dotprod and without i8mm",
    "llama.cpp-i8mm": "an Arm CPU with i8mm",
    "llama.cpp-1.0-adreno8": "an Adreno 830",
    PLAN: "the device that wrote the plan",
    RUNTIME: "a machine and a build like those that were asked",
}


def read_by(target: str, layout_ids: Iterable[str]) -> str:
    if is_for_llama_cpp(target):
        reader = "under `repack run`" if is_for_a_cpu(target, layout_ids) else "1.0 with repack's patch"
        return f"llama.cpp {reader}, on {_PROCESSORS[target]}"
    return (
        f"repack's own {_API_NAMES[api_of(target)]} kernels; under `repack run`, llama.cpp would rebuild these layouts"
        " in memory at each load, so for it convert with " + option("runtime") + " and the folder of your build"
    )
