"""Proves a tensor's data on the device: every weight, and one token through every row by every product."""

from __future__ import annotations

import functools

import numpy as np

from repack.formats.arrays import Array
from repack.formats.geometry import Dims
from repack.formats.limits import MIB
from repack.model import source_rows
from repack.verification.on_device.loaded import Checks, Loaded, first_failure, tensor_of_blocks
from repack.verification.on_device.probes import Bases, short_window, size_exponent
from repack.verification.on_device.shapes import check_shape
from repack.verification.on_device.table import Table
from repack.verification.on_device.trials import Trials
from repack.verification.on_device.weights import BASES, check_scattered_rows, compare_weights
from repack.verification.reports import Failure

_SOURCE_BYTES = 128 * MIB  # on the device at once
_DENSE_PROBES = 7  # a prime, so that no two tiles have the same in each slot
_EXCERPT_EXPERTS = 4
_TALLEST_TILE = 128  # rows


class TensorProof:
    """Give it all rows of the source in order, and then let it check the products.

    Only one that is started `for_its_shape` can check that too, since it needs a sum for each window of each row.
    """

    def __init__(self, loaded: Loaded, rng: np.random.Generator, for_its_shape: bool) -> None:
        self.loaded, self._rng = loaded, rng
        columns = loaded.dims.columns
        window = short_window(columns, loaded.row_count) if for_its_shape else columns
        self._bases = Bases.draw(BASES, columns, window, size_exponent(loaded.layout.type.largest_weight), rng)
        self._sums: list[Array] = []
        self._rows_checked = 0

    def check_rows(self, blocks: Array) -> Failure | None:
        """Hold the next rows, as the device decodes them, against these bytes of the source."""
        row_bytes = self.loaded.layout.type.row_bytes(self.loaded.dims.columns)
        rows = blocks.reshape(-1, row_bytes)
        step = max(1, min(self.loaded.info.max_buffer, _SOURCE_BYTES) // 4 * 4 // row_bytes)
        for first in range(0, len(rows), step):
            some_rows = rows[first : first + step]
            failure, sums = compare_weights(self.loaded, self._bases, self._rows_checked, some_rows, self._rng)
            if failure:
                return failure
            self._sums.append(sums)
            self._rows_checked += len(some_rows)
        return None

    def _trials(self, dense_probes: int, with_sparse: bool) -> Trials:
        assert self._rows_checked == self.loaded.row_count, "the sums of every row are needed"
        mixes = self._bases.draw_mixes(dense_probes, with_sparse, self._rng)
        table = Table.of_window_sums(self.loaded, self._bases, np.concatenate(self._sums, axis=-1), mixes)
        return Trials(self.loaded, table, self._rng)

    @functools.cached_property
    def _with_one_probe(self) -> Trials:
        return self._trials(dense_probes=1, with_sparse=False)

    @property
    def is_live(self) -> bool:
        """Whether it has weights that are not zero, so that its products prove something."""
        return len(self._with_one_probe.table.live_rows()) > 0

    def _product_checks(self, routers_passed: set[int]) -> Checks:
        trials = self._with_one_probe
        for product in self.loaded.built_products():
            case = trials.ordinary_cases.through_every_expert(trials.kinds.dense)
            if self.loaded.is_bank and product.tile_tokens not in routers_passed:
                yield trials.check_routing(product, case)  # first, since a product may crash on wrong routing
                routers_passed.add(product.tile_tokens)
            yield trials.check(product, case)

    def check_products(self, routers_passed: set[int]) -> Failure | None:
        """Send every weight through every product, since a kernel may be wrong only for some values.

        `routers_passed` has the widths of tile whose routers need no check, and gains those that pass one.
        """
        return first_failure(self._product_checks(routers_passed))

    def _excerpt(self) -> tuple[Loaded, Array]:
        """Load a small tensor of rows from all over this one, and return it with its source's bytes."""
        whole, (experts, height, columns) = self.loaded, self.loaded.dims
        height = whole.layout.rows_from(min(height, _TALLEST_TILE + height % _TALLEST_TILE))
        dims = Dims(min(experts, _EXCERPT_EXPERTS), height, columns)
        candidates = self._with_one_probe.table.live_rows() if self.is_live else np.arange(whole.row_count)
        count = dims.experts * dims.rows
        rows = self._rng.choice(candidates, count, replace=count > len(candidates))
        blocks = source_rows(whole.tensor, rows)
        tensor = tensor_of_blocks(whole.tensor.name, whole.layout, dims, blocks)
        return Loaded(whole.suite, tensor, whole.model_rows[rows], whole.model_height), blocks

    def _shape_checks(self) -> Checks:
        yield check_scattered_rows(self.loaded, self._rng)
        loaded, blocks = self._excerpt()
        proof = TensorProof(loaded, self._rng, for_its_shape=True)
        yield proof.check_rows(blocks)
        whole, excerpt = (each._trials(_DENSE_PROBES, with_sparse=True) for each in (self, proof))
        for product in self.loaded.built_products():
            yield from check_shape(whole, excerpt, product)

    def check_shape(self) -> Failure | None:
        """Prove the products on this shape, for all tensors that have it."""
        return first_failure(self._shape_checks())
