"""Asks a ggml build where it would put each tensor of a model, and in which layout. No weight is read."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from repack.formats import packing
from repack.formats.container.records import Record
from repack.formats.container.versions import written_format
from repack.formats.geometry import Dims
from repack.formats.gguf.header import Header
from repack.formats.layouts import LAYOUTS, Layout
from repack.kernels.ggml.calls import TensorSpec, Where
from repack.kernels.ggml.device import DeclinedError, GgmlDevice
from repack.kernels.ggml.matrix import Home, Memory
from repack.planning.calls import ModelCalls
from repack.planning.cpu import why_not_repacked
from repack.planning.roles import EMBEDDING, ModelFacts, is_reshaped_at_load, why_only_bytes
from repack.planning.targets import Choice

# A sample keeps the remainders of a tensor's rows and columns by these, since backends choose a form by them.
_ROW_PERIOD, _COLUMN_PERIOD = 32, 512


class Wish(NamedTuple):
    buffer_type: str
    memory: Memory
    layout: Layout | None = None  # to which it converts the blocks, if a container can hold that


def _shrunk(size: int, period: int) -> int:
    return min(size, period + size % period)


def _layout_by_example(device: GgmlDevice, spec: TensorSpec, where: Where) -> Layout | None:
    """Have the CPU backend convert a few random rows, and find the layout that gives the same bytes."""
    dims = Dims(
        min(spec.dims.experts, 2), _shrunk(spec.dims.rows, _ROW_PERIOD), _shrunk(spec.dims.columns, _COLUMN_PERIOD)
    )
    candidates = [one for one in LAYOUTS.values() if one.is_for_a_cpu and one.type == spec.type and one.takes(dims)]
    if not candidates:
        return None
    shape = dims.experts, dims.rows, spec.type.row_bytes(dims.columns)
    blocks = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    held = device.load(spec._replace(dims=dims, picks=min(spec.picks, dims.experts)), blocks, where=where).as_held()
    for layout in candidates:
        (plane,) = packing.pack(layout, dims, blocks).values()
        if plane.tobytes() == held:
            return layout
    return None


def _home(device: GgmlDevice, spec: TensorSpec) -> tuple[Where, Home]:
    try:
        return Where.ON_DEVICE, device.home_of(spec)
    except DeclinedError:
        return Where.ON_HOST, device.home_of(spec, Where.ON_HOST)


def _wish(device: GgmlDevice, spec: TensorSpec) -> Wish:
    where, home = _home(device, spec)
    layout = None
    if home.family:
        layout = LAYOUTS.get(f"{home.family}.{spec.type.name}")
    elif home.memory is Memory.REPACKED:
        layout = _layout_by_example(device, spec, where)
    return Wish(home.buffer_type, home.memory, layout)


class Wishes:
    """A target that makes one build's choices. `by_name` has the tensors that the build multiplies by."""

    def __init__(self, device: GgmlDevice, header: Header, records: list[Record]) -> None:
        self.device, self.other_devices = device.info, device.others
        self.by_name: dict[str, Wish] = {}
        self.declined: dict[str, str] = {}  # why no backend of it takes a tensor
        self._calls = ModelCalls(header, records)
        for record in records:
            if not self._calls.why_no_product(record):
                self._ask(device, record)

    def _ask(self, device: GgmlDevice, record: Record) -> None:
        try:
            wish = _wish(device, self._calls.spec(record))
        except DeclinedError as error:
            self.declined[record.name] = str(error)
            return
        if wish.memory is Memory.REPACKED and wish.layout and why_not_repacked(record, self._calls.facts):
            return  # llama.cpp never offers it to that buffer type
        can_hold = wish.layout and record.can_have(wish.layout, written_format()) and not is_reshaped_at_load(record)
        self.by_name[record.name] = wish if can_hold else wish._replace(layout=None)

    def __call__(self, tensor: Record, model: ModelFacts) -> Choice:
        kind, wish = tensor.type.name, self.by_name.get(tensor.name)
        if not wish:
            reason = self.declined.get(tensor.name) or self._calls.why_no_product(tensor)
            return Choice(None, reason or why_not_repacked(tensor, model) or "llama.cpp does not multiply by it")
        if wish.layout:
            # A tied head's rows are also looked up, and only the source's bytes serve for that.
            return Choice(wish.layout, f"this build's choice in {wish.buffer_type}", keeps_raw=tensor.name == EMBEDDING)
        if wish.memory is Memory.REPACKED:
            return Choice(None, f"no container can hold the form of {kind} in {wish.buffer_type}")
        return Choice(None, why_only_bytes(tensor) or f"this build takes such a tensor of {kind} as it is")
