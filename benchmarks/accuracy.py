"""The error of the default product beside that of the integer kernels, on real blocks.

docs/reference/kernels.md has the results.

    python benchmarks/accuracy.py quantise MODEL-F16.gguf LIBGGML_BASE cuts.gguf
    python benchmarks/accuracy.py measure samples/granite-sample.gguf cuts.gguf [--layout GLOB]...

`quantise` cuts a few tensors of a model, and has ggml quantise them into every type that both it and the kernels know.
`measure` draws a layer from the blocks of each tensor, and holds its products against f64 on the source's weights.
"""

from __future__ import annotations

import argparse
import ctypes
import fnmatch
from collections.abc import Iterator, Sequence
from pathlib import Path

import gguf
import numpy as np

import repack
from repack.formats.arrays import Array
from repack.formats.decoding import dequantize
from repack.formats.layouts import LAYOUTS, Layout
from repack.kernels.matrix import default_of

ROWS, COLUMNS, TOKENS = 4096, 4096, 64
EXPERTS = 2  # of a bank, which share the rows
FAMILIES = ("tiled", "moe", "trans4")  # the others decode to the same weights as `trans4`
CUT_TENSORS = ("blk.12.attn_q.weight", "blk.12.ffn_down_exps.weight", "blk.20.ffn_up_exps.weight")
CUT_WEIGHTS = 1 << 17


def _quantised(ggml: ctypes.CDLL, weights: Array, kind: gguf.GGMLQuantizationType) -> Array:
    rows, columns = weights.shape
    blocks = np.empty(gguf.quant_shape_to_byte_shape(weights.shape, kind), np.uint8)
    ggml.ggml_quantize_requires_imatrix.restype = ctypes.c_bool
    equal_importance = np.ones(columns, np.float32)
    importance = equal_importance.ctypes if ggml.ggml_quantize_requires_imatrix(int(kind)) else None
    first_weight_and_shape = map(ctypes.c_int64, (0, rows, columns))
    ggml.ggml_quantize_chunk(int(kind), weights.ctypes, blocks.ctypes, *first_weight_and_shape, importance)
    return blocks


def quantise(model: Path, library: Path, output: Path) -> None:
    ggml, writer = ctypes.CDLL(str(library)), gguf.GGUFWriter(output, "cuts")
    source = {tensor.name: tensor.data for tensor in gguf.GGUFReader(model).tensors}
    with_kernels = {layout.type.id for layout in LAYOUTS.values() if layout.api == "opencl"}
    for name in CUT_TENSORS:
        weights = source[name].reshape(-1)[:CUT_WEIGHTS].reshape(-1, source[name].shape[-1]).astype(np.float32)
        for kind in gguf.GGMLQuantizationType:
            if kind in with_kernels:
                writer.add_tensor(f"{name}.{kind.name}", _quantised(ggml, weights, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def activations() -> dict[str, Array]:
    normal = np.random.default_rng(0).standard_normal((TOKENS, COLUMNS), np.float32)
    gelu = 0.5 * normal * (1 + np.tanh((2 / np.pi) ** 0.5 * (normal + 0.044715 * normal**3)))
    return {"normal": normal, "ReLU": np.maximum(normal, 0), "GELU": gelu, "mean 3": normal + 3}


def layers(layout: Layout, models: Sequence[Path]) -> Iterator[Array]:
    """Draw the blocks of a layer from each tensor of the layout's type. For `moe` the layer is a bank."""
    kind, rng = layout.type, np.random.default_rng(0)
    rows = (EXPERTS, ROWS // EXPERTS) if layout.family == "moe" else (ROWS,)
    for model in models:
        for tensor in gguf.GGUFReader(model).tensors:
            if tensor.tensor_type == kind.id:
                blocks = np.asarray(tensor.data).reshape(-1, kind.nbytes)
                yield rng.choice(blocks, ROWS * COLUMNS // kind.weights).reshape(*rows, -1)


def errors_of(device: repack.Device, layout: Layout, blocks: Array) -> tuple[str, Array]:
    """Give the default kernel's name, and the errors [activations, default or integer] as shares of the norm."""
    shape, is_bank = (*blocks.shape[:-1], COLUMNS), blocks.ndim == 3
    matrix = device.load(repack.Tensor("layer", layout.type.name, shape, layout.id, repack.pack(blocks, layout.id)))
    weights = dequantize(layout.type, blocks).reshape(ROWS, COLUMNS).astype(np.float64)
    every_expert = np.tile(np.arange(EXPERTS), (TOKENS, 1)) if is_bank else None
    errors = []
    for x in activations().values():
        exact = x @ weights.T
        results = [matrix.multiply(x, every_expert, kernel=kernel) for kernel in (None, "matmul_dp4a")]
        errors.append([np.linalg.norm(y.reshape(exact.shape) - exact) / np.linalg.norm(exact) for y in results])
    return default_of(matrix, TOKENS * (EXPERTS if is_bank else 1), is_bank).name, np.array(errors)


def measure(models: Sequence[Path], globs: Sequence[str], device: repack.Device) -> None:
    print(f"{device.info.name}: the largest error in percent, of the default / of the integer kernels\n")
    print(f"| layout | layers | default | {' | '.join(activations())} | worst ratio |\n|---|--:|---|{'--:|' * 5}")
    for layout in LAYOUTS.values():
        if layout.family not in FAMILIES or not any(fnmatch.fnmatch(layout.id, glob) for glob in globs):
            continue
        if measured := [errors_of(device, layout, blocks) for blocks in layers(layout, models)]:
            kernel, errors = measured[0][0], 100 * np.array([errors for _, errors in measured])
            cells = " | ".join(f"{default:.2f} / {integer:.2f}" for default, integer in errors.max(axis=0))
            worst_ratio = (errors[..., 0] / errors[..., 1]).max()
            print(f"| {layout.id} | {len(errors)} | {kernel} | {cells} | {worst_ratio:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    quantising, measuring = commands.add_parser("quantise"), commands.add_parser("measure")
    for name in "model", "library", "output":
        quantising.add_argument(name, type=Path)
    measuring.add_argument("models", nargs="+", type=Path, metavar="MODEL.gguf")
    measuring.add_argument("--layout", action="append", metavar="GLOB", help="only these, such as '*.q4_k'")
    measuring.add_argument("--device", help="an index from `repack devices`, or a part of a name")
    options = parser.parse_args()
    if options.command == "quantise":
        quantise(options.model, options.library, options.output)
    else:
        with repack.open_device(options.device, api="opencl") as device:
            measure(options.models, options.layout or ["*"], device)


if __name__ == "__main__":
    main()
