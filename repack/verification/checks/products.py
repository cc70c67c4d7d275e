"""The check `kernels`: every product that the library offers gives the right results, through its own `multiply`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from repack.formats.geometry import Dims
from repack.kernels import matrix
from repack.kernels.device import DeviceInfo, is_discrete_gpu
from repack.kernels.matrix import default_of, offered_for, parts_of
from repack.kernels.spec import Arithmetic, Product, ceil_div
from repack.verification.cases import Case, Cases
from repack.verification.checks.offsets import check_as_a_part
from repack.verification.checks.stages import check_router
from repack.verification.loaded import Loaded
from repack.verification.reports import Failure
from repack.verification.trial import first_failure, library_trials

FEW_EXPERTS = 4
TALLEST_TILE = 128  # rows
_PICKS = (1, 2, 3, 8)
_PROMPT_PICKS = 3
_PROMPT, _MOST_NUMBERS_OF_A_PROMPT = 601, 1 << 23  # positions; and activations or results

Checks = Iterator[Failure | None]  # lazily, so that the caller can stop at the first failure


def _most_work_on_a_whole_tensor(info: DeviceInfo) -> int:
    """In multiply-adds. A larger case runs on an excerpt, unless it is one of those that every whole shape meets."""
    if is_discrete_gpu(info):
        return 1 << 31
    return 1 << 23 if info.type == "cpu" else 1 << 27


class Products:
    """The products of one tensor, with the means to try them on it and on its excerpts."""

    def __init__(self, whole: Loaded, rng: np.random.Generator) -> None:
        self.whole, self.rng = whole, rng
        self.routed = whole.dims.experts > 1
        self.offered = offered_for(whole.matrix, self.routed)
        self.brief = whole.suite.driver.info.simulated  # a simulator would take hours over it all
        self._factors = whole.factors(rng)

    def cases(self, loaded: Loaded) -> Cases:
        return Cases(dataclasses.replace(self._factors, bases=loaded.bases), loaded.dims.experts, self.routed)

    def check(self, loaded: Loaded, products: Sequence[Product], case: Case) -> Failure | None:
        failure = first_failure(library_trials(loaded, products, case))
        if failure and case.ids is not None:
            return check_routers(loaded, products, case) or failure  # the earlier stage is the one to name
        return failure

    def affordable(self, positions: int) -> Loaded:
        """The whole tensor, if a batch of that size does not take too long with it."""
        dims, info = self.whole.dims, self.whole.suite.driver.info
        most_work = _most_work_on_a_whole_tensor(info)
        return self.whole if positions * dims.rows * dims.columns <= most_work else self.fewer_rows

    @functools.cached_property
    def fewer_rows(self) -> Loaded:
        """All columns, and rows that end in the same place of a tile as the tensor's."""
        height, columns = self.whole.dims.rows, self.whole.dims.columns
        dims = self.whole.excerpt_dims(Dims(FEW_EXPERTS, TALLEST_TILE + height % TALLEST_TILE, columns))
        return self.whole.excerpt(dims._replace(columns=columns), self.rng)


def check_routers(loaded: Loaded, products: Sequence[Product], case: Case) -> Failure | None:
    """Each width of tile has its own."""
    ids = case.experts[: matrix.MAX_POSITIONS]
    widths = sorted({product.tile_tokens for product in products if product.is_batched})
    failures = (check_router(loaded.suite, part, ids, width) for width in widths for part in parts_of(loaded.matrix))
    return next(filter(None, failures), None)


def check_shape(products: Products) -> Checks:
    """Every column by a sparse probe, and every batch size at which a kernel takes another path."""
    whole, cases = products.whole, products.cases(products.whole)
    if products.routed:  # first, since a product may crash on wrong routing
        for positions in (1, 35) if products.brief else (1, 35, matrix.MAX_POSITIONS):
            yield check_routers(whole, products.offered, cases.scattered(positions))
    yield products.check(whole, products.offered, cases.window_by_window())
    for product in products.offered:
        yield products.check(whole, [product], cases.crowded(product.tile_tokens + 1))
    if not products.brief:
        yield from _at_every_edge(products)
        yield from _in_every_launch_shape(products)
        yield from _by_quarters(products)
        if is_discrete_gpu(whole.suite.driver.info):
            yield from _with_a_prompt(products)
        if products.routed:
            yield from _with_several_picks(products)


def _at_every_edge(products: Products) -> Checks:
    edges = {product: product.batch_edges() for product in products.offered}
    for positions in sorted(set().union(*edges.values())):
        loaded = products.affordable(positions)
        due = [product for product in products.offered if positions in edges[product]]
        # A batched kernel's edges count the positions of one expert, and a matrix-vector kernel's those of all.
        if batched := [product for product in due if product.is_batched]:
            yield products.check(loaded, batched, products.cases(loaded).crowded(positions))
        if others := [product for product in due if not product.is_batched]:
            yield products.check(loaded, others, products.cases(loaded).scattered(positions))


def _in_every_launch_shape(products: Products) -> Checks:
    """How a product is launched follows from the batch and the device in too many ways to meet them all by chance."""
    loaded = products.fewer_rows
    for product in products.offered:
        for held in product.other_launches(loaded.suite, parts_of(loaded.matrix)[0]):
            yield check_as_a_part(loaded, held, products.cases(loaded).crowded(product.tile_tokens + 1))


def _by_quarters(products: Products) -> Checks:
    """The bound of a product in bf16 is 17 times as wide. Quarters of a row make up for that, in every slot."""
    for product in products.offered:
        if product.arithmetic is Arithmetic.BF16:
            loaded = products.fewer_rows
            for case in products.cases(loaded).crowded(product.tile_tokens).in_parts(4):
                yield products.check(loaded, [product], case)


def _with_a_prompt(products: Products) -> Checks:
    """Many tiles of positions by many of rows, as a model has them. Only the host's share of it takes any time."""
    whole = products.whole
    positions = max(1, min(_PROMPT, _MOST_NUMBERS_OF_A_PROMPT // max(whole.dims.rows, whole.dims.columns)))
    picks = _PROMPT_PICKS if products.routed else 1
    for case in products.cases(whole).as_a_model_picks(ceil_div(positions, picks), picks):
        yield products.check(whole, [default_of(whole.matrix, case.positions, products.routed)], case)


def _with_several_picks(products: Products) -> Checks:
    for tokens in (1, 5):
        for picks in _PICKS:
            loaded = products.affordable(tokens * picks)
            for case in products.cases(loaded).as_a_model_picks(tokens, picks):
                yield products.check(loaded, products.offered, case)
