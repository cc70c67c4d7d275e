"""Measures a device: its copy bandwidth, and the products of a layout after checking them."""

from __future__ import annotations

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from repack.benchmark import method
from repack.benchmark.choices import Work
from repack.benchmark.reports import Benchmark, Timing
from repack.execution.workplace import Workplace
from repack.formats import packing
from repack.formats.arrays import Array
from repack.formats.geometry import Dims
from repack.formats.layouts import Layout
from repack.formats.layouts.for_raw import KERNEL_LAYOUTS
from repack.formats.limits import MIB
from repack.kernels.device import Buffer, DeviceInfo, Interop, is_discrete_gpu
from repack.kernels.matrix import DeviceMatrix, default_product, parts_of
from repack.kernels.parts import split
from repack.kernels.spec import Operands, Product, ceil_div
from repack.kernels.suite import Suite
from repack.model import Tensor
from repack.verification.on_device.kernels import kernel_proofs
from repack.verification.on_device.loaded import Loaded, altered, first_failure
from repack.verification.on_device.tensors import TensorProof
from repack.verification.reports import Failure
from repack.verification.synthetic import random_blocks

_LARGEST_PLANE = 1024 * MIB
_WARM_UP_SECONDS = 2.0
_FAMILIES_FOR_BANKS = ("moe", "trans4")  # whose standard shape is a bank


Elapsed = Callable[[Callable[[], object]], float]  # the seconds that some work takes


def _median_seconds(elapsed: Elapsed, enqueue: Callable[[int], object]) -> float:
    repeats = method.repeats_in_a_round(elapsed(lambda: enqueue(1)))

    def one_round(first: int) -> float:
        def enqueue_all() -> None:
            for turn in range(first, first + repeats):
                enqueue(turn)

        return elapsed(enqueue_all) / repeats

    return statistics.median(one_round(2 + index * repeats) for index in range(method.ROUNDS))


def seconds_each(suite: Suite, enqueue: Callable[[int], object]) -> float:
    """Time launches without their host. `enqueue` gets a number that counts up, with which to rotate its inputs."""
    enqueue(0)
    suite.wake()
    return _median_seconds(suite.driver.elapsed, enqueue)


def call_seconds(suite: Suite, call: Callable[[int], object], first_calls: int = 1) -> float:
    """Time calls as a program meets them: by the host's clock, until the device has finished the last of a round."""
    end = time.perf_counter() + _WARM_UP_SECONDS
    for turn in range(first_calls):
        call(turn)
        suite.driver.finish()
        if turn and time.perf_counter() > end:  # such long calls hide what a first one costs
            break
    suite.wake()
    return _median_seconds(suite.driver.wall_seconds, call)


def copy_bandwidth(suite: Suite) -> float:
    """GB/s, counting bytes read and bytes written."""
    info = suite.driver.info
    wanted = 1024 * MIB if is_discrete_gpu(info) else 128 * MIB
    nbytes = min(wanted, info.max_buffer // 16 * 16)
    source, out = suite.driver.allocate(nbytes), suite.driver.allocate(nbytes)
    suite.fill(source, nbytes // 4, 0x5A3C96E1)
    granules = nbytes // 16

    def copy(turn: int) -> None:
        suite.run_flat(suite.utilities.copy, None, ceil_div(granules, 4), source=source, out=out, count=granules)

    return 2e-9 * nbytes / seconds_each(suite, copy)


class Measured(NamedTuple):
    kernel: str
    seconds: float
    weight_bytes: float  # that the product needs


class Workload:
    """Random weights of one layout and shape on a device, in enough copies that no cache holds them."""

    def __init__(self, suite: Suite, layout: Layout, dims: Dims, blocks: Array | None = None) -> None:
        self.suite, self.layout, self.dims = suite, layout, dims
        self.routed = dims.experts > 1
        self.rng = np.random.default_rng(0)
        self.blocks = random_blocks(layout.type, dims, self.rng) if blocks is None else blocks
        self.planes = packing.pack(layout, dims, self.blocks)
        self.nbytes = sum(layout.plane_bytes(plane, dims) for plane in layout.kernel_planes)
        copies = method.copies_to_rotate(suite.driver.info, self.nbytes)
        self.matrices = [self._load() for _ in range(copies)]
        self.parts = [part for (part,) in map(parts_of, self.matrices)]
        offered = suite.products(self.parts[0], self.routed)
        self.products = [product for product in offered if suite.builds(product, layout)]

    def _load(self) -> DeviceMatrix:
        planes = self.planes
        if self.suite.driver.uploads_in_place:
            planes = {name: data.copy() for name, data in planes.items()}
        return DeviceMatrix(self.suite, self.layout, self.dims, planes)

    def check(self) -> Failure | None:
        """Prove these weights and their shape, as `verify` does."""
        tensor = Tensor("random", self.layout.type.name, self.dims, self.layout.id, self.planes)
        with altered(self.suite, poisons_results=True):
            proof = TensorProof(Loaded(self.suite, tensor), np.random.default_rng(0), for_its_shape=True)
            return proof.check_rows(self.blocks) or proof.check_products(set()) or proof.check_shape()

    def picks(self, tokens: int) -> Array:
        return method.even_picks(self.dims.experts, tokens, self.rng)

    def _routes(self, ids: Array) -> list[Buffer | None]:
        if not self.routed:
            return [None]
        routes = method.routes_to_rotate(ids, self.dims.experts)
        return [self.suite.driver.upload(route.astype(np.uint32)) for route in routes]

    def operands(self, ids: Array) -> list[Operands]:
        """Random activations for these picks, with each of the routes that take turns."""
        x = self.suite.put("x", self.rng.standard_normal((len(ids), self.dims.columns), np.float32))
        y = self.suite.scratch("y", 4 * ids.size * self.dims.rows)
        return [
            Operands(x=x, ids=route, y=y, positions=ids.size, picks=ids.shape[1], y_stride=self.dims.rows)
            for route in self._routes(ids)
        ]

    def time(self, tokens: int, product: Product | None = None) -> Measured:
        suite, ids = self.suite, self.picks(tokens)
        chosen = product or default_product(suite, self.products, self.parts[0], ids.size, self.routed)
        all_operands = self.operands(ids)

        def enqueue(turn: int) -> None:
            lap, copy = divmod(turn, len(self.parts))
            chosen.enqueue(suite, [self.parts[copy]], all_operands[lap % len(all_operands)])

        share_of_experts = len(np.unique(ids)) / self.dims.experts
        return Measured(chosen.name, seconds_each(suite, enqueue), self.nbytes * share_of_experts)

    def time_calls(self, tokens: int, arrays: Interop | None = None, with_out: bool = False) -> float:
        """Time `multiply`, on NumPy's arrays or on those."""
        place = arrays.to_device if arrays else np.ascontiguousarray
        x = place(self.rng.standard_normal((tokens, self.dims.columns), np.float32))
        routes: list[Any] = [None]
        if self.routed:
            all_picks = method.routes_to_rotate(self.picks(tokens), self.dims.experts)
            routes = [place(picks.astype(np.int32)) for picks in all_picks]
        out = self.matrices[0].multiply(x, routes[0]) if with_out else None

        def call(turn: int) -> None:
            lap, copy = divmod(turn, len(self.matrices))
            self.matrices[copy].multiply(x, routes[lap % len(routes)], out=out)

        return call_seconds(self.suite, call, first_calls=2 * len(self.matrices))  # a second call binds its launches


def _standard_dims(layout: Layout, on_cpu: bool) -> Dims:
    if layout.family in _FAMILIES_FOR_BANKS:
        return Dims(16, 256, 1024) if on_cpu else Dims(64, 768, 2048)
    return Dims(1, 2048, 1024) if on_cpu else Dims(1, 32768, 4096)


def _that_fits(info: DeviceInfo, layout: Layout, dims: Dims, tokens: int) -> Dims:
    """The shape, or as much of it as one buffer holds: of each plane, and of the results."""
    limit = min(info.max_buffer, _LARGEST_PLANE)
    result_rows = limit // (4 * tokens * min(method.PICKS, dims.experts))
    rows = min(dims.rows, result_rows - result_rows % layout.row_multiple)
    dims = dims._replace(rows=max(layout.row_multiple, rows))
    return next(split(layout, dims, limit)).dims(dims)


def _timings(workload: Workload, batches: tuple[int, ...], copy_rate: float, is_local: bool) -> Iterator[Timing]:
    """A call on a remote device would time the link."""
    arrays = workload.suite.driver.arrays
    for tokens in batches:
        measured = workload.time(tokens)
        rate = 1e-9 * measured.weight_bytes / measured.seconds
        yield Timing(
            layout=workload.layout.id,
            shape=(workload.dims.experts, workload.dims.rows, workload.dims.columns),
            tokens=tokens,
            kernel=measured.kernel,
            seconds=measured.seconds,
            gb_per_second=rate,
            share_of_copy=rate / copy_rate,
            call_seconds=workload.time_calls(tokens, arrays, with_out=True) if arrays else None,
            numpy_call_seconds=workload.time_calls(tokens) if is_local else None,
        )


def time_device(work: Sequence[Work], tokens: tuple[int, ...], tune: bool, place: Workplace) -> Benchmark:
    """A job that times layouts of one API. Without `tokens`, it takes the standard batch sizes."""
    suite = place.suite(KERNEL_LAYOUTS[work[0].layout].api)
    info, copy_rate = suite.driver.info, copy_bandwidth(suite)
    on_cpu = info.type == "cpu"
    batches = tokens or ((1, 16) if on_cpu else (1, 16, 512))
    timings: list[Timing] = []
    failures = []
    failure_of = functools.cache(lambda proof: proof(place).failure)  # shapes share their layout's proofs
    for layout, dims in ((KERNEL_LAYOUTS[layout], dims) for layout, dims in work):
        fitting = _that_fits(info, layout, dims or _standard_dims(layout, on_cpu), max(batches))
        workload = Workload(suite, layout, fitting)
        proofs = kernel_proofs(
            layout.id, fitting.experts, fitting.columns, [product.name for product in workload.products]
        )
        if failure := workload.check() or first_failure(map(failure_of, proofs)):
            failures.append(dataclasses.replace(failure, message=f"{layout.id}: {failure.message}"))
        else:
            with altered(suite, tunes=tune):
                timings += _timings(workload, batches, copy_rate, place.options.is_local)
        place.advance(1)
    return Benchmark(
        ok=not failures,
        device=info,
        dot_product=suite.dot_product,
        copy_gb_per_second=copy_rate,
        timings=tuple(timings),
        failures=tuple(failures),
    )
