"""How close a container's logits are to llama.cpp's, and to plain f32. docs/reference/quality.md has the results.

    LLAMA_CPP_PREFIX=DIR python benchmarks/quality.py MODEL.gguf...

DIR holds bin/llama-results. Each model is converted into a temporary folder, and reads quality.txt once in each way.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np

import repack
from repack.formats.layouts import LAYOUTS
from repack.verification.on_device import oracle
from repack.verification.on_device.bf16 import to_bf16

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
from generate import Array, HostMatrix, Loader, Transformer, Vocabulary, on_device

# Under 32 tokens a step, llama.cpp multiplies by its own int8 kernels, where a larger batch may go to BLAS in f32.
# With an f32 cache too, it rounds at the same places as repack's kernels do.
LIKE_FOR_LIKE = ("--ubatch-size", "16", "--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")


def llama_cpp(prefix: Path, model: Path, vocabulary: Vocabulary, text: str, *options: str) -> tuple[list[int], Array]:
    """The text's tokens, and llama.cpp's logits after each, on the CPU."""
    while len(vocabulary.encode(text)) % 4:  # on any other count, llama-results allocates too little and aborts
        text = text[:-1]
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "results.gguf")
        command = [str(prefix / "bin" / "llama-results"), "--model", str(model), "--output", str(output)]
        command += ["--prompt", text, "--ctx-size", "2048", "--threads", "1", "--device", "none", *options]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise RuntimeError(f"llama-results failed on {model}:\n{done.stderr[-2000:]}")
        tokens, logits = (np.array(tensor.data) for tensor in gguf.GGUFReader(output).tensors)
    if tokens.tolist() != vocabulary.encode(text):
        raise RuntimeError(f"the example and llama.cpp cut the text into different tokens for {model}")
    return tokens.tolist(), logits.reshape(len(tokens), -1)


class PlainMatrix(HostMatrix):
    """f32 weights that are decoded for each use, since a whole model of them may not fit."""

    @property
    def weights(self) -> Array:
        return self.dequantize()


class Bf16Matrix(PlainMatrix):
    """What `verify` requires of the products in bf16, on the host."""

    def __init__(self, tensor: repack.Tensor) -> None:
        super().__init__(tensor)
        self.tensor = tensor

    @property
    def weights(self) -> Array:
        tensor = self.tensor
        blocks = repack.unpack(tensor.planes, tensor.layout, tensor.shape)
        matrices = blocks.reshape(-1, *blocks.shape[-2:])
        return np.stack([oracle.bf16_weights(LAYOUTS[tensor.layout], rows) for rows in matrices]).reshape(tensor.shape)

    def multiply(self, x: Array, experts: Array | None = None) -> Array:
        return super().multiply(to_bf16(x), experts)


def in_bf16(tensor: repack.Tensor) -> PlainMatrix:
    return Bf16Matrix(tensor) if tensor.api else PlainMatrix(tensor)


def as_kernels_decode(load: Loader) -> Loader:
    """f32 products of the weights that the kernels see, so that only a layout's rounding differs from plain f32."""

    def load_plain(tensor: repack.Tensor) -> PlainMatrix:
        matrix = PlainMatrix(tensor)
        matrix.dequantize = load(tensor).dequantize
        return matrix

    return load_plain


def logits(model: repack.Model, load: Loader, tokens: list[int]) -> Array:
    transformer = Transformer(model, load)
    return np.asarray(transformer.logits(transformer.read(tokens)))


def log_probabilities(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def closeness(reference: Array, other: Array) -> tuple[float, float]:
    """The share of positions with the same likeliest token, and the mean KL(reference ‖ other) in nats."""
    p, q = log_probabilities(reference), log_probabilities(other)
    return float(np.mean(p.argmax(-1) == q.argmax(-1))), float(np.mean(np.sum(np.exp(p) * (p - q), -1)))


def measure(prefix: Path, source: Path, text: str, load: Loader) -> tuple[list[int], dict[str, Array]]:
    with tempfile.TemporaryDirectory() as folder:

        def converted(target: str) -> repack.Model:
            return repack.open(repack.convert(source, Path(folder, f"{target}.rpk"), target=target).output)

        flat, exact = converted("opencl"), converted("opencl-full")
        vocabulary = Vocabulary(flat.metadata)
        runs = {}
        tokens, runs["llama.cpp"] = llama_cpp(prefix, source, vocabulary, text, *LIKE_FOR_LIKE)
        _, runs["llama.cpp, default settings"] = llama_cpp(prefix, source, vocabulary, text)
        runs["f32"] = logits(flat, PlainMatrix, tokens)
        runs["repack, opencl"] = logits(flat, load, tokens)
        runs["repack, opencl-full"] = logits(exact, load, tokens)
        runs["f32 with moe's scales"] = logits(flat, as_kernels_decode(load), tokens)
        runs["bf16"] = logits(exact, in_bf16, tokens)
    return tokens, runs


def report(name: str, tokens: list[int], runs: dict[str, Array]) -> None:
    print(f"\n### {name}, {len(tokens)} tokens\n")
    print("| run | top-1, llama.cpp | KL, llama.cpp | top-1, f32 | KL, f32 | perplexity |\n|---|--:|--:|--:|--:|--:|")
    for run, values in runs.items():
        cells = [run]
        for reference in "llama.cpp", "f32":
            agreement, divergence = closeness(runs[reference], values)
            cells += ["", ""] if run == reference else [f"{agreement:.1%}", f"{divergence:.2g}"]
        surprise = -log_probabilities(values)[np.arange(len(tokens) - 1), tokens[1:]].mean()
        print(f"| {' | '.join(cells)} | {np.exp(surprise):.3f} |", flush=True)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Compare a container's logits with llama.cpp's and with plain f32.")
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL.gguf")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_suffix(".txt"), help="up to 2048 tokens")
    parser.add_argument("--device", help="an index from `repack devices`, or a part of a name")
    options = parser.parse_args(arguments)
    if not (prefix := os.environ.get("LLAMA_CPP_PREFIX")):
        parser.error("set LLAMA_CPP_PREFIX to the folder that holds bin/llama-results")
    text, load = options.text.read_text("utf-8"), on_device(options.device)
    for source in options.models:
        tokens, runs = measure(Path(prefix), source, text, load)
        report(source.stem, tokens, runs)


if __name__ == "__main__":
    main()
