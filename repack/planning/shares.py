"""The share of a model's weights that kernels read as a container stores them, and so can be proved on a device."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from repack.formats.container.records import Record
from repack.formats.gguf.header import Header
from repack.formats.layouts import Layout
from repack.formats.layouts.for_raw import read_as_it_lies
from repack.formats.messages import Message
from repack.planning.planner import OVERRIDDEN
from repack.planning.roles import model_facts
from repack.planning.targets import TARGETS, alternatives_to, api_of


@dataclass(frozen=True)
class Loading:
    """What a build does with a container under `repack run`. Together these are all of the source's tensor bytes."""

    mapped_bytes: int  # used where they lie in the file
    uploaded_bytes: int  # copied to a device as they lie
    rebuilt_bytes: int  # converted at each load, which another container would spare
    unmappable_bytes: int  # converted at each load, to a form that no container can hold
    remedy: str | None = None  # for the rebuilt ones


def percent(part: int, whole: int) -> str:
    """Never rounded up, and with as many decimals as it takes to tell a small share from none."""
    if not part:
        return "0%"
    if part == whole:
        return "100%"
    decimals = 1
    while not (digits := part * 100 * 10**decimals // whole):
        decimals += 1
    units, fraction = divmod(digits, 10**decimals)
    return f"{units}.{fraction:0{decimals}}%"


def count_weights(records: Iterable[Record]) -> int:
    return sum(record.weights for record in records)


def device_layout(record: Record, target: str) -> Layout | None:
    """As which kernels read the stored bytes: the tensor's own layout, or one of the target's API that is raw bytes."""
    return record.layout or read_as_it_lies(record.type, record.shape, api_of(target))


def readable_weights(records: Iterable[Record], target: str) -> int:
    return count_weights(record for record in records if device_layout(record, target))


def readable_by_target(header: Header, records: list[Record], present: str) -> dict[str, int]:
    """How many of the weights kernels would read under each alternative to the present target."""
    facts = model_facts(header, records)
    readable = {}
    for name in alternatives_to(present):
        chosen = (replace(record, layout=TARGETS[name](record, facts).layout) for record in records)
        readable[name] = readable_weights(chosen, name)
    return readable


def main_reason_for_raw(records: Sequence[Record]) -> str:
    """The reason that accounts for the most bytes. There must be a raw tensor."""
    raw_bytes: Counter[str] = Counter()
    for record in records:
        if not record.layout:
            raw_bytes[record.reason] += record.nbytes
    reason = max(raw_bytes, key=lambda reason: raw_bytes[reason])
    return Message("chosen with `layouts`", OVERRIDDEN) if reason == OVERRIDDEN else reason
