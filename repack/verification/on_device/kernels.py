"""Proves a layout's kernels on generated weights: batch sizes, picks, launches and activations.

Of a model, they take only its number of experts and its longest row. So `verify`, `selftest` and `bench` all run
these same jobs.
"""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from repack.execution.workplace import Workplace
from repack.formats.layouts.for_raw import KERNEL_LAYOUTS
from repack.formats.limits import MIB
from repack.kernels import launch_limits
from repack.kernels.scratch import Scratch
from repack.kernels.spec import BLOCK, Product, ceil_div
from repack.verification.findings import ProofResult
from repack.verification.on_device.generated import Generated, Subject
from repack.verification.on_device.launches import (
    check_as_a_part,
    check_end_of_dequantize,
    check_short_launches,
    check_unknown_ids,
)
from repack.verification.on_device.loaded import Checks, Loaded, altered, first_failure
from repack.verification.on_device.queueing import Queued, check_queued
from repack.verification.on_device.shapes import PROMPT, check_beside_spoiled_tokens, check_prompt, check_shape
from repack.verification.on_device.stages import check_long_transfer, check_quantizer
from repack.verification.on_device.trials import Trials
from repack.verification.on_device.weights import check_all_rows, check_scattered_rows
from repack.verification.reports import Failure

_TURNS = 3  # cases that the batch sizes take turns with, so that none finds its own values in scratch memory
_TOKENS_AND_PICKS = [(tokens, picks) for tokens in (1, 5) for picks in (1, 2, 3, 8)]
_TOKENS_AND_PICKS += [(3, picks) for picks in (4, 5, 7, 10, 16)]
_PAST_THE_LONGEST = 333  # positions, so that a second launch has a ragged number of tiles
_MANY_PICKS = 6  # no divisor of a launch
_LARGE_PAGE = 2 * MIB
_MANY_BLOCKS = 70_000  # past 16 bits


def _at_every_edge(trials: Trials, product: Product) -> list[Queued]:
    """Make a case for each of the product's batch edges.

    A batched kernel's edges count the positions of one expert, and a matrix-vector kernel's those of all.
    """
    edges, dense = product.batch_edges(), trials.kinds.dense
    by_edge: dict[int, Queued] = {}
    for turn in range(_TURNS):
        own = edges[turn::_TURNS]
        longest = max(own, default=1)
        case = trials.crowded(longest, turn) if product.is_batched else trials.cases.scattered(dense, longest)
        of_other_experts = case.tokens - longest
        by_edge |= {edge: Queued.of(product, case, of_other_experts + edge) for edge in own}
    return [by_edge[edge] for edge in edges]


def _with_several_picks(trials: Trials, product: Product) -> list[Queued]:
    return [
        Queued.of(product, case)
        for tokens, picks in _TOKENS_AND_PICKS
        for case in trials.cases.like_a_model(trials.kinds.dense, tokens, picks)
    ]


def _check_matrix_with_ids(trials: Trials, product: Product) -> Checks:
    with_ids = Trials(trials.loaded, trials.table, trials.rng, with_ids=True)
    shared_rows, _ = with_ids.cases.like_a_model(trials.kinds.dense, tokens=5, picks=2)
    for case in with_ids.crowded(35), shared_rows:
        yield with_ids.check(product, case)
    yield from check_unknown_ids(with_ids, product)


def _check_used_again(trials: Trials, product: Product) -> Checks:
    """Check that a result outlasts the next product, and that x and the ids may be refilled in place."""
    first, second = (
        trials.cases.crowded(trials.kinds.dense, 2, expert) for expert in (0, trials.loaded.dims.experts - 1)
    )
    x, ids = trials.activations(product, first), None if first.ids is None else first.ids.astype(np.uint32)
    first_results = trials.loaded.matrix.multiply(x, ids, kernel=product.name)
    x[:] = trials.activations(product, second)
    if ids is not None:
        ids[:, 0] = second.experts
    second_results = trials.loaded.matrix.multiply(x, ids, kernel=product.name)
    for case, results in (first, first_results), (second, second_results):
        yield trials.judge(product, case, results, trials.through_the_library(product, case))


def _check_every_batch_size(trials: Trials, product: Product) -> Checks:
    with_picks = _with_several_picks(trials, product) if trials.loaded.is_bank else []
    yield check_queued(trials, [*_at_every_edge(trials, product), *with_picks])


def _check_small_batches(trials: Trials, product: Product) -> Checks:
    loaded = trials.loaded
    yield check_as_a_part(trials, product)
    if loaded.is_bank:
        yield from check_unknown_ids(trials, product)
    if loaded.is_brief:
        return
    yield trials.check(product, trials.ordinary_cases.through_every_expert(trials.kinds.uneven))
    if product.takes_ids and not loaded.is_bank:
        yield from _check_matrix_with_ids(trials, product)
    yield check_short_launches(trials, product)
    yield from _check_used_again(trials, product)
    yield check_beside_spoiled_tokens(trials, product)


def _check_long_batches(trials: Trials, product: Product) -> Checks:
    loaded, dense = trials.loaded, trials.kinds.dense
    if loaded.is_bank:  # first, since a product may crash on wrong routing
        for positions in 1, launch_limits.MAX_POSITIONS:
            yield trials.check_routing(product, trials.cases.scattered(dense, positions))
    tokens = ceil_div(launch_limits.MAX_POSITIONS + _PAST_THE_LONGEST, _MANY_PICKS)
    for case in trials.cases.like_a_model(dense, tokens, _MANY_PICKS):
        yield trials.check(product, case)


def _check_up_to_a_page_boundary(trials: Trials, product: Product) -> Checks:
    """Fill a new buffer with x to the end of a large page, where a read that goes on is most likely to fault."""
    suite = trials.loaded.suite
    case = trials.cases.scattered(trials.kinds.dense, _LARGE_PAGE // (4 * trials.loaded.dims.columns))
    with altered(suite, scratch=Scratch(suite.driver)):
        failure = trials.check(product, case)
    yield failure


def _check_decoding(subject: Subject, rng: np.random.Generator) -> Checks:
    loaded = subject.loaded
    yield check_all_rows(loaded)
    yield check_end_of_dequantize(loaded)
    at_least = 0 if loaded.is_brief else _MANY_BLOCKS * BLOCK // loaded.dims.columns
    yield check_scattered_rows(loaded, rng, at_least)


def _on_generated_weights(loaded: Loaded, checks: Checks) -> Failure | None:
    failure = first_failure(checks)
    shape = list(loaded.dims if loaded.is_bank else loaded.dims[1:])
    return failure and dataclasses.replace(failure, message=f"on generated weights {shape}, {failure.message}")


@dataclass(frozen=True)
class KernelProof:
    """A job that proves one product of a layout, for matrices or for banks of that many experts.

    Without a product, it proves what they all rest on: the decoding and the quantiser. Where no model's shapes will be
    proved, `with_shapes` tries some in their place.
    """

    layout: str
    experts: int
    columns: int  # of the longest row
    product: str | None
    with_shapes: bool = False

    def __call__(self, place: Workplace) -> ProofResult:
        suite = place.suite(KERNEL_LAYOUTS[self.layout].api)
        generated = place.kept(Generated, self.layout, self.experts, self.columns)
        product, layout = self._product_of(generated.ragged), generated.ragged.loaded.layout
        if product and not suite.builds(product, layout):
            return ProofResult(warnings=(suite.unbuilt[product.label(layout)],), was_declined=True)
        rng = np.random.default_rng(zlib.crc32(repr(self).encode()))
        checks = self._product_checks(generated, rng) if self.product else self._basics(generated, rng)
        with altered(suite, poisons_results=True):
            failure = first_failure(checks)
        return ProofResult(failure, kernels=tuple(suite.labels_run))

    def _basics(self, generated: Generated, rng: np.random.Generator) -> Checks:
        loaded = generated.ragged.loaded
        yield _on_generated_weights(loaded, _check_decoding(generated.ragged, rng))
        yield check_quantizer(loaded.suite, rng)
        for subject in generated.instead_of_a_model if self.with_shapes else ():
            yield _on_generated_weights(subject.loaded, iter([check_all_rows(subject.loaded)]))

    def _product_of(self, subject: Subject) -> Product | None:
        """Find the product among the subject's. A device may have room for it with a model's tensor and not here."""
        return next((product for product in subject.loaded.products if product.name == self.product), None)

    def _product_checks(self, generated: Generated, rng: np.random.Generator) -> Checks:
        def on(subject: Subject, check: Callable[[Trials, Product], Checks]) -> Failure | None:
            product = self._product_of(subject)
            if not product:
                return None
            return _on_generated_weights(subject.loaded, check(Trials(subject.loaded, subject.table, rng), product))

        yield on(generated.ragged, _check_small_batches)
        if not generated.ragged.loaded.is_brief:
            for subject in list(filter(self._product_of, generated.for_every_batch_size)) or [generated.ragged]:
                yield on(subject, _check_every_batch_size)
            yield on(generated.tiny, _check_long_batches)
            yield on(generated.even, _check_up_to_a_page_boundary)
            yield on(generated.tall, lambda trials, product: check_prompt(trials, product, PROMPT))
        for subject in generated.instead_of_a_model if self.with_shapes else ():
            yield on(subject, lambda trials, product: check_shape(trials, trials, product))


@dataclass(frozen=True)
class TransferProof:
    """A job that proves a long transfer, on which every layout of the API relies."""

    api: str
    product: None = None

    def __call__(self, place: Workplace) -> ProofResult:
        return ProofResult(check_long_transfer(place.suite(self.api)))


def kernel_proofs(
    layout: str, experts: int, columns: int, products: Iterable[str], with_shapes: bool = False
) -> list[KernelProof]:
    return [KernelProof(layout, experts, columns, product, with_shapes) for product in (None, *products)]
