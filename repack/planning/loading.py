"""What loading a model costs a build under `repack run`: how much it maps, and how much it rebuilds in memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from repack.formats.container.records import Record
from repack.kernels.ggml.matrix import Memory
from repack.planning.shares import Loading, percent
from repack.planning.wishes import Wish, Wishes

_NO_SAVING = "so a container saves no memory there"


def _lies_as_wanted(record: Record, wish: Wish | None) -> bool:
    return record.layout == wish.layout if wish and wish.layout else record.keeps_raw


def count_loading(records: Sequence[Record], wishes: Wishes) -> Loading:
    mapped = uploaded = rebuilt = unmappable = 0
    for record in records:
        wish = wishes.by_name.get(record.name)
        memory = wish.memory if wish else Memory.HOST
        if wish and memory is Memory.REPACKED and not wish.layout:
            unmappable += record.nbytes
        elif not _lies_as_wanted(record, wish):
            rebuilt += record.nbytes
        elif memory is Memory.DEVICE:
            uploaded += record.nbytes
        else:
            mapped += record.nbytes
    return Loading(mapped, uploaded, rebuilt, unmappable)


def notes_on_wishes(records: Sequence[Record], wishes: Wishes) -> Iterator[str]:
    """Say where a container that follows a build's wishes gains less than a user may expect."""
    unmappable: Counter[str] = Counter()
    for record in records:
        wish = wishes.by_name.get(record.name)
        if wish and wish.memory is Memory.REPACKED and not wish.layout:
            unmappable[wish.buffer_type] += record.nbytes
    total = sum(record.nbytes for record in records)
    for buffer_type, nbytes in unmappable.items():
        yield (
            f"this build converts {percent(nbytes, total)} of the bytes to a form of {buffer_type} that no container"
            " can hold, so they take memory at each load; llama.cpp's --no-repack maps them, for slower kernels"
        )
    gains = any(wish.layout for wish in wishes.by_name.values())
    if not gains and any(wish.memory is Memory.DEVICE for wish in wishes.by_name.values()):
        yield f"{wishes.device.name} takes the GGUF's own blocks, {_NO_SAVING}; for layers on the CPU, ask that device"
    elif not gains and not unmappable:
        yield f"this build repacks nothing of this model, {_NO_SAVING}: it maps the GGUF as it is"
    if gains and wishes.device.type == "cpu" and any(other.type == "gpu" for other in wishes.other_devices):
        yield "with CUDA or Vulkan, llama.cpp repacks nothing for the CPU unless it gets --device none or --no-host"
    if wishes.declined:
        name, reason = next(iter(wishes.declined.items()))
        yield f"this build cannot run the model: no backend takes {name!r}, since {reason}"
