"""The right results of some probes, and how far a call's results lie from them."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np

from repack.formats.arrays import Array
from repack.verification.cases import Case
from repack.verification.judging import Wrong
from repack.verification.on_host import c_reference, reference
from repack.verification.on_host.precision import Precision
from repack.verification.on_host.probes import Probes
from repack.verification.on_host.weights import Weights

_COMPARED_AT_ONCE = 1 << 16  # results; so many stay in the cache


class Results(NamedTuple):
    """What a product gave, with the positions that a table has answers for."""

    y: Array  # [all positions, M]
    positions: Array
    pairs: Array  # the table's, for each of those positions
    factors: Array

    def only(self, chosen: Array | slice) -> Results:
        return Results(self.y, self.positions[chosen], self.pairs[chosen], self.factors[chosen])

    def chunks(self) -> list[Results]:
        length = max(1, _COMPARED_AT_ONCE // self.y.shape[1])
        return [self.only(slice(start, start + length)) for start in range(0, len(self.pairs), length)]


class Table:
    """It has the sums of each **pair** of a probe and an expert that is `wanted`, which is bool [probes, E].

    A result's **relative error** is its distance from the right one, over the sum of its terms' sizes.
    """

    def __init__(self, weights: Weights, least: reference.LeastStep, probes: Probes, wanted: Array) -> None:
        self.probes, self.wanted = probes, wanted
        self._weights, self._least = weights, least
        self.expert_of, self.probe_of = np.nonzero(wanted.T)  # for each pair
        self._pair_of = np.full(wanted.shape, -1)
        self._pair_of[self.probe_of, self.expert_of] = np.arange(len(self.probe_of))
        self.sums = reference.multiply(weights, least, probes.vectors, probes.windows[self.probe_of], self.expert_of)

    def results(self, case: Case, y: Array) -> Results:
        pairs = self._pair_of[case.probes.repeat(case.picks), case.experts]
        return Results(y, np.arange(len(y)), pairs, case.factors.repeat(case.picks)).only(pairs >= 0)

    def _underflow(self, pairs: Array, precision: Precision) -> Array:
        probes = self.probe_of[pairs]
        underflow = precision.underflow(self.probes.terms[probes], self.probes.totals[probes])
        return underflow.astype(np.float32)[:, None]

    def _least_sizes(self, pairs: Array, precision: Precision) -> Array:
        """Return the size at which rounding loses as much as underflow can."""
        return self._underflow(pairs, precision) / np.float32(precision.relative_error(1))

    def sizes(self, pairs: Array, precision: Precision) -> Array:
        """Return what some pairs' errors are relative to. It counts underflow, lest tiny rows pass for imprecise."""
        sizes: Array = self.sums.sizes[pairs]
        sizes += self._least_sizes(pairs, precision)
        return sizes

    @np.errstate(all="ignore")
    def errors(self, results: Results) -> Array:
        """Return each result's distance from the right one, as if its factor were 1. It may be NaN."""
        errors: Array = results.y[results.positions].astype(np.float32, copy=False)
        errors *= 1 / results.factors[:, None]
        errors -= self.sums.expected[results.pairs]
        return np.abs(errors, out=errors)

    @np.errstate(all="ignore")
    def relative_errors(self, results: Results, precision: Precision) -> Array:
        errors = self.errors(results)
        errors /= self.sizes(results.pairs, precision)
        return errors

    def worst_errors(self, results: Results, precision: Precision) -> Array:
        """Return the largest relative error of each position."""
        if c_reference.extension:
            return c_reference.worst_errors(
                results.y,
                self.sums.expected,
                self.sums.sizes,
                position=results.positions,
                pair=results.pairs,
                factor=results.factors,
                underflow=self._least_sizes(results.pairs, precision)[:, 0],
            )
        worst = [self.relative_errors(chunk, precision).max(axis=1) for chunk in results.chunks()]
        return np.concatenate([np.zeros(0, np.float32), *worst])

    def describe(self, results: Results, index: int, row: int) -> Wrong:
        """Return the place and the values of one result, whose position is the `index`th of those in `results`."""
        position, pair = int(results.positions[index]), results.pairs[index]
        expected = float(self.sums.expected[pair, row]) * float(results.factors[index])
        return Wrong(position, int(self.expert_of[pair]), row, None, expected, float(results.y[position, row]))

    def first_outside(self, results: Results, precision: Precision) -> Wrong | None:
        """Find the first result that is outside the contract's bound, as NaN always is."""
        for chunk in results.chunks():
            errors, bounds = self.errors(chunk), self._bounds(chunk.pairs, precision)
            for index in np.flatnonzero(~(errors <= bounds).all(axis=1)).tolist():
                # This part of the bound is nearly always 0, and costs a pass over the weights.
                bounds[index] += self._scale_underflow(int(chunk.pairs[index]), precision)
                is_right = errors[index] <= bounds[index]
                if not is_right.all():
                    return self.describe(chunk, index, int(is_right.argmin()))
        return None

    @np.errstate(over="ignore")
    def _bounds(self, pairs: Array, precision: Precision) -> Array:
        probes = self.probe_of[pairs]
        terms, term_index = np.unique(self.probes.terms[probes], return_inverse=True)
        shares = np.array([precision.relative_error(count) for count in terms.tolist()], np.float32)[term_index, None]
        bounds: Array = shares * self.sums.sizes[pairs] + self._underflow(pairs, precision)
        for index in np.flatnonzero(self.probes.is_uneven[probes]):
            drift = precision.quantiser_drift() * self._sizes_at_peak[int(pairs[index])]
            bounds[index] += (1 + shares[index]) * drift
        return bounds

    @cached_property
    def _sizes_at_peak(self) -> dict[int, Array]:
        """For the pairs of uneven probes: their sums of sizes if each value were as large as the probe's largest."""
        pairs = np.flatnonzero(self.probes.is_uneven[self.probe_of])
        magnitudes = np.abs(self.probes.vectors)
        peaks = np.sign(magnitudes) * magnitudes.max(axis=1, keepdims=True)
        windows = self.probes.windows[self.probe_of[pairs]]
        sums = reference.multiply(self._weights, self._least, peaks, windows, self.expert_of[pairs])
        return dict(zip(pairs.tolist(), sums.sizes, strict=True))

    def _scale_underflow(self, pair: int, precision: Precision) -> Array | float:
        """Return what the results of a pair may lose because their scales are subnormal in f16."""
        weights, probe = self._weights, self.probe_of[pair]
        if not (precision.weights_in_f16 and weights.has_codes):
            return 0.0
        _, start, stop = self.probes.windows[probe].tolist()
        columns, first_row = weights.whole_blocks(start, stop), int(self.expert_of[pair]) * weights.dims.rows
        losses = weights.magnitudes(slice(first_row, first_row + weights.dims.rows), columns).scale_underflow
        x = np.abs(self.probes.activations(np.array([probe]))[0, columns.start : columns.stop])
        if self.probes.is_uneven[probe]:
            x += precision.quantiser_drift() * x.max() * (x > 0)
        of_rows: Array = losses @ x.reshape(losses.shape[1], -1).sum(axis=1)
        return of_rows

    def relative_steps(self, precision: Precision) -> Array:
        """Return the least relative error that a wrong code step would cause, for each pair of a covering probe."""
        every_pair = np.arange(len(self.probe_of))
        with np.errstate(over="ignore"):
            least: Array = (self.sums.steps / self.sizes(every_pair, precision)).min(axis=1)
        return least * self.probes.smallest

    def largest_size(self, precision: Precision) -> float:
        """Return the largest that an error of a covering probe is relative to."""
        pairs = np.flatnonzero(self.probe_of < self.probes.covering)
        return float(self._largest_sum_of_sizes + self._least_sizes(pairs, precision).max())

    @cached_property
    def _largest_sum_of_sizes(self) -> float:
        return float(self.sums.sizes.max(axis=1)[self.probe_of < self.probes.covering].max())
