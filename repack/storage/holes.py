"""Tells the zeros that an unfinished download leaves in a model from those that belong to it.

A model's own zeros are whole rows, or lie in a tensor that is full of them. A hole starts and ends wherever the
downloader's blocks do. docs/reference/inputs.md gives these rules, and what they cannot see.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from repack.formats.arrays import Array
from repack.formats.container.records import Record
from repack.storage.source import ModelSource

_LEAST_HOLE = 4096  # a file system's block; at the end of a file, a hole may be shorter
_CELL = _LEAST_HOLE // 2  # so that any hole covers a whole one
_LEAST_CUT = 32  # fewer zeros beside a row of zeros may be chance
_CHANCE_ZEROS = 8  # so many in a row never are
_DOWNLOADERS_BLOCK = 65536  # their blocks are multiples of this
_NORM = re.compile(r"norm\w*\.weight$")
_STARTS_AS_ZEROS = re.compile(r"\.lora_(b|B|up)(\.|$)")


class Span(NamedTuple):
    """Some bytes of a tensor."""

    record: Record
    start: int
    stop: int

    @property
    def nbytes(self) -> int:
        return self.stop - self.start

    @property
    def in_file(self) -> range:
        return range(self.record.source_offset + self.start, self.record.source_offset + self.stop)


def _blank_stretches(data: Array) -> Iterator[tuple[int, int]]:
    """The start and the end of each stretch of cells that hold only zeros. Of most cells it reads one word."""
    cells = data[: len(data) // _CELL * _CELL].reshape(-1, _CELL)
    suspects = np.flatnonzero(cells[:, :8].view("<u8") == 0)
    if len(suspects):
        blank = suspects[~cells[suspects].view("<u8").any(axis=1)]
        for stretch in np.split(blank, np.flatnonzero(np.diff(blank) > 1) + 1):
            if len(stretch):
                yield int(stretch[0]) * _CELL, (int(stretch[-1]) + 1) * _CELL


def find_zeros(offset: int, data: Array) -> list[range]:
    """The long runs of zeros in a tensor's bytes from `offset` on, and those at either end. They may overlap."""
    found = []
    for start, stop in [(0, 0), *_blank_stretches(data), (len(data), len(data))]:
        before, after = data[max(0, start - 2 * _CELL) : start].tobytes(), data[stop : stop + 2 * _CELL].tobytes()
        start -= len(before) - len(before.rstrip(b"\0"))
        stop += len(after) - len(after.lstrip(b"\0"))
        if start < stop:
            found.append(range(offset + start, offset + stop))
    return found


def _runs(zeros: Iterable[Span], in_order: Sequence[Record]) -> list[list[Span]]:
    """Joins the spans that touch, within a tensor or from its end to the start of the next in its file."""
    places = {record.name: place for place, record in enumerate(in_order)}
    runs: list[list[Span]] = []
    for span in sorted(zeros, key=lambda span: (places[span.record.name], span.start)):
        last = runs[-1][-1] if runs else None
        if last and last.record.name == span.record.name and span.start <= last.stop:
            runs[-1][-1] = last._replace(stop=max(last.stop, span.stop))
        elif last and _goes_on(last, span) and places[span.record.name] == places[last.record.name] + 1:
            runs[-1].append(span)
        else:
            runs.append([span])
    return runs


def _goes_on(earlier: Span, later: Span) -> bool:
    return earlier.stop == earlier.record.nbytes and later.start == 0 and earlier.record.shard == later.record.shard


def _is_dense(span: Span) -> bool:
    """Whether zeros are unusual there. A bias or a table of integers may have any, and an adapter starts as zeros."""
    record = span.record
    if record.type.is_integer or (_STARTS_AS_ZEROS.search(record.name) and span.nbytes == record.nbytes):
        return False
    return len(record.shape) > 1 or bool(_NORM.search(record.name))


def _row_bytes(record: Record) -> int:
    return record.type.row_bytes(record.shape[-1]) if record.type.has_whole_rows(record.shape) else record.type.nbytes


def _parts_of_rows(span: Span) -> list[range]:
    """Return what the span has of the rows that it does not fill."""
    row_bytes = _row_bytes(span.record)
    first_whole, end_of_whole = span.start + -span.start % row_bytes, span.stop - span.stop % row_bytes
    if first_whole > end_of_whole:
        return [range(span.start, span.stop)]
    return [range(span.start, first_whole), range(end_of_whole, span.stop)]


def _is_like_a_neighbour(part: range, span: Span, source: ModelSource) -> bool:
    """Whether the row above or below is mostly zero there too, as with padded columns, a mask or a bank of filters."""
    row_bytes = _row_bytes(span.record)
    for shift in -row_bytes, row_bytes:
        beside = range(part.start + shift, part.stop + shift)
        is_outside_the_span = beside.stop <= span.start or beside.start >= span.stop
        exists = beside.start >= 0 and beside.stop <= span.record.nbytes
        if exists and is_outside_the_span and np.count_nonzero(source.read_tensor(span.record, beside)) < len(part) / 4:
            return True
    return False


def _cuts_a_row(span: Span, source: ModelSource) -> bool:
    """A part that is exactly one block is taken for a dead block, unless a page starts or ends with it."""
    for part in _parts_of_rows(span):
        on_a_page = any((span.record.source_offset + end) % _LEAST_HOLE == 0 for end in (part.start, part.stop))
        is_a_dead_block = len(part) == span.record.type.nbytes and not on_a_page
        if len(part) >= _LEAST_CUT and not is_a_dead_block and not _is_like_a_neighbour(part, span, source):
            return True
    return False


def _starts_with_a_download_block(run: Sequence[Span]) -> bool:
    return -run[0].in_file.start % _DOWNLOADERS_BLOCK < _LEAST_CUT  # chance may add a few zeros at either end


def _ends_with_a_download_block(run: Sequence[Span]) -> bool:
    return run[-1].in_file.stop % _DOWNLOADERS_BLOCK < _LEAST_CUT


def _blanks_several_tensors(run: Sequence[Span], ends_the_file: bool) -> bool:
    """In the middle of a file, neighbours that start as zeros are honest, if nothing but whole rows is zero."""
    reached = [span for span in run if _is_dense(span) and span.nbytes >= _LEAST_CUT]
    if len(reached) < 2 or all(span.nbytes < span.record.nbytes for span in reached):
        return False
    is_ragged = any(len(part) >= _CHANCE_ZEROS for span in run for part in _parts_of_rows(span))
    return ends_the_file or is_ragged or (_starts_with_a_download_block(run) and _ends_with_a_download_block(run))


def _is_whole_blocks_of_a_download(run: Sequence[Span], ends_the_file: bool) -> bool:
    """For a hole that cuts no row. A whole tensor or a dead expert may fit the blocks by its size."""
    record, start = run[0].record, run[0].start
    expert_bytes = record.shape[-2] * _row_bytes(record) if len(record.shape) > 1 else record.nbytes
    if record.type.is_integer or start % expert_bytes == 0:
        return False
    return _starts_with_a_download_block(run) and (ends_the_file or _ends_with_a_download_block(run))


def in_file_order(records: Iterable[Record]) -> list[Record]:
    return sorted(
        (record for record in records if record.nbytes), key=lambda record: (record.shard, record.source_offset)
    )


def find_holes(zeros: Iterable[Span], source: ModelSource) -> Iterator[list[Span]]:
    """Each hole among the zeros that `find_zeros` gave, as its span in each tensor that it reaches."""
    in_order = in_file_order(source.records)
    last_names = {record.shard: record.name for record in in_order}
    for run in _runs(zeros, in_order):
        last = run[-1]
        ends_the_file = last.record.name == last_names[last.record.shard] and last.stop == last.record.nbytes
        if sum(span.nbytes for span in run) < (_LEAST_CUT if ends_the_file else _LEAST_HOLE):
            continue
        if (
            _blanks_several_tensors(run, ends_the_file)
            or any(_cuts_a_row(span, source) for span in run if _is_dense(span))
            or _is_whole_blocks_of_a_download(run, ends_the_file)
        ):
            yield run
