"""Moves arrays to and from the runner's staged array: in frames, or through memory that both ends map."""

from __future__ import annotations

import mmap
import os
from collections.abc import Sequence

import numpy as np

from repack.formats.arrays import Array
from repack.kernels.remote.link import Link
from repack.kernels.remote.protocol import MAX_PAYLOAD, RunnerKind


def _bytes_of(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class Staging:
    """Uses frames, which any link carries."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def put(self, arrays: Sequence[Array]) -> int:
        """Stage the arrays, one after another, and return their size. The runner's results will follow them."""
        total, offset = sum(array.nbytes for array in arrays), 0
        for view in (_bytes_of(array).data for array in arrays):
            for start in range(0, len(view), MAX_PAYLOAD):
                self._link.send(RunnerKind.STAGE, [total, offset + start], view[start : start + MAX_PAYLOAD])
            offset += len(view)
        return total

    def ask_for(self, offset: int, nbytes: int) -> None:
        """Ask early for what `take` will return, which saves a round trip."""
        for start in range(0, nbytes, MAX_PAYLOAD):
            self._link.send(RunnerKind.READ, [offset + start, min(MAX_PAYLOAD, nbytes - start)])

    def take(self, offset: int, nbytes: int) -> Array:
        """Return what was asked for, once all earlier replies are in. It is valid until the next `put`."""
        data = np.empty(nbytes, np.uint8)
        for start in range(0, nbytes, MAX_PAYLOAD):
            data[start : start + MAX_PAYLOAD] = np.frombuffer(self._link.receive().payload, np.uint8)
        return data


class SharedStaging(Staging):
    """Uses a file in memory, which the runner has inherited. Either end may lengthen it, and none shortens it."""

    def __init__(self, link: Link, descriptor: int) -> None:
        super().__init__(link)
        self._descriptor = descriptor
        self._mapped = np.empty(0, np.uint8)

    def _start(self, nbytes: int) -> Array:
        if len(self._mapped) < nbytes:
            if os.fstat(self._descriptor).st_size < nbytes:
                os.ftruncate(self._descriptor, nbytes)
            self._mapped = np.frombuffer(mmap.mmap(self._descriptor, 0), np.uint8)
        return self._mapped[:nbytes]

    def put(self, arrays: Sequence[Array]) -> int:
        total = sum(array.nbytes for array in arrays)
        np.concatenate([_bytes_of(array) for array in arrays], out=self._start(total))
        self._link.send(RunnerKind.STAGE, [total, 0])
        return total

    def ask_for(self, offset: int, nbytes: int) -> None:
        """Do nothing, since the results arrive by themselves."""

    def take(self, offset: int, nbytes: int) -> Array:
        return self._start(offset + nbytes)[offset:]
