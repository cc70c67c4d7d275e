"""After a failure, reads weights back through the product, one column for each token, to see which are wrong."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from repack.formats.arrays import Array
from repack.kernels.spec import ceil_div
from repack.verification.cases import Case
from repack.verification.on_host.design import Design
from repack.verification.on_host.patterns import describe_extent, find_pattern
from repack.verification.on_host.precision import Magnitudes
from repack.verification.on_host.product import BlackBox, Sighting
from repack.verification.on_host.reduction import Reduction
from repack.verification.on_host.rounds import NEGLIGIBLE
from repack.verification.reports import Extent
from repack.verification.tracing import PEAK

SECONDS = 3.0  # after which no further call is started, once the failing column has been read
_SPAN = 256  # columns that are read together: whole blocks of every type
_NOT_ALONE = (
    "The fault is gone when all tokens have the same activations and experts, so it may mix up tokens or picks, or be"
    " a race"
)


class _Cell(NamedTuple):
    """All rows of some columns of one expert."""

    expert: int
    span: int


class _Caller:
    """Repeats a failing call with other activations. All tokens pick the failing token's experts."""

    def __init__(self, box: BlackBox, sighting: Sighting) -> None:
        self._box, self._case, self._token = box, sighting.case, sighting.token
        self._filler = sighting.x[sighting.row_of_x]
        self._picks = sighting.case.positions // sighting.case.tokens
        self._pick = sighting.place.position % self._picks

    def _case_for(self, expert: int) -> Case:
        if self._case.ids is None:
            return self._case
        route = self._case.ids[self._token].copy()
        route[route == expert] = route[self._pick]  # no token picks an expert twice
        route[self._pick] = expert
        return self._case._replace(ids=np.tile(route, (self._case.tokens, 1)))

    def results(self, expert: int, tokens: Array, rows: Array) -> Array:
        """Give those tokens those rows, and the others the failing one. Return their results, f32 [tokens, M]."""
        x = np.tile(self._filler, (self._case.tokens, 1))
        x[tokens] = rows
        y = self._box.run(self._case_for(expert), x.repeat(len(self._case.probes) // len(x), axis=0))
        own: Array = y[tokens * self._picks + self._pick]
        return own.astype(np.float32)


class _Reader:
    """Counts the wrong weights along each axis. Only `tokens`, at which the fault shows, carry its probes."""

    def __init__(self, caller: _Caller, design: Design, tokens: Array) -> None:
        self._caller, self._design, self._tokens, self._weights = caller, design, tokens, design.weights
        self._deadline = monotonic() + SECONDS
        experts, rows, columns = design.weights.dims
        self.wrong_rows = np.zeros(rows, bool)
        self.wrong = np.zeros((experts, columns), np.int64)  # how many rows
        self.is_read = np.zeros((experts, columns), bool)

    @property
    def has_time(self) -> bool:
        return monotonic() < self._deadline

    def is_right(self, expert: int) -> bool:
        """Whether dense probes show that it has no error worth reading. Under much rounding they cannot."""
        table = self._design.dense
        pairs = np.flatnonzero(table.expert_of == expert)
        for start in range(0, len(pairs), len(self._tokens)):
            some = pairs[start : start + len(self._tokens)]
            y = self._caller.results(expert, self._tokens[: len(some)], table.probes.activations(table.probe_of[some]))
            negligible = NEGLIGIBLE / table.probes.width * table.sums.sizes[some]
            half_a_step = table.sums.steps[some] * table.probes.smallest / 2
            if not (np.abs(y - table.sums.expected[some]) <= np.minimum(negligible, half_a_step)).all():
                return False
        return True

    def read(self, cell: _Cell, first_column: int = 0) -> None:
        """Read a cell for as long as there is time, but always some of it. `first_column` comes first, if it has it."""
        weights, peak = self._weights, PEAK * self._design.code_unit(1)
        span = range(cell.span * _SPAN, min((cell.span + 1) * _SPAN, weights.dims.columns))
        rows = slice(cell.expert * weights.dims.rows, (cell.expert + 1) * weights.dims.rows)
        right, bounds = weights.decode(rows, span), self._bounds(weights.magnitudes(rows, span), peak)
        order = np.roll(np.arange(len(span)), -span.index(first_column) if first_column in span else 0)
        for start in range(0, len(order), len(self._tokens)):
            places = order[start : start + len(self._tokens)]
            x = np.zeros((len(places), weights.dims.columns), np.float32)
            x[np.arange(len(places)), span.start + places] = peak
            errors = np.abs(
                self._caller.results(cell.expert, self._tokens[: len(places)], x).T / peak - right[:, places]
            )
            is_wrong = ~(errors <= bounds[:, places // weights.weights_per_scale])
            self.wrong_rows |= is_wrong.any(axis=1)
            self.wrong[cell.expert, span.start + places] = is_wrong.sum(axis=0)
            self.is_read[cell.expert, span.start + places] = True
            if not self.has_time:
                return

    def _bounds(self, magnitudes: Magnitudes, peak: float) -> Array:
        """Return the contract's bound for a weight that is read alone, for each run of them that share a scale."""
        declared = self._design.declared
        bounds: Array = declared.relative_error(1) * magnitudes.sizes + declared.underflow(1.0, peak) / peak
        return bounds + magnitudes.scale_underflow if declared.weights_in_f16 else bounds


def _other_cells(first: _Cell, experts: list[int], spans: int) -> Iterator[_Cell]:
    """Yield, in turns and each in a random order, cells of its expert, cells of its columns and all the others."""
    rng = np.random.default_rng(0)
    cells = [_Cell(expert, span) for expert in experts for span in range(spans)]
    cells = [cells[index] for index in rng.permutation(len(cells)) if cells[index] != first]
    of_expert = [cell for cell in cells if cell.expert == first.expert]
    of_span = [cell for cell in cells if cell.span == first.span]
    others = [cell for cell in cells if cell.expert != first.expert and cell.span != first.span]
    for turn in itertools.zip_longest(of_expert, of_span, others):
        yield from filter(None, turn)


def _count_wrong(reader: _Reader, first: _Cell, suspects: list[int]) -> float:
    """Return how many weights are wrong. What was not read is estimated from the cells that were sampled with it."""
    experts, columns = reader.wrong.shape
    in_expert = (np.arange(experts) == first.expert)[:, None]
    in_span = np.arange(columns) // _SPAN == first.span
    is_suspect = np.isin(np.arange(experts), suspects)[:, None]
    count = 0.0
    for stratum in (in_expert & in_span, in_expert & ~in_span, ~in_expert & in_span, ~in_expert & ~in_span):
        sample = stratum & reader.is_read
        mean = reader.wrong[sample if sample.any() else reader.is_read].mean()
        count += float(reader.wrong[sample].sum() + mean * np.count_nonzero(stratum & is_suspect & ~sample))
    return count


@np.errstate(all="ignore")
def find_extent(box: BlackBox, design: Design, sighting: Sighting) -> Extent:
    """Find the tokens that a fault hits, and the weights that are wrong for those, at the sighting's batch size."""
    weights, place, caller = design.weights, sighting.place, _Caller(box, sighting)
    all_tokens, failing = np.arange(sighting.case.tokens), sighting.x[sighting.row_of_x]
    errors = np.abs(caller.results(place.expert, all_tokens, failing)[:, place.row] - place.expected)
    wrong_tokens = ~(errors <= Reduction(box, weights, sighting).first_bound(design.declared))
    if not wrong_tokens.any():
        return Extent(share=0.0, description=_NOT_ALONE)

    reader = _Reader(caller, design, all_tokens[wrong_tokens])
    column = int(np.flatnonzero(failing).max(initial=0))
    first = _Cell(place.expert, column // _SPAN)
    reader.read(first, column)
    experts = range(weights.dims.experts)
    suspects = [
        expert for expert in experts if expert == first.expert or not (reader.has_time and reader.is_right(expert))
    ]
    for cell in _other_cells(first, suspects, ceil_div(weights.dims.columns, _SPAN)):
        if reader.has_time:
            reader.read(cell)

    is_known = reader.is_read.copy()
    is_known[np.setdiff1d(experts, suspects)] = True
    count = _count_wrong(reader, first, suspects)
    axes: dict[str, tuple[Any, Any]] = {
        "tokens": (wrong_tokens, np.ones_like(wrong_tokens)),
        "experts": (reader.wrong.any(axis=1), is_known.any(axis=1)),
        "rows": (reader.wrong_rows, np.ones_like(reader.wrong_rows)),
        "columns": (reader.wrong.any(axis=0), reader.is_read.any(axis=0)),
    }
    extent = Extent(
        share=count / (weights.rows * weights.dims.columns),
        description="",
        share_examined=float(is_known.mean()),
        **{axis: find_pattern(*masks) for axis, masks in axes.items()},
    )
    return dataclasses.replace(extent, description=describe_extent(extent, weights, sighting.case.tokens))
