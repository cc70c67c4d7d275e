"""What a user should know about a manifest: what is guessed, how little it converts, how it grows, whether it fits."""

from __future__ import annotations

from collections.abc import Sequence

from repack.formats.container.manifest import Manifest
from repack.formats.container.records import Record
from repack.formats.errors import InputError
from repack.formats.gguf.header import Header
from repack.formats.messages import joined, option
from repack.planning.planner import Override, make_manifest
from repack.planning.roles import ModelFacts, has_foreign_names, model_facts, other_use
from repack.planning.shares import count_weights, device_layout, main_reason_for_raw, percent, readable_weights
from repack.planning.targets import FULL_TARGET, PLAN, RUNTIME, alternatives_to
from repack.storage.source import ModelSource

_MUCH_RAW = 0.1  # of the weights, or of their bytes
_MUCH_GROWTH = 1.15
_ROTATED_KEY = "prism.hadamard.weight_names"


def _weight_bytes(manifest: Manifest) -> int:
    return sum(record.nbytes for record in manifest.records)


def _readable_bytes(manifest: Manifest) -> int:
    return sum(record.nbytes for record in manifest.records if device_layout(record, manifest.target))


def _note_on_coverage(manifest: Manifest, model: ModelFacts) -> str | None:
    records = manifest.records
    if not records:
        return "nothing was converted: the file holds no tensors"
    unread = [record for record in records if not device_layout(record, manifest.target)]
    total = count_weights(records)
    readable = total - count_weights(unread)
    if not readable:
        # A table may be the largest tensor, but it never explains why the matrices stay raw.
        matrices = [record for record in unread if len(record.shape) > 1 and not other_use(record, model)]
        return "nothing was converted; the main reason: " + main_reason_for_raw(matrices or unread)
    total_bytes = _weight_bytes(manifest)
    raw_bytes = total_bytes - _readable_bytes(manifest)
    if max((total - readable) / total, raw_bytes / total_bytes) < _MUCH_RAW:
        return None
    done, left = "were converted", "stay raw"
    if len(unread) < sum(not record.layout for record in records):
        done, left = "were converted or are read as they lie", "have no kernel"
    return (
        f"only {percent(readable, total)} of the weights {done}, and {percent(raw_bytes, total_bytes)} of the"
        f" bytes {left}; the main reason: " + main_reason_for_raw(unread)
    )


def _advice_on_coverage(manifest: Manifest, full: Manifest) -> str | None:
    """`full` is what the fullest target makes of the same source."""
    total, readable = count_weights(full.records), readable_weights(full.records, full.target)
    more_weights = readable - readable_weights(manifest.records, manifest.target)
    more_bytes = _readable_bytes(full) - _readable_bytes(manifest)
    if more_weights <= 0 or max(more_weights / total, more_bytes / _weight_bytes(full)) < _MUCH_RAW:
        return None
    return option("target", FULL_TARGET) + f" converts {percent(readable, total)} of the weights, for OpenCL"


def _note_on_growth(manifest: Manifest, full: Manifest) -> str | None:
    total, needed = _weight_bytes(manifest), manifest.device_bytes
    if full.device_bytes >= needed:
        return None
    growth = f"the weights grow by {needed / total - 1:.0%} on the device"
    return growth + "; with " + option("target", FULL_TARGET) + f" they grow by {full.device_bytes / total - 1:.0%}"


def _note_on_guesses(manifest: Manifest) -> str | None:
    can_matter = any(len(record.shape) > 1 and record.type.is_described for record in manifest.records)
    if manifest.target == PLAN or not can_matter or not has_foreign_names(manifest.records):
        return None
    return (
        "the tensors' names are not llama.cpp's, so their roles were guessed; check each one's reason, and correct a"
        " wrong one with " + option("layouts", flag="--layout")
    )


def _note_on_side_scales(records: Sequence[Record]) -> str | None:
    """llama.cpp multiplies a product with `STEM.weight` by `STEM.scale`, for nvfp4 as for any other type."""
    names = {record.name for record in records}
    stems = [record.name.removesuffix(".weight") for record in records if record.name.endswith(".weight")]
    scaled = [stem for stem in stems if f"{stem}.scale" in names]
    if not scaled:
        return None
    others = f", and {len(scaled) - 1} more have such a scale" if len(scaled) > 1 else ""
    return (
        f"the model's weights are those of {scaled[0] + '.weight'!r} times {scaled[0] + '.scale'!r}{others}; repack's"
        " kernels and `dequantize` leave that factor to the caller"
    )


def _note_on_rotations(header: Header) -> str | None:
    """llama.cpp rotates the activations before a product with these tensors, whose weights were rotated to match."""
    entry = header.entries.get(_ROTATED_KEY)
    if not entry or not entry.length:
        return None
    return (
        f"the {entry.length} tensors in {_ROTATED_KEY!r} are stored rotated, and need activations that are rotated as"
        " the keys 'prism.hadamard.*' say; repack's kernels and `dequantize` leave that rotation to the caller"
    )


def model_notes(manifest: Manifest, header: Header) -> tuple[str, ...]:
    """For whoever uses the tensors, and so true of a container as of its source."""
    notes = _note_on_guesses(manifest), _note_on_side_scales(manifest.records), _note_on_rotations(header)
    return tuple(note for note in notes if note)


def summary_notes(source: ModelSource, manifest: Manifest, overrides: Sequence[Override]) -> tuple[str, ...]:
    """For a user who reads only the summary."""
    if manifest.target == RUNTIME:  # what it leaves raw, it reads as it lies
        return model_notes(manifest, source.header)
    coverage, growth = _note_on_coverage(manifest, model_facts(source.header, source.records)), None
    has_grown = manifest.device_bytes > _MUCH_GROWTH * _weight_bytes(manifest)
    if (coverage or has_grown) and FULL_TARGET in alternatives_to(manifest.target):
        full = make_manifest(source, FULL_TARGET, overrides=overrides).manifest
        if coverage and (advice := _advice_on_coverage(manifest, full)):
            coverage += "; " + advice
        if has_grown:
            growth = _note_on_growth(manifest, full)
    return model_notes(manifest, source.header) + tuple(note for note in (coverage, growth) if note)


def check_fit(source: ModelSource, manifest: Manifest, overrides: Sequence[Override], limit: int) -> None:
    """Refuse a model that needs more than `limit` bytes on the device, and name the targets under which it fits."""
    needed = manifest.device_bytes
    if needed <= limit:
        return
    fitting = []
    for name in alternatives_to(manifest.target):
        other = make_manifest(source, name, overrides=overrides).manifest
        # A target that leaves most of it raw would fit by doing nothing, which is no advice.
        converts_enough = _readable_bytes(other) > _readable_bytes(manifest) / 2
        if converts_enough and other.device_bytes <= limit:
            fitting.append(option("target", name) + f" ({other.device_bytes:,})")
    advice = "it would fit with " + joined(" or ", fitting) if fitting else "use a smaller quantisation"
    raise InputError(f"{source.paths[0]}: needs {needed:,} bytes on the device, over the limit of {limit:,}; " + advice)
