"""Sources for programs without Python: a container's kernels, the agent and the runner."""

from __future__ import annotations

import contextlib
import posixpath
import re
from importlib import resources
from pathlib import Path

from repack.execution.options import DEFAULT_TIMEOUT, DeviceOptions
from repack.formats.errors import InputError
from repack.formats.messages import command
from repack.storage.container import Container
from repack.storage.drafts import Draft, check_destination, writing
from repack.storage.files import StrPath

_USUAL_TOKENS = 512


def _with_includes(name: str, included: set[str]) -> str:
    """Return a file of the package `kernels`, with each of its own headers in place of the first line that names it."""
    if name in included:
        return ""
    included.add(name)

    def header(include: re.Match[str]) -> str:
        return "\n" + _with_includes(posixpath.normpath(posixpath.join(posixpath.dirname(name), include[1])), included)

    text = resources.files("repack.kernels").joinpath(name).read_text("utf-8")
    return re.sub(r'^#include "(.*)"\n', header, text, flags=re.MULTILINE)


def agent_source(*, ggml: bool = False) -> str:
    """The C source of the agent that `via` talks to, or with `ggml` of the runner that `runtime` does, as one file."""
    return _with_includes("ggml/runner/main.c" if ggml else "remote/agent.c", included=set())


def export_kernels(
    path: StrPath,
    folder: StrPath,
    *,
    force: bool = False,
    launches: bool = False,
    tokens: int | None = None,
    device: int | str | None = None,
    via: str | None = None,
    portable: bool = False,
    tune: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
) -> tuple[Path, ...]:
    """Write the OpenCL sources that a container needs, each ready to compile, as `<kernel>[.<layout>].cl`.

    With `launches`, also write every kernel that the library would choose on a device for up to `tokens` tokens, by
    default 512, and launches.json, which says how it would launch them. `tokens`, or any option that is about the
    device, implies that.
    """
    from repack.commands.launches import describe_launches
    from repack.kernels.opencl.programs import exported_programs

    options = DeviceOptions(device, via, portable=portable, timeout=timeout)
    with Container(path) as container:
        layouts = {record.layout.id: record.layout for record in container.manifest.records if record.layout}
    for_opencl = [layout for layout in layouts.values() if layout.api == "opencl"]
    if not for_opencl:
        raise InputError(
            f"{path}: has no OpenCL layout, so it needs no OpenCL kernel; " + command("inspect") + " shows why"
        )
    texts = exported_programs(for_opencl)
    if launches or portable or tune or any(given is not None for given in (tokens, device, via)):
        texts |= describe_launches(Path(path), options, _USUAL_TOKENS if tokens is None else tokens, tune)
    files = {Path(folder, name): text.encode() for name, text in texts.items()}
    with writing(folder):
        Path(folder).mkdir(parents=True, exist_ok=True)
        changed = [file for file, data in files.items() if not file.is_file() or file.read_bytes() != data]
    if changed:
        check_destination(changed, nbytes=0, force=force, inputs=[Path(path)])
    with contextlib.ExitStack() as cleanup:
        for file in changed:
            draft = cleanup.enter_context(Draft(file))
            draft.create(0)
            draft.write(0, files[file])
            draft.finish()
            draft.publish(force)
    return tuple(files)
