"""Times the products, with the ways to divide their work, on an NVIDIA GPU. fit_costs.py takes the results.

python benchmarks/every_launch.py RESULTS.jsonl [--compile-only]
"""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import json
import multiprocessing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from repack.benchmark import method
from repack.benchmark.timing import Workload
from repack.execution.options import DEFAULT_TIMEOUT
from repack.formats.arrays import Array
from repack.formats.geometry import Dims, Region, bank_dims
from repack.formats.layouts import LAYOUTS
from repack.kernels import discovery
from repack.kernels.device import Driver
from repack.kernels.opencl.few_tokens import FewTokens
from repack.kernels.spec import Part, Product
from repack.kernels.suite import Suite
from repack.kernels.tuning import brief_seconds

TOKENS = (1, 2, 4, 8, 16, 32, 64, 128, 512)
# Layers of Llama 3 8B and 70B, Llama 2 7B, Llama 3.2 1B and Qwen2.5 1.5B; banks of Qwen3 30B, OLMoE and granite.
MATRICES = [(4096, 4096), (14336, 4096), (4096, 14336), (1024, 4096), (8192, 8192), (32000, 4096)]
MATRICES += [(2048, 2048), (512, 2048), (8960, 1536), (1536, 8960)]
BANKS = [(128, 768, 2048), (128, 2048, 768), (64, 1024, 2048), (32, 512, 1024)]
OTHER_LAYOUTS = ["trans4.q4_0", "moe.q8_0", "trans4.mxfp4", "trans4.iq4_xs", "trans4.q2_k"]
# The kinds of device that one GPU stands in for, by the features that they lack.
KINDS = {"tensor cores": set(), "dp4a": {"mma"}, "plain": {"mma", "dot_ptx"}}
HOPELESS = {"tensor cores": 2.2, "dp4a": 2.5, "plain": 3.0}  # times the least estimate
MOST_DIVISIONS = 16  # of a product of few tokens
COMPILERS = 15  # processes


def cases() -> Iterator[tuple[Dims, str, list[str]]]:
    """Each shape has q4_k, and three other types by turns. The first two also run without tensor cores."""
    turns = itertools.cycle(range(len(OTHER_LAYOUTS) + 1))
    for shape in MATRICES + BANKS:
        family = "tiled" if len(shape) == 2 else "trans4"
        others = [f"{family}.q6_k", *OTHER_LAYOUTS]
        first, *rest = (others[next(turns)] for _ in range(3))
        yield bank_dims(shape), f"{family}.q4_k", list(KINDS)
        yield bank_dims(shape), first, ["tensor cores", "dp4a"]
        yield from ((bank_dims(shape), layout, ["tensor cores"]) for layout in rest)
        next(turns)


def suite_of_kind(driver: Driver, kind: str) -> Suite:
    suite = discovery.suite_for(driver)
    suite.features -= KINDS[kind]
    return suite


def open_gpu() -> Driver:
    return discovery.open_device("opencl", "nvidia", via=None, timeout=DEFAULT_TIMEOUT)


def empty_part(layout: str, dims: Dims) -> Part:
    return Part(LAYOUTS[layout], Region(range(dims.experts), range(dims.rows)), dims, planes=[])


def compile_share(share: int) -> None:
    """Fill the driver's cache. It compiles one program at a time in a process."""
    driver, programs = open_gpu(), {}
    for dims, layout, kinds in cases():
        for suite in (suite_of_kind(driver, kind) for kind in kinds):
            for product in suite.products(empty_part(layout, dims), routed=dims.experts > 1):
                if product.name != "matmul_f32" and not product.reads_image:
                    programs[suite.program(product, LAYOUTS[layout])] = None
    for program in list(programs)[share::COMPILERS]:
        driver.compile(program)


def launches(suite: Suite, product: Product, part: Part, positions: int) -> list[Product]:
    if not isinstance(product, FewTokens):
        return product.other_launches(suite, part) if hasattr(product, "splits") else [product]
    routed = part.dims.experts > 1
    divisions = product.divisions(part.layout, part.dims, product.most_tiles(part.dims, positions, routed))
    held = [dataclasses.replace(product, division=division) for division in divisions]
    return sorted(held, key=lambda each: each.cost(suite, part, positions, routed))[:MOST_DIVISIONS]


def candidates(suite: Suite, kind: str, part: Part, positions: int) -> Iterator[Product]:
    routed = part.dims.experts > 1
    offered = [product for product in suite.products(part, routed) if not product.reads_image]
    limit = HOPELESS[kind] * min(product.cost(suite, part, positions, routed) for product in offered)
    for product in offered:
        for launch in launches(suite, product, part, positions):
            if launch.cost(suite, part, positions, routed) < limit:
                yield launch


def random_picks(workload: Workload, tokens: int) -> Array:
    """Not the even ones of `bench`, which fill tiles to the brim as no router does."""
    votes = workload.rng.random((tokens, workload.dims.experts))
    return votes.argsort(axis=1)[:, : method.PICKS]


def measure(workload: Workload, suites: dict[str, Suite]) -> Iterator[dict[str, Any]]:
    parts = itertools.cycle(workload.parts)
    for tokens in TOKENS:
        ids = random_picks(workload, tokens)
        operands = itertools.cycle(workload.operands(ids))
        for kind, suite in suites.items():
            for product in candidates(suite, kind, workload.parts[0], ids.size):
                seconds = brief_seconds(suite, lambda: product.enqueue(suite, [next(parts)], next(operands)))  # noqa: B023
                yield {
                    "kind": kind,
                    "units": suite.compute_units,
                    "layout": workload.layout.id,
                    "dims": workload.dims,
                    "positions": ids.size,
                    "product": product.name,
                    "splits": getattr(product, "splits", None),
                    "division": getattr(product, "division", None),
                    "nanoseconds": round(1e9 * seconds),
                }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--compile-only", action="store_true", help="only fill the driver's cache")
    options = parser.parse_args()
    if options.compile_only:
        with multiprocessing.get_context("spawn").Pool(COMPILERS) as pool:
            pool.map(compile_share, range(COMPILERS), chunksize=1)
        return
    driver = open_gpu()
    suites = {kind: suite_of_kind(driver, kind) for kind in KINDS}
    with options.results.open("w", buffering=1) as results:
        for dims, layout, kinds in cases():
            workload = Workload(suites["tensor cores"], LAYOUTS[layout], dims)
            for timing in measure(workload, {kind: suites[kind] for kind in kinds}):
                print(json.dumps(timing), file=results)


if __name__ == "__main__":
    main()
