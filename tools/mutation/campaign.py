"""Shares mutants and time out among the layouts, and runs each layout's in a worker."""

from __future__ import annotations

import contextlib
import fnmatch
import math
import random
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mutation import mutants
from mutation.judging import Judge
from mutation.results import Result, Setup
from repack.formats.layouts.for_raw import KERNEL_LAYOUTS

_LAYOUT_WEIGHTS = {"opencl": 1, "vulkan": 4}  # Vulkan has few layouts, and a third of the code

Record = Callable[[Result], None]


def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="mutation-")


@contextlib.contextmanager
def _judge(setup: Setup, layout: str, caches: str) -> Iterator[Judge]:
    with _temporary_folder() as folder, Judge(setup, layout, Path(folder), Path(caches)) as judge:
        yield judge


def _shares(layouts: Sequence[str], count: int, seed: int) -> Counter[str]:
    turns = [layout for layout in layouts for _ in range(_LAYOUT_WEIGHTS[KERNEL_LAYOUTS[layout].api])]
    random.Random(seed).shuffle(turns)
    return Counter(turns[index % len(turns)] for index in range(count))


def run(
    setup: Setup,
    layouts: Sequence[str],
    count: int,
    record: Record,
    *,
    kernels: Sequence[str] = ("*",),
    files: Sequence[str] = ("*",),
    done: Collection[Result] = (),
    seconds: float = math.inf,
    jobs: int = 1,
    verify_all: bool = False,
) -> None:
    """Judge `count` mutants, less those that are `done`. Where `seconds` are too few, every layout gets fewer."""
    shares = _shares(layouts, count, setup.seed)
    done_ids = {result.id for result in done}
    waiting = shares - Counter(result.mutant.layout for result in done if result.setup == setup)
    end = time.monotonic() + seconds
    lock, stopping = threading.Lock(), threading.Event()

    def run_layout(layout: str) -> None:
        with lock:
            now = time.monotonic()
            deadline = now + (end - now) * min(1, jobs * waiting[layout] / waiting.total())
            del waiting[layout]
        if stopping.is_set() or now >= end:
            return
        with _judge(setup, layout, caches) as judge:
            labels = {label for glob in kernels for label in fnmatch.filter(judge.programs, glob)}
            programs = [judge.programs[label] for label in labels]
            for mutant in mutants.draw(layout, programs, setup.seed, shares[layout], files):
                if setup.id_of(mutant) in done_ids:
                    continue
                result = judge.judge(mutant, verify_all)
                with lock:
                    record(result)
                if stopping.is_set() or time.monotonic() >= deadline:
                    return

    with _temporary_folder() as caches, ThreadPoolExecutor(jobs) as pool:
        try:
            list(pool.map(run_layout, list(waiting)))
        finally:
            stopping.set()


def rerun(results: Iterable[Result], record: Record) -> None:
    """Judge these mutants again, with the code as it is now."""
    groups = defaultdict(list)
    for result in results:
        groups[result.setup, result.mutant.layout].append(result.mutant)
    for (setup, layout), group in groups.items():
        with _temporary_folder() as caches, _judge(setup, layout, caches) as judge:
            for mutant in group:
                record(judge.judge(mutant, verify_all=True))
