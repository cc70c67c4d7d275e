"""How long llama.cpp takes to load a GGUF and its container, as an emulated Adreno 830.

    python benchmarks/llama_adreno.py MODEL.gguf

It needs what the tests of that backend need, and shares their builds. See docs/reference/llama-cpp-adreno.md.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import pytest

import repack

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from upstream.emulator import ADRENO_830, ADRENO_TARGET, Emulator


def measure(gguf: Path, scratch: Path, rounds: int) -> None:
    """The files take turns, so that a change in the machine's load meets both."""
    emulator = Emulator(scratch)
    container = repack.convert(gguf, scratch / "model.rpk", target=ADRENO_TARGET).output
    models = {"the GGUF": gguf, f"a container for `{ADRENO_TARGET}`": container}
    samples: dict[str, list[tuple[float, int]]] = {label: [] for label in models}
    for _ in range(rounds):
        for label, model in models.items():
            run, trace = emulator.load(ADRENO_830, model)
            if not run.figures or not trace.buffers:
                sys.exit(f"the backend did not load {label}:\n{run.log[-2000:]}")
            samples[label].append((run.figures["seconds"], run.figures["peak_bytes"]))
    print("| from | seconds | peak memory |\n|---|--:|--:|")
    for label, loads in samples.items():
        seconds, peak = map(statistics.median, zip(*loads, strict=True))
        print(f"| {label} | {seconds:.1f} | {peak / 2**20:,.0f} MiB |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            measure(options.gguf, Path(scratch), options.rounds)
        except (pytest.skip.Exception, pytest.fail.Exception) as lack:  # how the tests' helpers say what is missing
            sys.exit(lack.msg)


if __name__ == "__main__":
    main()
