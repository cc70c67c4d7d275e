"""Times, in a ggml build, the products that repack's kernels were timed on."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Iterator, Sequence

import numpy as np

from repack.benchmark import method
from repack.benchmark.reports import Timing
from repack.execution.progress import Meter, Progress
from repack.formats.geometry import Dims
from repack.formats.layouts.for_raw import KERNEL_LAYOUTS
from repack.formats.limits import MIB
from repack.kernels.ggml.calls import TensorSpec
from repack.kernels.ggml.device import DeclinedError, GgmlDevice
from repack.kernels.ggml.matrix import GgmlMatrix
from repack.verification.synthetic import random_blocks

_MOST_RESULT_BYTES = 2048 * MIB  # each product of a graph keeps its own results


def _spec(timing: Timing) -> TensorSpec:
    """Backends choose by a tensor's name too, so it gets that of an ordinary layer."""
    kind, dims = KERNEL_LAYOUTS[timing.layout].type, Dims(*timing.shape)
    if dims.experts == 1:
        return TensorSpec("blk.0.ffn_up.weight", kind, dims)
    return TensorSpec("blk.0.ffn_up_exps.weight", kind, dims, picks=min(method.PICKS, dims.experts))


def _seconds_each(matrix: GgmlMatrix, copies: int, tokens: int, rng: np.random.Generator) -> float:
    """Many products go into one graph, as a model's do, so that the cost of starting it is shared."""
    dims, picks = matrix.spec.dims, matrix.spec.picks
    x = rng.standard_normal((tokens, dims.columns), np.float32)
    routes = method.routes_to_rotate(method.even_picks(dims.experts, tokens, rng), dims.experts) if picks else []
    _, once = matrix.seconds_each(x, routes, products=1, rounds=2)
    most = max(1, _MOST_RESULT_BYTES // (4 * tokens * max(picks, 1) * dims.rows))
    products = min(most, max(copies, method.repeats_in_a_round(once)))
    warm_up = 2  # a backend may record a graph on its second run, to replay it from then on
    return statistics.median(matrix.seconds_each(x, routes, products, rounds=warm_up + method.ROUNDS)[warm_up:])


def _measure(device: GgmlDevice, spec: TensorSpec, batches: Sequence[int]) -> tuple[str | None, dict[int, float]]:
    """The buffer type, and the seconds for each batch size that the backend takes."""
    rng = np.random.default_rng(0)
    blocks = random_blocks(spec.type, spec.dims, rng)
    copies = method.copies_to_rotate(device.info, blocks.nbytes)
    try:
        matrix = device.load(spec, blocks, copies)
    except DeclinedError:
        return None, {}
    taken = [tokens for tokens in batches if matrix.backend_for(tokens)]
    return matrix.home.buffer_type, {tokens: _seconds_each(matrix, copies, tokens, rng) for tokens in taken}


def with_runtime_times(timings: Sequence[Timing], device: GgmlDevice, progress: Progress | None) -> Iterator[Timing]:
    """Layouts of one type are all the same to ggml, so they share a measurement."""
    batches = list(dict.fromkeys(timing.tokens for timing in timings))
    specs = list(dict.fromkeys(map(_spec, timings)))
    meter = Meter(progress, "timing the runtime", len(specs))
    measured = {}
    for spec in specs:
        measured[spec] = _measure(device, spec, batches)
        meter.advance(1)
    for timing in timings:
        buffer_type, seconds = measured[_spec(timing)]
        yield dataclasses.replace(timing, runtime_seconds=seconds.get(timing.tokens), runtime_buffer_type=buffer_type)
