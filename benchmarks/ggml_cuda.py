"""repack's OpenCL kernels beside ggml's CUDA backend on the same GPU, in one run of `bench --runtime`.

python benchmarks/ggml_cuda.py BUILD [--only SET] [--json FILE]     docs/reference/performance.md says how to build ggml
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import statistics
from collections.abc import Sequence
from pathlib import Path

import repack

TOKENS = (1, 2, 4, 8, 16, 64, 512)
# As `opencl-full` chooses them.
SMALL_BLOCKS = ["trans4.q4_0", "moe.q8_0", "trans4.mxfp4"]
FOR_ANY_SHAPE = [*SMALL_BLOCKS, "trans4.iq4_xs", "trans4.q2_k"]
HEAD = (151936, 4096)
FITTED = [
    (["tiled.q4_k", "tiled.q6_k", *FOR_ANY_SHAPE], [HEAD, (14336, 4096), (4096, 14336), (1024, 4096)]),
    (["trans4.q4_k", "trans4.q6_k", *FOR_ANY_SHAPE], [(128, 768, 2048)]),
]
# By the cost rule's fit: layers of Qwen2.5 7B, Phi-3 mini, Mistral Nemo and Gemma 2 9B.
UNSEEN_SHAPES = [(3584, 18944), (9216, 3072), (5120, 4096), (2048, 3584)]
UNSEEN = [(["tiled.q4_k", "tiled.q6_k", "trans4.q4_0", "moe.q8_0"], UNSEEN_SHAPES)]
SETS = {"fitted": FITTED, "unseen": UNSEEN}
SHORT, EMPTY_LAUNCH = 15e-6, 3.5e-6  # seconds; a short product is behind only by more than a launch with an event


def ratio(timing: repack.Timing) -> float:
    return timing.seconds / timing.runtime_seconds


def is_behind(timing: repack.Timing) -> bool:
    return timing.seconds > timing.runtime_seconds + (EMPTY_LAUNCH if timing.runtime_seconds < SHORT else 0)


def print_row(name: str, cells: Sequence[str]) -> None:
    print("|", " | ".join([name, *cells]), "|")


def print_tables(timings: Sequence[repack.Timing]) -> None:
    def means(some: Sequence[repack.Timing]) -> list[str]:
        return [f"{statistics.geometric_mean(ratio(t) for t in some if t.tokens == n):.2f}" for n in TOKENS]

    print_row("repack's time over ggml's, at N =", list(map(str, TOKENS)))
    print_row("all", means(timings))
    for shape in dict.fromkeys(timing.shape for timing in timings):
        print_row(" × ".join(map(str, shape)), means([timing for timing in timings if timing.shape == shape]))
    for kind in dict.fromkeys(timing.layout.partition(".")[2] for timing in timings):
        print_row(kind, means([timing for timing in timings if timing.layout.endswith(f".{kind}")]))
    print_row("the worst", [f"{max(ratio(t) for t in timings if t.tokens == n):.2f}" for n in TOKENS])
    print_row("cases behind", [str(sum(is_behind(t) for t in timings if t.tokens == n)) for n in TOKENS])
    for timing in timings:
        if timing.shape[1:] == HEAD and timing.tokens == 1:
            print(f"the head in {timing.layout} reaches {timing.share_of_copy:.0%} of the copy")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--only", choices=SETS)
    options = parser.parse_args()
    results = {}
    for name in [options.only] if options.only else SETS:
        timings = []
        for layouts, shapes in SETS[name]:
            run = repack.bench(layouts=layouts, shapes=shapes, tokens=TOKENS, runtime=options.build, device="CUDA0")
            if not run.ok:
                raise SystemExit(run.failures[0].message)
            timings += run.timings
        print(
            f"\n{name} shapes on {run.device.name}, driver {run.device.driver}: copy {run.copy_gb_per_second:.0f} GB/s"
        )
        print_tables(timings)
        results |= {"device": run.device.name, name: list(map(dataclasses.asdict, timings))}
        if options.json:
            options.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
