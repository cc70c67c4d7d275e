"""`bench`: checks and times the kernels, beside a runtime's if there is one."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Sequence

from repack.benchmark.choices import Work, chosen_tokens, chosen_work
from repack.benchmark.ggml_timing import with_runtime_times
from repack.benchmark.reports import Benchmark
from repack.benchmark.timing import time_device
from repack.execution.options import DEFAULT_TIMEOUT, DeviceOptions
from repack.execution.progress import Meter, Progress
from repack.execution.workers import start_worker
from repack.execution.workplace import Workplace
from repack.formats.errors import UsageError
from repack.formats.layouts.for_raw import KERNEL_LAYOUTS
from repack.formats.messages import option
from repack.storage.container import Container
from repack.storage.files import StrPath


def _open(work: Sequence[Work], place: Workplace) -> list[Work]:
    """Open a device, and return the work that is for its API."""
    apis = {KERNEL_LAYOUTS[one.layout].api for one in work}
    info = place.open(apis.pop() if len(apis) == 1 else None)
    return [one for one in work if KERNEL_LAYOUTS[one.layout].api == info.api]


def _time_own_kernels(
    options: DeviceOptions, asked: Sequence[Work], tokens: tuple[int, ...], tune: bool, progress: Progress | None
) -> Benchmark:
    with contextlib.closing(start_worker(options)) as worker:
        work = worker.call(functools.partial(_open, asked))
        job = functools.partial(time_device, work, tokens, tune)
        return worker.call(job, Meter(progress, "timing", len(work)).advance)


def bench(
    path: StrPath | None = None,
    *,
    layouts: str | Iterable[str] = (),
    device: int | str | None = None,
    via: str | None = None,
    portable: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    progress: Progress | None = None,
    shapes: Iterable[Sequence[int]] = (),
    tokens: int | Iterable[int] = (),
    runtime: str | None = None,
    own_device: int | str | None = None,
    require_gpu: bool = False,
    tune: bool = False,
) -> Benchmark:
    """Check and time the products of each layout: in the given `shapes`, a container's, or standard ones.

    `layouts` are globs of layout ids. With `runtime`, a build of llama.cpp, that build times the same
    products. `device` is then one of that build's, as in `verify`, and `own_device` is the one for repack's kernels.
    """
    if runtime is None and own_device is not None:
        raise UsageError(
            option("own_device") + " is only for use with " + option("runtime") + "; use " + option("device")
        )
    for_own_kernels = device if runtime is None else own_device
    own = DeviceOptions(for_own_kernels, via, require_gpu=require_gpu, portable=portable, timeout=timeout)
    with contextlib.nullcontext() if path is None else Container(path) as container:
        work, batches = chosen_work(container, layouts, shapes), chosen_tokens(tokens)
    with Workplace(DeviceOptions(device, runtime=runtime, require_gpu=require_gpu, timeout=timeout)) as place:
        ggml = None if runtime is None else place.ggml(for_timing=True)  # first, to fail early
        result = _time_own_kernels(own, work, batches, tune, progress)
        if ggml:
            timings = tuple(with_runtime_times(result.timings, ggml, progress))
            result = dataclasses.replace(result, timings=timings, runtime_device=ggml.info)
    return dataclasses.replace(result, id=container.id if container else None)
