"""Times `verify` and `selftest` as a user waits for them. Linux only.

python benchmarks/verify.py sample             the sample, with an empty cache of kernels and again
python benchmarks/verify.py mixture GIGABYTES  a generated mixture of experts, beside --checksums-only
python benchmarks/verify.py tensor MEGABYTES   a generated model of one q4_k matrix
python benchmarks/verify.py model MODEL.gguf   beside gguf.dequantize of the same file
python benchmarks/verify.py selftest           the `tiled` and `moe` layouts, with an empty cache
python benchmarks/verify.py shapes             with --runtime: a q4_k matrix, and ten times the rows and the columns

With --runtime /PATH/TO/BUILD, and perhaps --device, it times `verify --runtime` of the GGUF, in full and with --quick.
With --beside FOLDER, the repack in that checkout takes turns with this one, each on a container of its own making.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import generated

ROOT = Path(__file__).resolve().parents[1]
CACHES = ("CUDA_CACHE_PATH", "POCL_CACHE_DIR", "XDG_CACHE_HOME")
TENSOR_COLUMNS, Q4_K_ROW_BYTES = 4096, 2304
SHAPES = [(4096, 4096), (40960, 4096), (4096, 40960)]
PAUSE = 1.5  # seconds, in which a driver clears up after the last run's processes
DECODE = """
import gguf, sys, time
tensors = gguf.GGUFReader(sys.argv[1]).tensors
start = time.perf_counter()
for tensor in tensors:
    gguf.dequantize(tensor.data, tensor.tensor_type)
print(time.perf_counter() - start)
"""


class Repack(NamedTuple):
    checkout: Path
    folder: Path  # for its container and its caches

    @property
    def container(self) -> Path:
        return self.folder / "model.rpk"

    def start(self, *words: object) -> subprocess.Popen[bytes]:
        path = os.pathsep.join([str(self.checkout), os.environ.get("PYTHONPATH", "")])
        environment = os.environ | dict.fromkeys(CACHES, str(self.folder / "cache")) | {"PYTHONPATH": path}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
        command = [sys.executable, "-m", "repack", *map(str, words)]
        return subprocess.Popen(command, env=environment, cwd=self.folder, stdout=subprocess.DEVNULL)

    def seconds(self, *words: object) -> float:
        time.sleep(PAUSE)
        start = time.perf_counter()
        if self.start(*words).wait():
            raise SystemExit(f"failed in {self.checkout}: {words}")
        return time.perf_counter() - start

    def verify(self, *flags: str) -> float:
        return self.seconds("verify", self.container, *flags)


def family(process: int) -> Iterator[int]:
    yield process
    for task in Path(f"/proc/{process}/task").iterdir():
        for child in (task / "children").read_text().split():
            yield from family(int(child))


def peak_megabytes(repack: Repack) -> float:
    """Of all of verify's processes together, which share their libraries and the mapped container."""
    peak, process = 0, repack.start("verify", repack.container)
    while process.poll() is None:
        with contextlib.suppress(OSError, IndexError):  # a process has just ended
            summaries = [Path(f"/proc/{one}/smaps_rollup").read_text() for one in family(process.pid)]
            peak = max(peak, sum(int(summary.split("Pss:")[1].split()[0]) for summary in summaries))
        time.sleep(0.1)
    return peak * 1024 / 1e6


def in_turns(measures: dict[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """So that a change in the machine's load meets them all."""
    samples: dict[str, list[float]] = {name: [] for name in measures}
    for _ in range(rounds):
        for name, measure in measures.items():
            samples[name].append(measure())
    for name, values in samples.items():
        report(name, values)
    return samples


def report(name: str, values: list[float]) -> None:
    print(f"{name:50} {statistics.median(values):7.2f} ({min(values):.2f} to {max(values):.2f})", flush=True)


def source_for(what: str, argument: str | None, folder: Path) -> Path:
    if what == "mixture":
        return generated.write_model(folder / "model.gguf", generated.mixture(float(argument or 10)))
    if what == "tensor":
        rows = int(float(argument or 400) * 1e6 / Q4_K_ROW_BYTES)
        return generated.write_model(folder / "model.gguf", [("output.weight", "q4_k", (rows, TENSOR_COLUMNS))])
    return Path(argument).resolve() if argument else ROOT / "samples" / "granite-sample.gguf"


def dequantize_seconds(source: Path) -> float:
    return float(subprocess.check_output([sys.executable, "-c", DECODE, source]))


def processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure_runtime(repack: Repack, what: str, source: Path, flags: list[str], rounds: int) -> None:
    subprocess.run(["cat", source], stdout=subprocess.DEVNULL, check=True)  # into the page cache
    verify = partial(repack.seconds, "verify", source, *flags)
    report("--quick with an empty cache, s", [verify("--quick")])
    before = processor_seconds()
    verify()
    report("processor time of verify --runtime, s", [processor_seconds() - before])
    measures = {"verify --runtime, s": verify, "--quick, s": partial(verify, "--quick")}
    if what == "model":
        measures["gguf.dequantize, s"] = partial(dequantize_seconds, source)
    first, _, *decoding = in_turns(measures, rounds).values()
    for seconds in decoding:
        report("verify over gguf.dequantize", [own / other for own, other in zip(first, seconds, strict=True)])


def measure_shapes(repack: Repack, flags: list[str], rounds: int) -> None:
    measures: dict[str, Callable[[], float]] = {}
    for rows, columns in SHAPES:
        specs = [("blk.0.ffn_up.weight", "q4_k", (rows, columns))]
        source = generated.write_model(repack.folder / f"{rows}x{columns}.gguf", specs)
        measures[f"{rows} x {columns}, s"] = partial(repack.seconds, "verify", source, *flags)
    in_turns(measures, rounds)


def measure_verify(repacks: list[Repack], what: str, source: Path, rounds: int) -> None:
    for repack in repacks:
        repack.seconds("convert", source, "-o", repack.container)
        subprocess.run(["cat", repack.container], stdout=subprocess.DEVNULL, check=True)  # into the page cache
        report(f"{repack.checkout.name}: verify with an empty cache, s", [repack.verify()])
    measures = {f"{repack.checkout.name}: verify, s": repack.verify for repack in repacks}
    if what == "mixture":
        measures["--checksums-only, s"] = lambda: repacks[0].verify("--checksums-only")
    if what == "model":
        measures["gguf.dequantize, s"] = partial(dequantize_seconds, source)
    samples = in_turns(measures, rounds)
    if len(samples) > 1:
        first, *_, last = samples.values()
        report("the first over the last", [own / other for own, other in zip(first, last, strict=True)])
    report(f"{repacks[0].checkout.name}: peak memory, MB", [peak_megabytes(repacks[0])])


def measure_selftest(repacks: list[Repack]) -> None:
    for repack in repacks:
        for state in "with an empty cache", "again":
            seconds = repack.seconds("selftest", "--layout", "tiled.*", "--layout", "moe.*")
            report(f"{repack.checkout.name}: selftest {state}, s", [seconds])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["sample", "mixture", "tensor", "model", "selftest", "shapes"])
    parser.add_argument("argument", nargs="?")
    parser.add_argument("--beside", type=Path, action="append", default=[])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--runtime", metavar="BUILD")
    parser.add_argument("--device")
    options = parser.parse_args()
    if options.what == "shapes" and not options.runtime:
        parser.error("shapes needs --runtime")
    if options.runtime and (options.beside or options.what == "selftest"):
        parser.error("--runtime goes with neither --beside nor selftest")
    flags = ["--runtime", options.runtime, *(["--device", options.device] if options.device else [])]
    with tempfile.TemporaryDirectory() as scratch:
        repacks = [Repack(tree.resolve(), Path(tempfile.mkdtemp(dir=scratch))) for tree in (ROOT, *options.beside)]
        if options.what == "selftest":
            measure_selftest(repacks)
        elif options.what == "shapes":
            measure_shapes(repacks[0], flags, options.rounds)
        else:
            source = source_for(options.what, options.argument, Path(scratch))
            if options.runtime:
                measure_runtime(repacks[0], options.what, source, flags, options.rounds)
            else:
                measure_verify(repacks, options.what, source, options.rounds)


if __name__ == "__main__":
    main()
