"""What a program gets from the library on a GPU: a call beside its kernel and beside torch, and tokens a second.

python benchmarks/calls.py     needs torch with CUDA, and repack's `examples` extra
"""

from __future__ import annotations

import functools
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pyopencl.array
import pyopencl.tools
import torch

import repack

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import generate

TOKENS = (1, 16, 512)
MATRIX, BANK = (14336, 4096), (128, 768, 2048)
COPIES = 8  # which no cache holds
LLAMA_3_8B = {
    "general.architecture": "llama",
    "llama.block_count": 32,
    "llama.attention.head_count": 32,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
}
WIDTH, KEYS, HIDDEN, VOCABULARY = 4096, 1024, 14336, 128256


def microseconds(call: Callable[[int], object], finish: Callable[[], object]) -> float:
    """The median of five rounds, after one that warms up. `call` gets the copy of the weights to use."""

    def one_round() -> float:
        start = time.perf_counter()
        for turn in range(12 * COPIES):
            call(turn % COPIES)
        finish()
        return (time.perf_counter() - start) / (12 * COPIES)

    return 1e6 * statistics.median([one_round() for _ in range(6)][1:])


def of_torch(x: np.ndarray) -> dict[str, float]:
    weights = [torch.randn(MATRIX, device="cuda", dtype=torch.bfloat16) for _ in range(COPIES)]
    on_device = torch.from_numpy(x).cuda().bfloat16()

    def from_numpy(copy: int) -> object:
        return (torch.from_numpy(x).cuda().bfloat16() @ weights[copy].T).float().cpu().numpy()

    return {
        "torch": microseconds(lambda copy: on_device @ weights[copy].T, torch.cuda.synchronize),
        "torch, NumPy": microseconds(from_numpy, torch.cuda.synchronize),
    }


def other_calls(queue: cl.CommandQueue, matrices: list[repack.DeviceMatrix], x: np.ndarray) -> dict[str, float]:
    pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue))
    pooled, plain = cl.array.to_device(queue, x, allocator=pool), cl.array.to_device(queue, x)
    out = matrices[0].multiply(plain)
    prepared = [matrix.prepare(plain, out=out) for matrix in matrices]
    return {
        "prepared": microseconds(lambda copy: prepared[copy](), queue.finish),
        "with a pool": microseconds(lambda copy: matrices[copy].multiply(pooled), queue.finish),
        "with neither": microseconds(lambda copy: matrices[copy].multiply(plain), queue.finish),
    }


def print_calls(queue: cl.CommandQueue) -> None:
    tensor, device = repack.random_tensor("q4_k", MATRIX, layout="tiled"), repack.open_device(queue=queue)
    matrices = [device.load(tensor) for _ in range(COPIES)]
    for layout, shape in ("tiled.q4_k", MATRIX), ("trans4.q4_k", BANK):
        run = repack.bench(layouts=layout, shapes=[shape], tokens=TOKENS, require_gpu=True)
        if not run.ok:
            raise SystemExit(run.failures[0].message)
        for timing in run.timings:
            seconds = {"kernel": timing.seconds, "with out": timing.call_seconds, "NumPy": timing.numpy_call_seconds}
            times = {name: 1e6 * value for name, value in seconds.items()}
            if shape == MATRIX:
                x = np.random.default_rng(0).standard_normal((timing.tokens, shape[-1]), np.float32)
                times |= other_calls(queue, matrices, x) | of_torch(x)
            print(shape, f"N={timing.tokens}:", "; ".join(f"{name} {value:.1f} µs" for name, value in times.items()))


def random_llama() -> SimpleNamespace:
    """A model with the shapes of Llama 3 8B. Tensors of one shape share their planes, but each is loaded by itself."""
    matrix = functools.cache(lambda *shape: repack.random_tensor("q4_k", shape, layout="tiled"))
    norm = repack.Tensor("norm", "f32", (WIDTH,), "raw", {"raw": np.full(WIDTH, 0.1, np.float32)})
    layer = {"attn_norm": norm, "attn_q": matrix(WIDTH, WIDTH), "attn_output": matrix(WIDTH, WIDTH)}
    layer |= {"attn_k": matrix(KEYS, WIDTH), "attn_v": matrix(KEYS, WIDTH), "ffn_norm": norm}
    layer |= {"ffn_gate": matrix(HIDDEN, WIDTH), "ffn_up": matrix(HIDDEN, WIDTH), "ffn_down": matrix(WIDTH, HIDDEN)}
    tensors = {"token_embd": matrix(VOCABULARY, WIDTH), "output_norm": norm}
    for index in range(LLAMA_3_8B["llama.block_count"]):
        tensors |= {f"blk.{index}.{name}": tensor for name, tensor in layer.items()}
    return SimpleNamespace(metadata=LLAMA_3_8B, tensors={f"{name}.weight": each for name, each in tensors.items()})


def print_generation(queue: cl.CommandQueue) -> None:
    transformer = generate.Transformer(random_llama(), repack.open_device(queue=queue).load)
    arrivals: list[float] = []
    list(generate.timed(generate.greedy(transformer, [1], count=32, end=None), arrivals))
    print(f"generate.py, with the shapes of Llama 3 8B: {generate.tokens_a_second(arrivals):.1f} tokens a second")


def main() -> None:
    gpus = [gpu for platform in cl.get_platforms() for gpu in platform.get_devices() if gpu.type & cl.device_type.GPU]
    queue = cl.CommandQueue(cl.Context(gpus[:1]))
    print(f"{queue.device.name}, driver {queue.device.driver_version}, torch {torch.__version__}")
    print_calls(queue)
    print_generation(queue)


if __name__ == "__main__":
    main()
