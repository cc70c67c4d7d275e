"""The model whose weights a runtime is given: a container, or a plain GGUF."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from repack.formats.arrays import Array
from repack.formats.container.records import Record
from repack.formats.gguf.header import Header
from repack.kernels.ggml.calls import TensorSpec
from repack.kernels.ggml.device import StoredPlanes
from repack.model import read_tensor, source_rows
from repack.planning.roles import STACK, has_foreign_names, matrix_role, model_facts, other_use
from repack.storage.container import Container
from repack.storage.container_file import IsGgufError
from repack.storage.source import Source
from repack.verification.on_host.weights import is_checkable

_USUAL_PICKS = 8
_SECOND_PRODUCT = "down"  # in the name of the bank that takes the results of the others, a row for each pick


class Contents(NamedTuple):
    """Of a matrix or a bank."""

    blocks: Array  # as GGUF holds them
    stored: StoredPlanes | None = None


@dataclass(frozen=True)
class ModelFile:
    header: Header
    records: list[Record]
    read: Callable[[Record], Contents]
    file: Container | Source

    def why_unchecked(self) -> dict[str, str]:
        """By name, for the tensors whose product cannot be checked on any backend."""
        facts = model_facts(self.header, self.records)

        def reason(record: Record) -> str | None:
            if len(record.shape) < 2:
                return "a vector"
            if len(record.shape) > 3 or not record.weights:
                return "empty, or with four axes or more"
            if not record.type.has_whole_rows(record.shape):
                return "its rows are not whole blocks"
            if not is_checkable(record.type):
                return f"{record.type.name} has no reference product on the host"
            if use := other_use(record, facts):
                return use
            if matrix_role(record) == STACK and not has_foreign_names([record]):
                return f"{STACK}, whose product is not routed like a bank's"
            return None

        return {record.name: why for record in self.records if (why := reason(record))}

    def spec(self, record: Record) -> TensorSpec:
        if len(record.shape) == 2:
            return TensorSpec(record.name, record.type, record.dims)
        architecture = self.header.scalar("general.architecture")
        picks = self.header.scalar(f"{architecture}.expert_used_count")
        if type(picks) is not int or picks < 1:
            picks = _USUAL_PICKS
        picks = min(picks, record.dims.experts)
        return TensorSpec(record.name, record.type, record.dims, picks, row_per_pick=_SECOND_PRODUCT in record.name)


def _of_container(container: Container) -> ModelFile:
    stored = {tensor.record.name: tensor for tensor in container.manifest.tensors}

    def read(record: Record) -> Contents:
        tensor = read_tensor(container, stored[record.name])
        blocks = source_rows(tensor, np.arange(record.dims.experts * record.dims.rows))
        if not record.layout:
            return Contents(blocks)
        planes = {plane.name: tensor.planes[plane.name] for plane in record.layout.kernel_planes}
        return Contents(blocks, StoredPlanes(record.layout.family, planes))

    return ModelFile(container.header, container.manifest.records, read, container)


def _of_gguf(source: Source) -> ModelFile:
    def read(record: Record) -> Contents:
        return Contents(source.read_tensor(record, range(record.nbytes)))

    return ModelFile(source.header, source.records, read, source)


@contextlib.contextmanager
def open_model_file(path: Path) -> Iterator[ModelFile]:
    try:
        container = Container(path)
    except IsGgufError:
        container = None
    with container or contextlib.nullcontext():
        yield _of_container(container) if container else _of_gguf(Source(path))
