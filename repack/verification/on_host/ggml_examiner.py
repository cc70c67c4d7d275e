"""Takes a model's tensors through the checker, on one device of a ggml build."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Hashable
from typing import NamedTuple

from repack.formats.arrays import Array
from repack.formats.container.records import Record
from repack.kernels.ggml.calls import TensorSpec
from repack.kernels.ggml.device import DeclinedError, GgmlDevice
from repack.kernels.ggml.matrix import GgmlMatrix
from repack.verification.cases import Bank
from repack.verification.on_host.checker import BATCHES, Checker
from repack.verification.on_host.model_file import Contents
from repack.verification.on_host.precision import F16, Precision, contracts
from repack.verification.on_host.product import BlackBox
from repack.verification.on_host.weights import Weights
from repack.verification.on_host.wording import listed
from repack.verification.reports import Failure, Sensitivity


def kind_of(record: Record) -> Hashable:
    """Backends choose by type, shape and name, but not by the number of a layer."""
    return record.type, record.shape, re.sub(r"\d+", "", record.name)


class Examined(NamedTuple):
    checks: tuple[str, ...]
    failures: tuple[Failure, ...]
    sensitivity: Sensitivity
    buffer_type: str
    took_planes: bool
    batches: list[int]  # that the backend takes for its kind


def black_box(matrix: GgmlMatrix, blocks: Array) -> BlackBox:
    spec = matrix.spec
    bank = Bank(spec.dims.experts, [spec.picks], spec.row_per_pick) if spec.picks else None
    return BlackBox(matrix.multiply, Weights(spec.type, spec.dims, blocks), bank)


class _Known(NamedTuple):
    """What the first tensor of a kind has shown."""

    batches: list[int]
    contracts: list[Precision]


class GgmlExaminer:
    def __init__(self, device: GgmlDevice) -> None:
        self._device = device
        self._known: dict[Hashable, _Known] = {}
        self.labels_run: dict[str, None] = {}
        self.warnings: dict[str, None] = {}

    def examine(self, spec: TensorSpec, contents: Contents, kind: Hashable, seed: int) -> Examined:
        """Every tensor has its weights checked, and the first of each kind its kernels too."""
        matrix = self._device.load(spec, contents.blocks, stored=contents.stored)
        is_first = kind not in self._known
        known = self._known.get(kind) or _Known(self._batches_taken(matrix), contracts(F16.name, spec.type))
        checker = Checker(black_box(matrix, contents.blocks), known.contracts, known.batches, seed)
        self.labels_run[matrix.label] = None
        met = checker.check_weights(smallest_batch_too=is_first)
        if is_first:
            checker.check_kernels()
            self._known[kind] = known._replace(contracts=known.contracts[known.contracts.index(met) :])
        failures = tuple(dataclasses.replace(failure, kernel=matrix.label) for failure in checker.failures)
        return Examined(
            checker.checks, failures, checker.sensitivity(), matrix.home.buffer_type, matrix.took_planes, known.batches
        )

    def _batches_taken(self, matrix: GgmlMatrix) -> list[int]:
        taken = [tokens for tokens in BATCHES if matrix.backend_for(tokens)]
        if not taken:
            raise DeclinedError(f"the backend declines this product at every N up to {BATCHES[-1]}")
        if declined := set(BATCHES) - set(taken):
            warning = f"{matrix.label} was not checked at N={listed(declined)}, which the backend declines"
            self.warnings[warning] = None
        return taken
