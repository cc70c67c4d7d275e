"""What a container buys llama.cpp on this CPU, against the same build with the GGUF. Linux only.

    integrations/llama.cpp/fetch.sh FOLDER/llama.cpp
    cmake -S FOLDER/llama.cpp -B FOLDER/build -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF
    cmake --build FOLDER/build -j --target llama-completion llama-server llama-bench
    python benchmarks/llama_cpu.py FOLDER MODEL.gguf

A container is started with `repack run`, and the GGUF without. The FOLDER of integrations/llama.cpp/build.sh, with the
patch, will do too. It exits with 1 if any container's logits are not the GGUF's. A cold start is one from a file that
was just dropped from the page cache. The container is made beside the GGUF, so that both come from the same disk.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import repack
from repack.planning.targets import TARGETS

LOGITS_SOURCE = Path(__file__).parents[1] / "integrations" / "llama.cpp" / "logits.c"
REPACK = Path(sys.executable).with_name("repack")
PARTS = ("logits", "memory", "loads", "speed")
MB = 1_000_000
DATA_LIMIT = 400 * MB
SMALL_CONTEXT = ("-c", "256", "-b", "64")
PROMPT = "The capital of France is"
SERVER_START_SECONDS = 120
WITHOUT_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Way(NamedTuple):
    """A way to run the model."""

    label: str
    model: Path
    repacks: bool = True
    variables: tuple[str, ...] = ()  # with these, a container is started without Python

    @property
    def starter(self) -> list[str]:
        if self.variables:
            return ["env", *self.variables]
        return [str(REPACK), "run"] if self.model.suffix == ".rpk" else []


def spread(values: Sequence[float], digits: int) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def proportional_bytes(pid: int) -> int:
    """A process's memory, in which a page that n processes share counts for 1/n."""
    found = re.search(r"^Pss:\s+(\d+) kB", Path(f"/proc/{pid}/smaps_rollup").read_text(), re.MULTILINE)
    assert found
    return int(found[1]) * 1024


def drop_from_cache(path: Path) -> None:
    """Have Linux forget a file's pages. That needs no privilege, but spares those that a process has mapped."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_read_by_children() -> int:
    """What the child processes that have ended read from a disk, and not from the page cache."""
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock * 512


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def complete(server: subprocess.Popen[bytes], port: int, tokens: int) -> None:
    """Have a server generate some tokens, as soon as it can."""
    body = json.dumps({"prompt": PROMPT, "n_predict": tokens, "temperature": 0, "ignore_eos": True}).encode()
    deadline = time.monotonic() + SERVER_START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), WITHOUT_PROXY.open(f"http://127.0.0.1:{port}/completion", body):
            return
        time.sleep(0.005)
    sys.exit(f"llama-server did not answer: {' '.join(map(str, server.args))}")


@dataclass
class Build:
    folder: Path
    scratch: Path
    threads: int

    @property
    def programs(self) -> Path:
        return self.folder / "build" / "bin"

    def compile_logits(self) -> None:
        includes = [f"-I{self.folder / 'llama.cpp' / path}" for path in ("include", "ggml/include")]
        libraries = [f"-L{self.programs}", f"-Wl,-rpath,{self.programs}", "-lllama", "-lggml"]
        subprocess.run(["cc", LOGITS_SOURCE, "-o", self.scratch / "logits", *includes, *libraries], check=True)

    def logits(self, way: Way) -> tuple[bytes, dict[str, Any]]:
        """The logits, and what the run printed of its time and memory."""
        out = self.scratch / "logits.bin"
        options = ["-t", str(self.threads)] + ([] if way.repacks else ["-n"])
        done = subprocess.run([*way.starter, self.scratch / "logits", *options, way.model, out], capture_output=True)
        if done.returncode:
            sys.exit(done.stderr[-2000:].decode(errors="replace"))
        rebuilt = re.search(rb"repack: rebuilding (\d+)", done.stderr)
        return out.read_bytes(), json.loads(done.stdout) | {"rebuilt": int(rebuilt[1]) if rebuilt else 0}

    def command(self, program: str, way: Way, *options: str) -> list[str]:
        repacking = [] if way.repacks else ["--no-repack"]
        model = ["-m", str(way.model), "-t", str(self.threads)]
        return [*way.starter, str(self.programs / program), *model, *repacking, *options]

    def seconds_to_first_token(self, way: Way) -> float:
        """From the start of the command until a server has answered with one token."""
        start = time.monotonic()
        with self.server(way, tokens=1):
            return time.monotonic() - start

    def seconds_to_complete(self, way: Way) -> float:
        """Of a whole command that prints one token."""
        command = self.command("llama-completion", way, *SMALL_CONTEXT, "-no-cnv", "-p", PROMPT, "-n", "1")
        start = time.monotonic()
        subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
        return time.monotonic() - start

    def runs_under_data_limit(self, way: Way) -> bool:
        def set_limits() -> None:
            resource.setrlimit(resource.RLIMIT_DATA, (DATA_LIMIT, DATA_LIMIT))
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

        command = self.command("llama-completion", way, *SMALL_CONTEXT, "-no-cnv", "-p", PROMPT, "-n", "8")
        done = subprocess.run(command, preexec_fn=set_limits, stdin=subprocess.DEVNULL, capture_output=True)
        return done.returncode == 0

    def tokens_a_second(self, way: Way) -> tuple[float, float]:
        """Of a prompt, and of generation."""
        command = [*way.starter, str(self.programs / "llama-bench"), "-m", str(way.model), "-t", str(self.threads)]
        command += ["--repack", str(int(way.repacks)), "-p", "128", "-n", "64", "-r", "1", "-o", "json"]
        prompt, generation = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        return prompt["avg_ts"], generation["avg_ts"]

    @contextlib.contextmanager
    def server(self, way: Way, tokens: int = 64) -> Iterator[int]:
        """The process id of a server that has answered a request."""
        port = free_port()
        command = self.command("llama-server", way, *SMALL_CONTEXT, "--host", "127.0.0.1", "--port", str(port))
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            try:
                complete(process, port, tokens)
                yield process.pid
            finally:
                process.kill()


def compare_logits(build: Build, gguf: Path) -> bool:
    expected, _ = build.logits(Way("GGUF", gguf))
    print("| target | logits | tensors rebuilt | to the first token, s |\n|---|---|--:|--:|")
    all_equal = True
    for target in TARGETS:
        container = repack.convert(gguf, build.scratch / "each.rpk", target=target).output
        logits, figures = build.logits(Way(target, container))
        container.unlink()
        all_equal = all_equal and logits == expected
        verdict = "equal" if logits == expected else "DIFFERENT"
        print(f"| {target} | {verdict} | {figures['rebuilt']} | {figures['seconds']:.2f} |", flush=True)
    return all_equal


def measure_memory(build: Build, ways: Sequence[Way]) -> None:
    print(f"| from | anonymous, MB | under {DATA_LIMIT // MB} MB of data | one server, MB | two servers, MB |")
    print("|---|--:|---|--:|--:|")
    for way in ways:
        anonymous = build.logits(way)[1]["anonymous_bytes"]
        outcome = "runs" if build.runs_under_data_limit(way) else "fails"
        with build.server(way) as first:
            one = proportional_bytes(first)
            with build.server(way) as second:
                two = proportional_bytes(first) + proportional_bytes(second)
        print(f"| {way.label} | {anonymous / MB:.0f} | {outcome} | {one / MB:.0f} | {two / MB:.0f} |", flush=True)


def measure_speed(build: Build, ways: Sequence[Way], rounds: int) -> None:
    """The ways take turns, so that a change in the machine's load meets them all."""
    samples: dict[Way, list[tuple[float, float]]] = {way: [] for way in ways}
    for _ in range(rounds):
        for way in ways:
            samples[way].append(build.tokens_a_second(way))
    print("| from | prompt, tokens/s | generation, tokens/s |\n|---|--:|--:|")
    for way in ways:
        prompt, generation = zip(*samples[way], strict=True)
        print(f"| {way.label} | {spread(prompt, 0)} | {spread(generation, 1)} |")


def cold_load(build: Build, way: Way) -> tuple[float, float]:
    """The seconds until a server's first token, and the megabytes that it read."""
    # In a virtual machine, the first cold load also pays for memory that the host has taken back.
    drop_from_cache(way.model)
    build.seconds_to_first_token(way)
    drop_from_cache(way.model)
    read_before = bytes_read_by_children()
    return build.seconds_to_first_token(way), (bytes_read_by_children() - read_before) / MB


def warm_load(build: Build, way: Way) -> tuple[float, float]:
    """The seconds of a whole command, and until a server's first token."""
    build.seconds_to_complete(way)  # for the same reason
    return build.seconds_to_complete(way), build.seconds_to_first_token(way)


def measure_loads(build: Build, ways: Sequence[Way], rounds: int) -> None:
    """The ways take turns, as in `measure_speed`."""
    warm = [{way: warm_load(build, way) for way in ways} for _ in range(rounds)]
    cold = [{way: cold_load(build, way) for way in ways} for _ in range(rounds)]
    print("| from | one token, s | server, warm, s | cold, s | read when cold, MB |\n|---|--:|--:|--:|--:|")
    for way in ways:
        samples = [(*one[way], *other[way]) for one, other in zip(warm, cold, strict=True)]
        *seconds, megabytes = zip(*samples, strict=True)
        print(f"| {way.label} | {' | '.join(spread(each, 3) for each in seconds)} | {spread(megabytes, 0)} |")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="with llama.cpp's source in llama.cpp/, and its build in build/")
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=PARTS, action="append", help="may be given several times")
    options = parser.parse_args()
    parts = options.only or PARTS

    with tempfile.TemporaryDirectory(dir=options.gguf.resolve().parent) as scratch:
        build = Build(options.folder.resolve(), Path(scratch), options.threads)
        build.compile_logits()
        all_equal = "logits" not in parts or compare_logits(build, options.gguf)
        container = repack.convert(options.gguf, build.scratch / "model.rpk", runtime=str(build.programs)).output
        ways = [
            Way("GGUF", options.gguf),
            Way("GGUF, `--repack 0`", options.gguf, repacks=False),
            Way("container", container),
        ]
        if "memory" in parts:
            measure_memory(build, ways)
        if "loads" in parts:
            variables = tuple(f"{name}={value}" for name, value in repack.run_environment(base={}).items())
            ways_without_python = [
                Way("container, by `--print-env`", container, variables=variables),
                Way("the same, unchecked", container, variables=(*variables, "REPACK_SKIP_WEIGHT_CHECKS=1")),
            ]
            measure_loads(build, [*ways, *ways_without_python], options.rounds)
        if "speed" in parts:
            measure_speed(build, ways, options.rounds)
    return 0 if all_equal else 1


if __name__ == "__main__":
    sys.exit(main())
