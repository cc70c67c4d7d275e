"""The model whose weights a runtime is given: a container, or a plain GGUF."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from repack.formats.arrays import Array
from repack.formats.container.records import Record
from repack.formats.gguf.header import Header
from repack.kernels.ggml.calls import TensorSpec
from repack.kernels.ggml.device import StoredPlanes
from repack.model import read_tensor, source_rows
from repack.planning.calls import ModelCalls
from repack.storage.container import Container
from repack.storage.container_file import IsGgufError
from repack.storage.source import Source
from repack.verification.on_host.weights import is_checkable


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

    @cached_property
    def calls(self) -> ModelCalls:
        return ModelCalls(self.header, self.records)

    @cached_property
    def specs(self) -> dict[str, TensorSpec]:
        """By name, for the tensors that the model multiplies by."""
        calls = self.calls
        return {record.name: calls.spec(record) for record in self.records if not calls.why_no_product(record)}

    def why_unchecked(self, record: Record) -> str | None:
        """Say why a tensor's product cannot be checked on any backend."""
        if record.name in self.specs and not is_checkable(record.type):
            return f"{record.type.name} has no reference product on the host"
        return self.calls.why_no_product(record)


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
