"""Finds a short description of where some wrong weights lie, and puts it into words."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from repack.formats.arrays import Array
from repack.verification.on_host.weights import Weights
from repack.verification.reports import Extent, Indices

_PERIODS = (2, 4, 8, 16, 32, 64, 128, 256)  # as tiles and blocks have
_MOST_RUNS = 4
_COST_OF_A_RUN = 0.15  # a further run must shrink a pattern by this share to be worth its words
_LEAST_FILLED = 0.5  # the share of a pattern's indices that must be wrong
_MOST_COVERED = 0.75  # of an axis, by a pattern that is not exact. Any scatter fits a larger one
_NEARLY_ALL = 0.95  # of an axis. A race spares a few indices, and so do weights that happen to be zero


def _runs(indices: Array, most: int) -> tuple[tuple[int, int], ...]:
    """Return at most that many runs that hold all the indices, by cutting at the widest gaps."""
    gaps = np.diff(indices)
    widest = np.argsort(-gaps, kind="stable")[: most - 1]
    cuts = np.sort(widest[gaps[widest] > 1])
    return tuple(zip(indices[[0, *(cuts + 1)]].tolist(), indices[[*cuts, -1]].tolist(), strict=True))


def _candidates(wrong: Array, length: int) -> Iterator[Indices]:
    for period in (None, *(period for period in _PERIODS if period < length)):
        places = np.unique(wrong % period) if period else wrong
        for most in range(1, _MOST_RUNS + 1):
            yield Indices(len(wrong), _runs(places, most), period)


def find_pattern(is_wrong: Array, is_known: Array) -> Indices | None:
    """Describe the wrong indices of one axis. Returns None if none is wrong, or all but a few stray ones are."""
    wrong, known = np.flatnonzero(is_wrong), np.flatnonzero(is_known)
    if len(wrong) in (0, len(known)):
        return None

    def covered(pattern: Indices) -> int:
        places = known % pattern.period if pattern.period else known
        return sum(int(np.count_nonzero((first <= places) & (places <= last))) for first, last in pattern.runs)

    best = min(_candidates(wrong, len(is_wrong)), key=lambda one: covered(one) * (1 + _COST_OF_A_RUN * len(one.runs)))
    is_one_run = len(best.runs) == 1 and covered(best) == len(wrong)
    if len(wrong) >= _NEARLY_ALL * len(known) and not is_one_run:
        return None
    is_close = len(wrong) >= _LEAST_FILLED * covered(best) and covered(best) <= _MOST_COVERED * len(known)
    return best if is_close or covered(best) == len(wrong) else Indices(len(wrong), runs=())


def _numbered(noun: str, runs: tuple[tuple[int, int], ...]) -> str:
    """Such as "row 3" or "rows 3 and 8 to 11"."""
    *others, last = (str(first) if first == last else f"{first} to {last}" for first, last in runs)
    if not others:
        return f"{noun} {last}" if runs[0][0] == runs[0][1] else f"{noun}s {last}"
    return f"{noun}s {', '.join(others)} and {last}"


def _in_words(noun: str, indices: Indices, length: int) -> str:
    if not indices.runs:
        return f"{indices.count:,} scattered {noun}s"
    text = _numbered(noun, indices.runs)
    if indices.period:
        return f"{text} of every {indices.period}"
    (first, last), *others = indices.runs
    if others or last != length - 1 or noun == "expert":
        return text
    return f"the last {noun} ({last})" if first == last else f"the last {length - first} {noun}s ({first} to {last})"


def _columns_in_words(columns: Indices, weights: Weights) -> str:
    """Name the sub-blocks, if the columns are the same whole sub-blocks of each block."""
    block, sub_block = weights.kind.weights, weights.weights_per_scale
    text = _in_words("column", columns, weights.dims.columns)
    are_whole = all(first % sub_block == 0 and (last + 1) % sub_block == 0 for first, last in columns.runs)
    if columns.runs and are_whole and sub_block < block == (columns.period or weights.dims.columns):
        runs = tuple((first // sub_block, last // sub_block) for first, last in columns.runs)
        return f"{_numbered('sub-block', runs)} of each block ({text})"
    return text


def _percent(share: float) -> str:
    """Two digits, and 100% only for all."""
    if 0.99 < share < 1:
        return "over 99%"
    return np.format_float_positional(100 * share, precision=2, fractional=False, trim="-") + "%"


def describe_extent(extent: Extent, weights: Weights, tokens: int) -> str:
    """Such as "12% of the weights are wrong, all in the last 8 rows (56 to 63)"."""
    experts, rows, columns = weights.dims
    count, is_sampled = round(extent.share * experts * rows * columns), extent.share_examined < 1
    places = [
        _in_words("expert", extent.experts, experts) if extent.experts else "",
        _in_words("row", extent.rows, rows) if extent.rows else "",
        _columns_in_words(extent.columns, weights) if extent.columns else "",
    ]
    where = ", ".join(filter(None, places))
    if not count:
        text = "No weight is wrong when it is multiplied alone, so the fault lies in the activations or in the sums"
    elif count == 1:
        text = f"One weight is wrong: {where}" if where else "One weight is wrong"
    else:
        text = f"{'About ' if is_sampled else ''}{_percent(extent.share)} of the weights are wrong"
        text += f", all in {where}" if where else "" if extent.share == 1 else ", all over the tensor"
    if extent.tokens:
        text += f", only for {_in_words('token', extent.tokens, tokens)}"
    if is_sampled:
        text += f" (from a sample of {_percent(extent.share_examined)} of them)"
    return text[0].upper() + text[1:]
