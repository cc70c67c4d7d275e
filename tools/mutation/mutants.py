"""A mutant is one edit to one kernel's program for one layout. This draws them, evenly and by a seed."""

from __future__ import annotations

import functools
import math
import random
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from importlib import resources
from pathlib import Path

from mutation.edits import OPENCL_PREAMBLE, possible_edits
from repack.formats.layouts.for_raw import KERNEL_LAYOUTS
from repack.kernels.device import Program

_FOLDERS = {"opencl": "cl", "vulkan": "wgsl"}  # also the files' suffixes


@functools.cache
def source_files(api: str) -> dict[str, str]:
    """The texts that the library runs, by their paths in the repository."""
    root = Path(str(resources.files("repack.kernels")))
    paths = sorted(path.relative_to(root) for path in (root / api / _FOLDERS[api]).rglob(f"*.{_FOLDERS[api]}"))
    return {f"kernels/{path}": (root / path).read_text("utf-8") for path in paths if "checks" not in path.parts}


@dataclass(frozen=True)
class Mutant:
    layout: str
    kernel: str  # its label, such as "matvec[moe.q4_k]" or "route"
    kind: str
    file: str
    line: int
    before: str  # whole lines
    after: str

    def applied_to(self, source: str) -> str:
        """The lines are found by their text, so that a mutant outlives changes elsewhere in its file."""
        api = KERNEL_LAYOUTS[self.layout].api
        text = source_files(api)[self.file]
        lines = text.split("\n")
        wanted = self.before.split("\n")
        places = [first for first in range(len(lines)) if lines[first : first + len(wanted)] == wanted]
        if not places or text not in source:
            raise LookupError(f"{self.kernel} no longer has this line of {self.file}: {self.before.strip()}")
        first = min(places, key=lambda place: abs(place + 1 - self.line))
        lines[first : first + len(wanted)] = [self.after]
        return (OPENCL_PREAMBLE if api == "opencl" else "") + source.replace(text, "\n".join(lines))


def all_mutants(layout: str, program: Program) -> Iterator[Mutant]:
    api, source = KERNEL_LAYOUTS[layout].api, program.source
    edits = list(possible_edits(source, program.entry, api))
    for file, text in source_files(api).items():
        offset = source.find(text)
        for edit in edits:
            if 0 <= offset <= edit.start < offset + len(text):
                start, end = source.rfind("\n", 0, edit.start) + 1, source.index("\n", edit.end)
                after = source[start : edit.start] + edit.text + source[edit.end : end]
                line = source.count("\n", offset, start) + 1
                yield Mutant(layout, program.label, edit.kind, file, line, source[start:end], after)


def _is_dealt_to_its_layout(mutant: Mutant, seed: int) -> bool:
    """All layouts share kernels such as `route`. Each of their mutants goes to one layout, so none counts twice."""
    if mutant.layout in mutant.kernel:
        return True
    peers = [layout.id for layout in KERNEL_LAYOUTS.values() if layout.api == KERNEL_LAYOUTS[mutant.layout].api]
    number = zlib.crc32(f"{seed} {mutant.kernel} {mutant.line} {mutant.after}".encode())
    return peers[number % len(peers)] == mutant.layout


def draw(
    layout: str, programs: Sequence[Program], seed: int, count: int, globs: Sequence[str] = ("*",)
) -> list[Mutant]:
    """A larger count gives the same mutants first. They lie in the files that match `globs`.

    Each draw takes a file, then a kind of edit, then a kernel that has such edits there. A file's weight is the square
    root of its edits: by their number small files would be missed, and with equal weights they would be repeated.
    """
    pool: dict[str, list[Mutant]] = defaultdict(list)
    for program in sorted(programs, key=lambda program: program.label):
        for mutant in dict.fromkeys(all_mutants(layout, program)):
            if any(fnmatchcase(mutant.file, glob) for glob in globs):
                pool[mutant.file].append(mutant)
    weights = {file: math.sqrt(len({(each.line, each.after) for each in pool[file]})) for file in pool}
    pool = {file: [mutant for mutant in pool[file] if _is_dealt_to_its_layout(mutant, seed)] for file in pool}

    rng = random.Random(f"{seed} {layout}")
    drawn: list[Mutant] = []
    while len(drawn) < count and (files := [file for file in pool if pool[file]]):
        (file,) = rng.choices(files, [weights[file] for file in files])
        kind = rng.choice(sorted({mutant.kind for mutant in pool[file]}))
        of_kind = [mutant for mutant in pool[file] if mutant.kind == kind]
        kernel = rng.choice(sorted({mutant.kernel for mutant in of_kind}))
        drawn.append(rng.choice([mutant for mutant in of_kind if mutant.kernel == kernel]))
        pool[file].remove(drawn[-1])
    return drawn
