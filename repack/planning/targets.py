"""Targets: each chooses a tensor's layout by its type, shape and name, and says why.

Runtimes are written against a target. So each lists its layouts by id, and none changes merely because a type gets
another layout.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from repack.formats.container.records import RAW, Record
from repack.formats.container.versions import written_format
from repack.formats.layouts import LAYOUTS, Layout
from repack.formats.layouts.for_raw import read_as_it_lies
from repack.planning.adreno import family_on_adreno
from repack.planning.cpu import FAMILIES_BY_CPU, why_not_repacked
from repack.planning.roles import EMBEDDING, ModelFacts, matrix_role, why_no_matrix, why_only_bytes

DEFAULT_TARGET = "opencl"
FULL_TARGET = "opencl-full"
PLAN = "plan"  # stands for the target of a container that follows a plan
RUNTIME = "runtime"  # and of one that has the layouts that a build asked for


class Choice(NamedTuple):
    layout: Layout | None
    reason: str
    keeps_raw: bool = False  # beside a layout


Target = Callable[[Record, ModelFacts], Choice]


@dataclass(frozen=True)
class _Preferring:
    """A target that gives a matrix the first of its layouts that can take it."""

    api: str
    layout_ids: Sequence[str]

    def __call__(self, tensor: Record, model: ModelFacts) -> Choice:
        if reason := why_no_matrix(tensor, model):
            return Choice(None, reason)
        kind = tensor.type.name
        for layout_id in self.layout_ids:
            if tensor.can_have(LAYOUTS[layout_id], written_format()):
                return Choice(LAYOUTS[layout_id], f"{matrix_role(tensor)} of {kind}")
        if read_as_it_lies(tensor.type, tensor.shape, self.api):
            return Choice(None, f"the kernels read {kind} as it lies")
        return Choice(None, f"this target has no layout for {kind}")


def _for_adreno(tensor: Record, model: ModelFacts) -> Choice:
    """Makes llama.cpp's choice on an Adreno 830."""
    if reason := why_no_matrix(tensor, model):
        return Choice(None, reason)
    family = family_on_adreno(tensor)
    if not family:
        return Choice(None, f"llama.cpp takes {tensor.type.name} of this shape raw, as a rule on the CPU")
    layout = LAYOUTS[f"{family}.{tensor.type.name}"]
    # A tied head's rows are also looked up, on the CPU.
    return Choice(layout, "llama.cpp's choice on an Adreno 830", keeps_raw=tensor.name == EMBEDDING)


@dataclass(frozen=True)
class _ForCpu:
    """A target that makes llama.cpp's choices on one kind of CPU."""

    cpu: str

    def __call__(self, tensor: Record, model: ModelFacts) -> Choice:
        if reason := why_only_bytes(tensor) or why_not_repacked(tensor, model):
            return Choice(None, reason)
        kind = tensor.type.name
        family = FAMILIES_BY_CPU[self.cpu].get(kind)
        if not family:
            return Choice(None, f"llama.cpp reads {kind} as it is with {self.cpu}")
        layout = LAYOUTS[f"{family}.{kind}"]
        if not tensor.can_have(layout, written_format()):
            return Choice(None, f"llama.cpp repacks {kind} only if {layout.row_multiple} divides its rows")
        # A tied head's rows are also looked up, and only the source's bytes serve for that.
        return Choice(layout, f"llama.cpp's choice with {self.cpu}", keeps_raw=tensor.name == EMBEDDING)


_TILED = ["tiled.q4_k", "tiled.q6_k"]
_MOE = [f"moe.{kind}" for kind in ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q4_k", "q5_k", "q6_k", "mxfp4")]
_TRANS4 = [
    *(f"trans4.{kind}" for kind in ("q4_0", "q4_1", "q5_0", "q5_1", "q4_k", "q5_k", "q6_k", "mxfp4")),
    *(f"trans4.{kind}" for kind in ("q2_k", "q3_k", "q1_0", "q2_0", "iq4_nl", "iq4_xs", "iq3_s", "iq3_xxs")),
    *(f"trans4.{kind}" for kind in ("iq2_s", "iq2_xs", "iq2_xxs", "iq1_s", "iq1_m")),
]

OWN_TARGETS: dict[str, Target] = {  # for repack's own kernels
    DEFAULT_TARGET: _Preferring("opencl", [*_TILED, *_MOE, *_TRANS4]),
    FULL_TARGET: _Preferring("opencl", [*_TILED, *_TRANS4, *_MOE]),
    "vulkan": _Preferring("vulkan", ["vulkan.q8_0", "vulkan.q6_k"]),
}
CPU_TARGETS: dict[str, Target] = {f"llama.cpp-{cpu}": _ForCpu(cpu) for cpu in FAMILIES_BY_CPU}
TARGETS: dict[str, Target] = {**OWN_TARGETS, "llama.cpp-1.0-adreno8": _for_adreno, **CPU_TARGETS}


def is_for_llama_cpp(target: str) -> bool:
    return target in (PLAN, RUNTIME) or target.startswith("llama.cpp-")


def is_for_a_cpu(target: str, layout_ids: Iterable[str]) -> bool:
    """Whether llama.cpp is meant to run such a container on a CPU. Where it was asked, only the layouts show that."""
    if target in (PLAN, RUNTIME):
        return all(LAYOUTS[layout].is_for_a_cpu for layout in layout_ids if layout != RAW)
    return target in CPU_TARGETS


def alternatives_to(target: str) -> list[str]:
    """The targets that advice may name in place of this one. llama.cpp would only rebuild another target's layouts."""
    return [] if is_for_llama_cpp(target) else list(OWN_TARGETS)


def api_of(target: str) -> str:
    """The API that a container of that target is meant for. A plan's is OpenCL."""
    return "vulkan" if target == "vulkan" else "opencl"
