"""Proves a product on one shape: what depends on its rows and columns. kernels.py proves what does not."""

from __future__ import annotations

import dataclasses

import numpy as np

from repack.formats.arrays import Array
from repack.kernels.matrix import default_of
from repack.kernels.spec import Arithmetic, Product, ceil_div
from repack.verification.cases import Case
from repack.verification.on_device.large import check_far_corner, check_within_budget
from repack.verification.on_device.loaded import Checks, altered, most_work
from repack.verification.on_device.overruns import GuardedScratch
from repack.verification.on_device.probes import short_window
from repack.verification.on_device.queueing import Queued, check_queued
from repack.verification.on_device.trials import Trials
from repack.verification.reports import Failure

PROMPT = 601  # positions
_PROMPT_PICKS = 3
_MOST_NUMBERS_OF_A_PROMPT = 1 << 23  # activations or results
# Factors for tokens that take the four quarters in turn, twice. Each quarter stays sound once.
_ODD_TOKENS = np.array([1, np.nan, 1, 1, np.nan, 1, 0, 0], np.float32)


def check_beside_spoiled_tokens(trials: Trials, product: Product) -> Failure | None:
    """Make every third token NaN or infinite, all over or here and there. The others must stay right."""
    case = trials.crowded(product.tile_tokens + 4)
    multiply = trials.through_the_library(product, case)

    def spoiling(x: Array) -> Array:
        spoiled = x.copy()
        spoiled[0::6], spoiled[3::12, ::37], spoiled[9::12] = np.nan, np.inf, np.inf
        return multiply(spoiled)

    results = spoiling(trials.activations(product, case))
    is_sound = np.ones(results.shape, bool)
    is_sound[::3] = False
    failure = trials.judge(product, case, results, spoiling, among=is_sound)
    return failure and dataclasses.replace(failure, message=f"{failure.message}, beside a token that is not finite")


def check_prompt(trials: Trials, product: Product, positions: int) -> Checks:
    """Many tiles of tokens by many of rows, as a model has them."""
    picks = _PROMPT_PICKS if trials.loaded.is_bank else 1
    for case in trials.cases.like_a_model(trials.kinds.dense, ceil_div(positions, picks), picks):
        yield trials.check(product, case)


def _prompt_if_affordable(whole: Trials, product: Product) -> Checks:
    """Check a prompt on the whole tensor, if the library would choose this product for it."""
    loaded, (_, rows, columns) = whole.loaded, whole.loaded.dims
    positions = max(1, min(PROMPT, _MOST_NUMBERS_OF_A_PROMPT // max(rows, columns)))
    is_affordable = positions * rows * columns <= most_work(loaded.info)
    if is_affordable and default_of(loaded.matrix, positions, loaded.is_bank) is product:
        yield from check_prompt(whole, product, positions)


def _with_zeros_and_nan(excerpt: Trials) -> Case:
    """Make a case of the quarters, whose bound is tight in a long row, among tokens of zeros and of NaN.

    Sums that meet in pairs must not take either for a mark, nor let a NaN spread to its neighbour.
    """
    case = excerpt.ordinary_cases.crowded(excerpt.kinds.quarters, len(_ODD_TOKENS), excerpt.live_experts[-1])
    return case._replace(factors=case.factors * _ODD_TOKENS)


def _check_every_launch(excerpt: Trials, product: Product) -> Failure | None:
    """Check each way to launch the product. Batches and devices choose among too many to meet all by chance."""
    cases = [excerpt.crowded(product.tile_tokens + 1, turn) for turn in range(2)]
    loaded, guarded = excerpt.loaded, GuardedScratch(excerpt.loaded.suite.driver)
    launches, odd_case = product.other_launches(loaded.suite, loaded.parts[0]), _with_zeros_and_nan(excerpt)
    queue = [Queued.of(held, cases[index % 2]) for index, held in enumerate(launches or [product])]
    queue += [Queued.of(held, odd_case) for held in launches]
    with altered(loaded.suite, scratch=guarded):
        failure = check_queued(excerpt, queue)
    if failure:
        return failure
    label = product.label(loaded.layout)
    if guarded.was_overrun():
        return Failure("kernels", "the kernel, or one before it, writes past the end of a buffer", label)
    if not (guarded.counters_are_zeros(label) and loaded.suite.scratch.counters_are_zeros(label)):
        return Failure("kernels", "the kernel does not leave zeros in a buffer where its next launch needs them", label)
    return None


def _check_by_quarters(excerpt: Trials, product: Product) -> Failure | None:
    """Check every slot with quarters of a row, which make up for a bound that in bf16 is 17 times as wide."""
    expert = excerpt.loaded.dims.experts - 1
    cases = [excerpt.ordinary_cases.crowded([probe], product.tile_tokens, expert) for probe in excerpt.kinds.quarters]
    return check_queued(excerpt, [Queued.of(product, case) for case in cases])


def check_shape(whole: Trials, excerpt: Trials, product: Product) -> Checks:
    """Check a product on a tensor's shape.

    The excerpt has all the columns, and rows that end in the same place of a tile as the tensor's.
    """
    tile, columns = product.tile_tokens, whole.loaded.dims.columns
    yield check_within_budget(whole, product, whole.ordinary_cases.through_every_expert(whole.kinds.sparse))
    for turn in range(2 if whole.loaded.is_bank else 1):
        yield check_within_budget(whole, product, whole.crowded(tile + 1, turn))
    if whole.loaded.is_brief:
        return
    if len(excerpt.kinds.sparse) > len(whole.kinds.sparse):
        yield excerpt.check(product, excerpt.ordinary_cases.through_every_expert(excerpt.kinds.sparse))
    yield excerpt.check(product, excerpt.crowded(3 * tile - 1, turn=2))
    yield _check_every_launch(excerpt, product)
    if product.arithmetic is Arithmetic.BF16:
        yield _check_by_quarters(excerpt, product)
    if columns % short_window(columns):  # a kernel may read on into the next token there
        yield check_beside_spoiled_tokens(excerpt, product)
    yield check_far_corner(whole, product)
    yield from _prompt_if_affordable(whole, product)
