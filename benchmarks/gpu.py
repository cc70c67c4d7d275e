"""repack's kernels without tensor cores beside llama.cpp's for Adreno and torch's bf16, on an NVIDIA GPU.

Every result is checked first.

python benchmarks/gpu.py LLAMA_CPP_CHECKOUT
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from generated import write_model

import repack
from repack.benchmark.timing import Workload, copy_bandwidth, seconds_each
from repack.execution.options import DEFAULT_TIMEOUT
from repack.formats.geometry import Dims
from repack.formats.layouts import LAYOUTS
from repack.kernels import discovery

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
from llama_kernels import adapters
from llama_kernels.device import Device

HEAD = Dims(experts=1, rows=151936, columns=4096)
BANK = Dims(experts=128, rows=768, columns=2048)
LAYERS = [Dims(1, 4096, 4096), Dims(1, 3584, 18944), Dims(1, 9216, 3072)]  # of Llama 3 8B, Qwen2.5 7B and Phi-3
PICKS = 8  # of each token, as in a Workload
PAST_THE_CACHE = 256 << 20
CASES = [
    *((f"tiled.{kind}", layer, (1, 2, 4, 8, 16, 64, 512)) for kind in ("q4_k", "q6_k") for layer in LAYERS),
    *((f"tiled.{kind}", HEAD, (1, 16, 512)) for kind in ("q4_k", "q6_k")),
    *((f"{family}.q4_k", BANK, (1, 512)) for family in ("moe", "trans4")),
    ("moe.q8_0", BANK, (1, 512)),
]


def torch_seconds(dims: Dims, tokens: int) -> float:
    """A replayed graph, on weights that rotate past the cache. For a bank, torch is spared all routing."""
    experts = min(dims.experts, PICKS * tokens)
    bf16_bytes = 2 * experts * dims.rows * dims.columns
    copies = PAST_THE_CACHE // bf16_bytes + 1
    weights = torch.randn(copies, experts, dims.rows, dims.columns, device="cuda", dtype=torch.bfloat16)
    rows = tokens if dims.experts == 1 else PICKS * tokens // experts
    x = torch.randn(experts, rows, dims.columns, device="cuda", dtype=torch.bfloat16)

    def product(turn: int) -> Any:
        bank = weights[turn % copies]
        return torch.nn.functional.linear(x[0], bank[0]) if dims.experts == 1 else torch.bmm(x, bank.mT)

    product(0)
    graph = torch.cuda.CUDAGraph()
    repeats = max(16, copies)
    with torch.cuda.graph(graph):
        for turn in range(repeats):
            product(turn)
    times: list[float] = []
    for _ in range(5):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3 / repeats)
    return statistics.median(times)


def llama_kernel(llama: Device, workload: Workload, tokens: int) -> adapters.Kernel | None:
    """The one to compare with, if the checkout has one."""
    for kernel in adapters.GEMVS if tokens == 1 else adapters.GEMMS:
        if kernel.layout == workload.layout.id and (llama.folder / kernel.file).exists():
            return kernel
    return None


def llama_seconds(llama: Device, workload: Workload, tensor: repack.Tensor, tokens: int) -> float | None:
    """The host routes, gathers and quantises, so only the multiplication is timed."""
    dims, ids = workload.dims, workload.picks(tokens)
    x = workload.rng.standard_normal((tokens, dims.columns), np.float32)
    kernel = llama_kernel(llama, workload, tokens)
    if not kernel:
        return None
    launch = adapters.Matrix(llama, kernel, tensor).prepare(x, ids)
    seconds = seconds_each(workload.suite, lambda turn: launch.enqueue())
    y = launch.result()
    rows = np.linspace(0, dims.rows - 1, 256).astype(int)
    positions = np.unique(np.linspace(0, ids.size - 1, 16).astype(int))
    expert_ids, picks = ids.reshape(-1).tolist(), ids.shape[1]
    right = np.stack([tensor.dequantize(rows, expert_ids[p]).astype(np.float64) @ x[p // picks] for p in positions])
    error = np.linalg.norm(y[np.ix_(positions, rows)] - right) / np.linalg.norm(right)
    if not np.isfinite(y).all() or error > (1e-2 if kernel.takes_q8_1 else 1e-5):  # q8_1 costs about 0.5%
        raise SystemExit(f"llama.cpp's kernel is wrong on {tensor.layout}: relative error {error:g}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    options = parser.parse_args()
    device: Any = discovery.open_device("opencl", "nvidia", via=None, timeout=DEFAULT_TIMEOUT)
    suite = discovery.suite_for(device)
    suite.features -= {"mma"}
    llama = Device(device.queue, options.checkout, as_shipped=False)
    copy = copy_bandwidth(suite)
    print(f"{device.info.name}, driver {device.info.driver}: copy {copy:.0f} GB/s. Times in ms.")
    print("layout shape tokens kernel | repack llama.cpp torch | share of copy")
    for layout, dims, batches in CASES:
        family, kind = layout.split(".")
        shape = (dims.rows, dims.columns) if dims.experts == 1 else dims
        with tempfile.TemporaryDirectory() as folder:
            source = write_model(Path(folder, "model.gguf"), [("w", kind, shape)])
            tensor = repack.open(repack.convert(source, layouts={"w": family}).output).tensors["w"]
        workload = Workload(suite, LAYOUTS[layout], dims, repack.unpack(tensor.planes, layout, tensor.shape))
        if failure := workload.check():
            raise SystemExit(f"{layout} {dims}: {failure}")
        for tokens in batches:
            measured = workload.time(tokens)
            times = {
                "repack": measured.seconds,
                "llama.cpp": llama_seconds(llama, workload, tensor, tokens),
                "torch": torch_seconds(dims, tokens),
            }
            cells = " ".join(f"{1e3 * time:8.4f}" if time else "       -" for time in times.values())
            sizes = "x".join(map(str, dims))
            share = 1e-9 * measured.weight_bytes / measured.seconds / copy
            print(f"{layout:12} {sizes:14} {tokens:3} {measured.kernel:17} {cells} {share:4.0%}")


if __name__ == "__main__":
    main()
