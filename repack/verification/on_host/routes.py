"""A route is one way in which a runtime computes with a tensor. Each may have kernels, and so faults, of its own."""

from __future__ import annotations

from typing import NamedTuple

from repack.kernels.ggml.calls import Form, Operation, TensorSpec, Where
from repack.kernels.ggml.matrix import GgmlMatrix, Home
from repack.verification.reports import Failure


class Route(NamedTuple):
    backend: str  # the name of the device that computes
    is_helper: bool  # it reads another device's buffer, as BLAS does the CPU's
    home: Home
    where: Where
    type: str
    operation: Operation
    form: Form
    has_precision: bool  # the graph sets one

    @property
    def label(self) -> str:
        place = "copied to" if self.where is Where.COPIED_FOR_A_CALL else "in"
        helper = f" on {self.backend}" if self.is_helper else ""
        return f"{self.operation.name}[{self.type} {place} {self.home.buffer_type}{helper}]"

    @property
    def variants(self) -> tuple[str, ...]:
        """What sets its calls apart from plain ones, in words."""
        words = (
            self.form.value,
            "a set precision" if self.has_precision else "",
            "weights copied from the host" if self.where is Where.COPIED_FOR_A_CALL else "",
        )
        return tuple(filter(None, words))


def route_of(matrix: GgmlMatrix, backend: str, form: Form, operation: Operation | None = None) -> Route:
    spec = matrix.spec
    return Route(
        backend=backend,
        is_helper=backend != matrix.home.device,
        home=matrix.home,
        where=matrix.where,
        type=spec.type.name,
        operation=spec.operation if operation is None else operation,
        form=form,
        has_precision=operation is None and bool(spec.accumulator or spec.activations),
    )


class Symptom(NamedTuple):
    """A call that fails."""

    spec: TensorSpec
    route: Route
    tokens: int
    is_fatal: bool = False  # the runner crashes or hangs


class Trial(NamedTuple):
    """What one route made of one tensor."""

    route: Route
    batches: frozenset[int]  # the values of N that ran
    failures: tuple[Failure, ...] = ()
    overruns: bool = False  # one of them is a write past a result's end

    @property
    def wrong(self) -> frozenset[int]:
        return frozenset(tokens for failure in self.failures for tokens in failure.batches)

    @property
    def right(self) -> frozenset[int]:
        return self.batches - self.wrong
