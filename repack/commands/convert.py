"""`convert`: from a GGUF to a container under its final name."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from repack.commands.inspect import Inspection, describe
from repack.execution.options import DEFAULT_TIMEOUT, DeviceOptions
from repack.execution.progress import Meter, Progress
from repack.formats.container.metadata import encode_manifest
from repack.formats.errors import DriverError, InputError, NoDeviceError, OutputError, UsageError
from repack.formats.gguf.header import WRONGLY_MADE
from repack.formats.messages import Message, for_command_line, message_of, option
from repack.planning.notes import check_fit, summary_notes
from repack.planning.planner import Override, check_choices, make_manifest
from repack.planning.readers import read_by
from repack.planning.targets import Target
from repack.storage.container_file import ContainerFile
from repack.storage.drafts import Draft, check_destination, output_path
from repack.storage.files import InputFile, StrPath
from repack.storage.source import MayBeContainerError, ModelSource, Source
from repack.verification.reports import Verification

if TYPE_CHECKING:
    from repack.storage.health import Damage

_MOST_FINDINGS = 8


@dataclass(frozen=True)
class Conversion:
    ok: bool  # False if the container failed verification, and was kept under another name
    output: Path
    output_bytes: int | None  # on disk; None for a dry run
    container: Inspection
    notes: tuple[str, ...]  # the container's own, and that much stays raw, or that the weights grew much
    warnings: tuple[str, ...]  # about the options, and what is odd about the source
    verification: Verification | None
    read_by: str  # what reads such a container, and what to do for llama.cpp


def convert(
    source: StrPath,
    output: StrPath | None = None,
    *,
    target: str | None = None,
    plan: StrPath | None = None,
    layouts: Mapping[str, str] | Iterable[tuple[str, str]] = (),
    max_device_bytes: int | None = None,
    compress: bool = False,
    force: bool = False,
    dry_run: bool = False,
    threads: int | None = None,
    verify: bool = False,
    device: int | str | None = None,
    via: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    progress: Progress | None = None,
    allow_damaged: bool = False,
    runtime: str | None = None,
) -> Conversion:
    """Convert a GGUF model, given any of its shards or a container of it.

    The arguments are the flags of `repack convert`. `layouts` maps globs of tensor names to layout families.
    `runtime` names a build of llama.cpp, which is asked for its layouts on `device`.
    """
    pairs = layouts.items() if isinstance(layouts, Mapping) else layouts
    overrides = [Override(pattern, family) for pattern, family in pairs]
    check_choices(target, plan, runtime, overrides)
    on = DeviceOptions(device, via, runtime, timeout=timeout)
    _check_verifying(verify, on)

    with _opened(source) as model:
        wishes, notes_on_runtime = (None, []) if runtime is None else _ask_runtime(model, on)
        manifest, warnings = make_manifest(model, target, plan, overrides, wishes)
        if max_device_bytes is not None:
            check_fit(model, manifest, overrides, max_device_bytes)
        head = encode_manifest(manifest, model.header)
        final = output_path(output, default=Path(source).with_name(model.stem + (".rpk.zst" if compress else ".rpk")))
        planned = Conversion(
            ok=True,
            output=final,
            output_bytes=None,
            container=describe(final, manifest, model.header, len(head)),
            notes=(*summary_notes(model, manifest, overrides), *notes_on_runtime),
            warnings=(*warnings, *_warnings_on_the_name(final, compress)),
            verification=None,
            read_by=read_by(manifest.target, [record.layout_id for record in manifest.records]),
        )
        if dry_run:
            return planned

        from repack.storage.writer import write_container  # late: a dry run needs no NumPy

        size = len(head) + manifest.data_bytes
        room = 2 * size if compress else size  # the plain container lies beside the compressed one for a moment
        check_destination([final], room, force, inputs=[*model.paths, Path(plan)] if plan else model.paths)
        with Draft(final, read_next=compress or verify) as plain, Draft(final, read_next=verify) as compressed:
            draft = compressed if compress else plain
            digests, damage = write_container(model, manifest, head, plain, threads, progress)
            findings = _describe_damage(model, damage)
            if findings and not allow_damaged:
                raise _refusal(findings)
            if compress:
                size = _compress(plain, compressed, threads, progress)
            draft.finish()
            report = _verify_draft(draft, on, progress) if verify else None
            ok = report is None or report.ok
            if ok:
                draft.publish(force)
        return dataclasses.replace(
            planned,
            ok=ok,
            output=draft.final,
            output_bytes=size,
            container=describe(draft.final, manifest, model.header, len(head), digests),
            warnings=(*planned.warnings, *findings),
            verification=report,
        )


@contextlib.contextmanager
def _opened(path: StrPath) -> Iterator[ModelSource]:
    """The GGUF, or the one that a container holds."""
    try:
        model = Source(path)
    except MayBeContainerError:
        from repack.storage.stored_source import StoredSource  # late: it needs NumPy

        with ContainerFile(path) as container:
            yield StoredSource.checked(container)
    else:
        yield model


def _warnings_on_the_name(final: Path, compress: bool) -> Iterator[str]:
    is_named_compressed = final.name.lower().endswith(".zst")
    if compress and not is_named_compressed:
        yield f"{final} is compressed, and `zstd -d` and other programs expect that to end in .zst; add it"
    if is_named_compressed and not compress:
        yield f"{final} is named like a compressed file, and is none without " + option("compress", True)


def _describe_damage(model: ModelSource, damage: Sequence[Damage]) -> list[str]:
    findings = [f"{model.paths[one.spans[0].record.shard]}: {one.describe()}" for one in damage[:_MOST_FINDINGS]]
    if len(damage) > _MOST_FINDINGS:
        findings.append(f"{len(damage) - _MOST_FINDINGS:,} more places are damaged")
    return findings


def _refusal(findings: Sequence[str]) -> InputError:
    anyway = option("allow_damaged", True) + " converts it as it is"
    return InputError("; ".join(findings) + f"; the model is damaged, so {WRONGLY_MADE} (" + anyway + ")")


def _ask_runtime(model: ModelSource, on: DeviceOptions) -> tuple[Target, list[str]]:
    """Return a target that makes the runtime's choices, and notes on what they gain."""
    from repack.execution.workplace import Workplace  # late: these need NumPy
    from repack.planning.loading import notes_on_wishes
    from repack.planning.wishes import Wishes

    with Workplace(on) as place:
        wishes = Wishes(place.ggml(), model.header, model.records)
    return wishes, list(notes_on_wishes(model.records, wishes))


def _check_verifying(verify: bool, on: DeviceOptions) -> None:
    if not verify and on.runtime is None and (on.device is not None or on.via is not None):
        choosing = option("device") + " and " + option("via") + " choose where " + option("verify") + " runs"
        raise UsageError(choosing + "; add " + option("verify", True) + ", or drop them")


def _compress(plain: Draft, compressed: Draft, threads: int | None, progress: Progress | None) -> int:
    """Returns the compressed size."""
    from repack.storage import seekable  # late: most conversions need no zstd

    with contextlib.closing(InputFile(plain.path)) as file:
        return seekable.compress(file, compressed, threads, Meter(progress, "compressing", file.size))


def _keep_as(draft: Draft, suffix: str) -> None:
    """A container that does not pass is evidence, so it is kept, under a name that no pipeline ships."""
    name = f"{draft.final.name}.{suffix}"
    draft.final = draft.final.with_name(name)
    number = 1
    while draft.final.exists():
        number += 1
        draft.final = draft.final.with_name(f"{name}-{number}")
    draft.publish(force=False)


def _verify_draft(draft: Draft, on: DeviceOptions, progress: Progress | None) -> Verification:
    from repack.commands.verify import verify  # late: most conversions start no worker

    try:
        report = verify(
            draft.path, device=on.device, via=on.via, runtime=on.runtime, timeout=on.timeout, progress=progress
        )
    except (NoDeviceError, DriverError, OutputError) as error:
        _keep_as(draft, "unverified")
        message, private_name = message_of(error), f"{draft.path}: "
        cause = Message(message.removeprefix(private_name), for_command_line(message).removeprefix(private_name))
        error.args = (cause + f"; the container is kept as {draft.final}",)
        raise
    if not report.ok:
        _keep_as(draft, "failed")
    return dataclasses.replace(report, path=draft.final)
