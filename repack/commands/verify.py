"""`verify`: proves a container's bytes, its weights on a device, and the kernels that read them."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
import time
from collections.abc import Iterable
from pathlib import Path

from repack.execution.options import DEFAULT_TIMEOUT, DeviceOptions
from repack.execution.pool import Pool
from repack.execution.progress import Progress
from repack.formats.errors import DamagedError, DriverError, InputError
from repack.formats.messages import message_of, option
from repack.storage.files import StrPath, naming, unchanging
from repack.verification.caveats import caveats
from repack.verification.options import VerifyOptions
from repack.verification.reports import Failure, Verification


def _check_gguf(options: VerifyOptions, progress: Progress | None) -> Verification:
    from repack.storage.source import Source
    from repack.verification.selection import chosen_records
    from repack.verification.stored.health import check_plain_gguf
    from repack.verification.summary import summarize

    model = Source(options.path)
    chosen = chosen_records(model.records, options, lambda record: record.name)
    report = summarize(check_plain_gguf(model, options, chosen, progress))
    conclusion = "It has no holes, NaNs or infinities. A GGUF has no digests, so other damage would not show."
    return dataclasses.replace(report, conclusion=conclusion if report.ok else None)


def _check_container(options: VerifyOptions, pool: Pool | None, progress: Progress | None) -> Verification:
    # Late, so that the pool's processes load their modules at the same time as this one.
    from repack.storage.container import Container
    from repack.storage.container_file import IsGgufError
    from repack.verification.selection import chosen_records
    from repack.verification.stored.container import StoredChecks
    from repack.verification.summary import summarize, turned_away, unopened

    try:
        container = Container(options.path)
    except DamagedError as error:
        return unopened(options, Failure("bytes", message_of(error)))
    except IsGgufError as error:
        if options.checksums_only:
            return _check_gguf(options, progress)
        raise InputError(message_of(error) + ", or check your own ggml build on it with " + option("runtime")) from None
    with container:
        records = container.manifest.records
        chosen = chosen_records(records, options, lambda record: (record.layout_id, record.type, record.shape))
        stored = StoredChecks(container, options, chosen)
        if stored.findings.failures:
            return turned_away(stored.findings)
        if pool:
            from repack.verification.on_device.container import check_on_devices

            check_on_devices(stored, pool, progress)
        else:
            stored.check_on_host(progress)
    return summarize(stored.findings)


def _run(options: VerifyOptions, progress: Progress | None) -> Verification:
    if options.on.runtime is not None:
        from repack.verification.on_host.model import verify_in_runtime

        return verify_in_runtime(options, progress)
    with contextlib.nullcontext() if options.checksums_only else Pool(options.on) as pool:
        return _check_container(options, pool, progress)


def verify(
    path: StrPath,
    *,
    device: int | str | None = None,
    via: str | None = None,
    require_gpu: bool = False,
    source: StrPath | None = None,
    expect: str | None = None,
    tensors: str | Iterable[str] = (),
    quick: bool = False,
    checksums_only: bool = False,
    portable: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    progress: Progress | None = None,
    min_coverage: float | None = None,
    runtime: str | None = None,
    tokens: int | Iterable[int] = (),
    save_failure: StrPath | None = None,
) -> Verification:
    """Check a container's bytes, weights and kernels. The arguments are the flags of `repack verify`.

    A wrong digest, weight or result is no exception: look at `ok`. The driver runs in other processes, so that its
    crash, or `timeout` seconds of its silence, is a DriverError. With `runtime`, a build of llama.cpp, the kernels
    are that build's, and `path` may also be a plain GGUF.
    """
    options = VerifyOptions(
        path=Path(path),
        on=DeviceOptions(device, via, runtime, require_gpu, portable, timeout),
        source=None if source is None else Path(source),
        expect=expect and expect.strip().lower(),
        tensors=(tensors,) if isinstance(tensors, str) else tuple(tensors),
        quick=quick,
        checksums_only=checksums_only,
        min_coverage=None if min_coverage is None else float(min_coverage),
        tokens=tuple(map(operator.index, tokens if isinstance(tokens, Iterable) else [tokens])),
        save_failure=None if save_failure is None else Path(save_failure),
    )
    start = time.monotonic()
    # A worker maps the file. If that is cut short, the worker dies of SIGBUS, just as if the driver had crashed.
    with unchanging(options.path), naming(options.path, DriverError):
        report = _run(options, progress)
    return dataclasses.replace(report, seconds=time.monotonic() - start, caveats=tuple(caveats(report)))
