"""Takes tensors through the checks on one device, loading each as the library does."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from repack.formats import packing
from repack.formats.arrays import Array
from repack.formats.container.records import RAW
from repack.formats.container.versions import bank_dims
from repack.formats.geometry import TILE, Dims, Region
from repack.formats.layouts import Layout
from repack.formats.limits import MIB
from repack.kernels.parts import split
from repack.kernels.suite import Suite
from repack.loading import layout_on
from repack.model import Tensor, flat_planes, raw_bytes
from repack.runtime import Device
from repack.verification import probes
from repack.verification.checks.excerpts import Met, check_end_of_ragged_rows, check_excerpts
from repack.verification.checks.products import Checks, Products, check_shape
from repack.verification.checks.stages import check_quantizer
from repack.verification.checks.transfers import Transfers
from repack.verification.checks.weights import check_scattered_rows, check_weights
from repack.verification.loaded import Loaded
from repack.verification.reports import Failure

_SOURCE_BYTES = 128 * MIB  # on the device at once
_WORKING_BYTES = 512 * MIB  # that the checks may need there beside a tensor


@dataclass
class DeviceResult:
    checks: set[str] = field(default_factory=set)  # those that ran
    weights_checked: int = 0
    failure: Failure | None = None


class _SourceRows:
    """Hands out a tensor's source rows in order, from runs of them that are each valid until the next is taken."""

    def __init__(self, runs: Iterable[Array], row_bytes: int) -> None:
        self._runs = (run.reshape(-1, row_bytes) for run in runs)
        self._rest: Array = np.empty((0, row_bytes), np.uint8)

    def take(self, most: int) -> Array:
        """No rows once the runs have ended."""
        if not len(self._rest):
            self._rest = next(self._runs, self._rest)
        taken, self._rest = self._rest[:most], self._rest[most:]
        return taken


class Examiner:
    def __init__(self, suite: Suite) -> None:
        self.suite = suite
        self._shapes_met: dict[tuple[str, Dims], bool] = {}  # whether on weights that are not all zero
        self._excerpts_met: Met = set()
        self._transfers = Transfers(suite)
        self._too_large: list[str] = []

    def examine(self, tensor: Tensor, source: Iterable[Array], seed: int) -> DeviceResult:
        """`source` gives the tensor's source bytes in order, in runs of whole rows. It ends early at damage."""
        layout, dims = layout_on(tensor, self.suite.driver.info.api), bank_dims(tensor.shape)
        rows, rng = _SourceRows(source, layout.type.row_bytes(dims.columns)), np.random.default_rng(seed)
        result = DeviceResult()
        regions = self._loadable_regions(layout, dims)
        if len(regions) > 1:
            self._too_large.append(tensor.name)
        self.suite.poisons_results = True
        try:
            for region in regions:
                loadable = tensor if len(regions) == 1 else _region_as_tensor(tensor, layout, region)
                if not self._examine_whole(self._load(loadable, layout, region, dims, rng), rows, rng, result):
                    break
        finally:
            self.suite.poisons_results = False
        return result

    def _loadable_regions(self, layout: Layout, dims: Dims) -> list[Region]:
        memory = self.suite.driver.info.memory
        room = memory - min(memory // 2, _WORKING_BYTES)
        if not memory or sum(layout.plane_bytes(plane, dims) for plane in layout.kernel_planes) <= room:
            return [Region(range(dims.experts), range(dims.rows))]
        return list(split(layout, dims, max(room // 4, 2 * TILE * dims.columns)))

    def _load(self, tensor: Tensor, layout: Layout, region: Region, whole: Dims, rng: np.random.Generator) -> Loaded:
        rows, columns = region.flat_rows(whole), whole.columns
        # Only a shape's first tensor meets sparse probes, so the others need no more than one window.
        is_met = self._shapes_met.get((layout.id, region.dims(whole)))
        window = columns if is_met else probes.short_window(columns)
        bases = probes.Bases.draw(columns, window, layout.type.largest_weight, rng)
        return Loaded(
            suite=self.suite,
            tensor=tensor,
            matrix=Device(self.suite).load(tensor),
            bases=bases,
            sums=np.empty((3 if self.suite.has_bf16 else 2, bases.windows, 2, len(rows)), np.float32),
            model_rows=np.arange(rows.start, rows.stop),
            model_height=whole.rows,
        )

    def _examine_whole(
        self, loaded: Loaded, source: _SourceRows, rng: np.random.Generator, result: DeviceResult
    ) -> bool:
        """Whether it passed."""
        row_bytes = loaded.layout.type.row_bytes(loaded.dims.columns)
        rows_at_once = max(1, min(self.suite.driver.info.max_buffer, _SOURCE_BYTES) // 4 * 4 // row_bytes)
        done = 0
        while done < loaded.row_count:
            blocks = source.take(min(rows_at_once, loaded.row_count - done))
            if not len(blocks):
                return False
            result.checks.add("weights")
            result.failure = check_weights(loaded, done, blocks, rng)
            if result.failure:
                return False
            done += len(blocks)
            result.weights_checked += len(blocks) * loaded.dims.columns
        result.checks.add("kernels")
        result.failure = next(filter(None, self._checks(loaded, rng)), None)
        return result.failure is None

    def _checks(self, loaded: Loaded, rng: np.random.Generator) -> Checks:
        """A shape counts as met only once all its checks have passed."""
        shape = (loaded.layout.id, loaded.dims)
        products = Products(loaded, rng)
        if not self._shapes_met.get(shape):
            yield check_scattered_rows(loaded, rng)
            yield check_quantizer(self.suite, rng)
            yield from check_shape(products)
            yield from check_end_of_ragged_rows(products)
            yield from check_excerpts(products, self._excerpts_met)
            yield self._transfers.check(loaded.dims, rng)
            self._shapes_met[shape] = len(loaded.live_rows()) > 0
        # A kernel may be wrong only for some values, so every weight goes through every kernel.
        yield products.check(loaded, products.offered, products.cases(loaded).one_token())

    def warnings(self) -> Iterator[str]:
        """Of what proves less than usual."""
        for (layout, dims), is_live in self._shapes_met.items():
            if not is_live:
                shape = f"{layout} {list(dims)}"
                yield f"{shape} was checked only on weights that are zero or tiny, which prove little of its kernels"
        if self._too_large:
            yield (
                f"the device cannot hold {len(self._too_large)} of the tensors whole, such as {self._too_large[0]!r},"
                " so they were checked a region at a time"
            )
        if self._shapes_met and self.suite.driver.info.simulated:
            yield f"{self.suite.driver.info.name!r} is a simulator, and slow, so its kernels met only a few batch sizes"


def _region_as_tensor(tensor: Tensor, layout: Layout, region: Region) -> Tensor:
    dims = bank_dims(tensor.shape)
    if tensor.layout == RAW:
        where = region.source_range(layout.type, dims)
        return Tensor(
            tensor.name, tensor.type, region.dims(dims), RAW, {RAW: raw_bytes(tensor)[where.start : where.stop]}
        )
    _, _, planes = flat_planes(tensor.layout, tensor.shape, tensor.planes)
    cuts = {
        plane.name: np.ascontiguousarray(
            packing.cut(layout, plane, dims, planes[plane.name], region.experts, region.rows)
        )
        for plane in layout.planes
    }
    return Tensor(tensor.name, tensor.type, region.dims(dims), tensor.layout, cuts)
