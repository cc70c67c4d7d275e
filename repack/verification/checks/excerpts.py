"""The cases that would cost too much on a whole tensor. Each runs on a small excerpt that suits it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from repack.formats.arrays import Array
from repack.formats.geometry import Dims
from repack.kernels import launch_limits, matrix
from repack.kernels.spec import BLOCK, ceil_div
from repack.model import source_rows
from repack.verification import oracle
from repack.verification.checks.offsets import check_as_a_part, check_end_of_dequantize
from repack.verification.checks.products import FEW_EXPERTS, TALLEST_TILE, Checks, Products
from repack.verification.checks.weights import check_scattered_rows
from repack.verification.loaded import Loaded
from repack.verification.probes import Bases
from repack.verification.trial import Multiply, Trial, first_failure, library_multiply

_PAST_THE_LONGEST = 333  # positions, so that a second launch has a ragged number of tiles
_OTHER_PICKS = (4, 5, 7, 10, 16)  # than those that the whole tensor meets
_MANY_PICKS = 6  # no divisor of a launch
_ROWS_OF_ALL_EXPERTS = 4200
_MANY_BLOCKS = 70_000


def _as_a_part(products: Products, small: Loaded) -> Checks:
    yield check_end_of_dequantize(small)
    for product in products.offered:
        yield check_as_a_part(small, product, products.cases(small).crowded(product.tile_tokens + 3))


def _matrix_with_ids(products: Products, small: Loaded) -> Checks:
    with_ids = [product for product in products.offered if product.takes_ids]  # a self-test may have left none
    if with_ids and not products.routed:
        cases = products.cases(small)._replace(routed=True)
        shared_rows, _ = cases.as_a_model_picks(tokens=5, picks=2)
        for case in cases.crowded(35), shared_rows:
            yield products.check(small, with_ids, case)


def _any_number_of_picks(products: Products, small: Loaded) -> Checks:
    for picks in _OTHER_PICKS if products.routed else ():
        shared_rows, _ = products.cases(small).as_a_model_picks(3, picks)
        yield products.check(small, products.offered, shared_rows)


def _in_short_launches(products: Products, small: Loaded) -> Checks:
    """Only a large product is cut up otherwise."""
    suite, budget = small.suite, small.suite.launch_budget
    if budget == launch_limits.UNLIMITED:
        return
    for product in products.offered:
        suite.launch_budget = 16 * small.dims.columns  # less than any work-group of a product
        try:
            failure = products.check(small, [product], products.cases(small).crowded(product.tile_tokens + 3))
        finally:
            suite.launch_budget = budget
        yield failure


def _used_again(products: Products, small: Loaded) -> Checks:
    """A matrix outlasts the loading of another, a result outlasts the next product, and x may change in place."""
    neighbour = products.whole.excerpt(small.dims, products.rng)
    for product in products.offered:
        case = products.cases(small).scattered(2)
        changed = case._replace(factors=products.cases(small).factors.dense(2))
        multiply = library_multiply(small, product, case)
        first, second = Trial(small, product, case, multiply), Trial(small, product, changed, multiply)
        x = first.x.copy()
        first_results = multiply(x)
        x[:] = second.x
        second_results = multiply(x)
        for trial, results in (first, first_results), (second, second_results):
            wrong = small.first_wrong_result(trial.case, [results], product.arithmetic)
            yield trial.trace(wrong) if wrong else None
    yield products.check(neighbour, products.offered[:1], products.cases(neighbour).one_token())


def _lopsided_codes(weights: Array) -> Iterator[Array]:
    """Codes for two bases, [2, blocks, 32], that random ones never are."""
    blocks = weights.shape[1] // BLOCK
    strongest_row = weights[np.abs(weights).max(axis=1).argmax()]
    # The largest dot products: with weights that are all of one sign, and with those of one row.
    signs = np.stack([np.ones_like(strongest_row), np.where(strongest_row < 0, -1, 1)]).reshape(2, blocks, BLOCK)
    yield signs * np.where(np.arange(BLOCK) == 0, 126, 127)  # an odd sum, which f16 cannot hold
    # An outlier in each place of a block.
    places = np.arange(ceil_div(BLOCK, 2 * blocks) * 2 * blocks) % BLOCK
    outliers = np.where(places[:, None] == np.arange(BLOCK), 127, 1)
    yield from outliers.reshape(-1, 2, blocks, BLOCK)
    # Zeros but for one half of a block, or for one word of four codes, as a ReLU leaves them.
    for kept in 16, 4:
        stretches = np.arange(2 * blocks)[:, None] % (BLOCK // kept)
        yield np.where(np.arange(BLOCK) // kept == stretches, 127 - np.arange(BLOCK) % kept, 0).reshape(
            2, blocks, BLOCK
        )


def _lopsided_activations(products: Products, small: Loaded) -> Checks:
    """Each block is a window here, so that any of them can be zero."""
    rng = products.rng
    blocks = source_rows(small.tensor, np.arange(small.row_count))
    weights = oracle.expected(small.layout, blocks)
    for codes in _lopsided_codes(weights.weights):
        bases = Bases.of_codes(codes, BLOCK, small.bases.exponent, rng)
        loaded = dataclasses.replace(small, bases=bases, sums=small.host_sums(bases, blocks, weights))
        cases = products.cases(loaded)
        of_one_sign = [sign * np.abs(cases.factors.dense(1, base)) for base in (0, 1) for sign in (1, -1)]
        with_gaps = cases.factors.dense(4) * rng.integers(0, 2, (4, loaded.bases.windows, 1))
        all_zero = np.zeros_like(with_gaps[:1])
        case = cases.through_every_expert(np.concatenate([*of_one_sign, with_gaps, all_zero]))
        yield products.check(loaded, products.offered, case)


def _beside_spoiled_tokens(multiply: Multiply) -> Multiply:
    """Every third token is NaN or infinite, all over or here and there. Its own results are those of a run without."""

    def spoiling(x: Array) -> Array:
        spoiled = x.copy()
        spoiled[0::6], spoiled[3::12, ::37], spoiled[9::12] = np.nan, np.inf, np.inf
        results = multiply(spoiled)
        results[::3] = multiply(x)[::3]
        return results

    return spoiling


def _tokens_keep_apart(products: Products, small: Loaded) -> Checks:
    for product in products.offered:
        case = products.cases(small).crowded(product.tile_tokens + 4)
        multiply = _beside_spoiled_tokens(library_multiply(small, product, case))
        failure = first_failure([Trial(small, product, case, multiply)])
        yield failure and dataclasses.replace(failure, message=f"{failure.message}, beside a token that is not finite")


def check_end_of_ragged_rows(products: Products) -> Checks:
    """A kernel may read on into the next token there, and an excerpt of a long row ends with a whole window."""
    is_ragged = products.whole.dims.columns % products.whole.bases.window != 0
    if is_ragged and not products.brief:
        yield from _tokens_keep_apart(products, products.fewer_rows)


def _longest_launch(products: Products, wide: Loaded) -> Checks:
    yield products.check(wide, products.offered, products.cases(wide).scattered(matrix.MAX_POSITIONS))


def _many_rows(products: Products, wide: Loaded) -> Checks:
    yield check_scattered_rows(wide, products.rng, at_least=_MANY_BLOCKS * BLOCK // wide.dims.columns)


def _long_prompt(products: Products, tall: Loaded) -> Checks:
    tokens = ceil_div(matrix.MAX_POSITIONS + _PAST_THE_LONGEST, _MANY_PICKS)
    for case in products.cases(tall).as_a_model_picks(tokens, _MANY_PICKS):
        yield products.check(tall, products.offered, case)


class _Excerpt(NamedTuple):
    purpose: str
    most: Dims
    checks: tuple[Callable[[Products, Loaded], Checks], ...]


def _excerpts(products: Products) -> list[_Excerpt]:
    small = Dims(experts=FEW_EXPERTS, rows=70, columns=1024)
    if products.brief:
        return [_Excerpt("small", small, (_as_a_part,))]
    experts = products.whole.dims.experts
    tall_rows = min(TALLEST_TILE + 2, ceil_div(_ROWS_OF_ALL_EXPERTS, experts))
    launches = (_as_a_part, _matrix_with_ids, _any_number_of_picks, _in_short_launches, _used_again)
    return [
        _Excerpt("small", small, (*launches, _lopsided_activations, _tokens_keep_apart)),
        # With these sizes, the launches count past 16 bits in each of their buffers.
        _Excerpt("wide", Dims(experts=FEW_EXPERTS, rows=19, columns=1024), (_longest_launch, _many_rows)),
        _Excerpt("tall", Dims(experts=experts, rows=tall_rows, columns=256), (_long_prompt,)),
    ]


Met = set[tuple[str, str, Dims]]  # layouts, with the purposes and the sizes of excerpts that have passed


def check_excerpts(products: Products, met: Met) -> Checks:
    """Most shapes of a layout give excerpts of the same sizes, and those are checked once."""
    whole = products.whole
    for excerpt in _excerpts(products):
        dims = whole.excerpt_dims(excerpt.most)
        key = (whole.layout.id, excerpt.purpose, dims)
        if key not in met:
            loaded = whole.excerpt(dims, products.rng)
            for check in excerpt.checks:
                yield from check(products, loaded)
            if len(loaded.live_rows()):
                met.add(key)
