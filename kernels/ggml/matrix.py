"""A tensor that the runner holds, and its products. A result is valid until the next call or load."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from typing import NamedTuple

import numpy as np

from repack.formats.arrays import Array
from repack.formats.errors import DriverError
from repack.kernels.ggml.calls import Form, TensorSpec, Where, lookup_call, product_call
from repack.kernels.ggml.session import Session
from repack.kernels.remote.failures import LinkError
from repack.kernels.remote.protocol import RunnerKind


class Memory(Enum):
    HOST = "host"  # ordinary memory, for which llama.cpp maps the file
    REPACKED = "repacked"  # the CPU's, in a form of its own
    DEVICE = "device"


class Home(NamedTuple):
    """Where a backend keeps a tensor."""

    device: str
    buffer_type: str
    memory: Memory
    family: str | None  # of the planes that it would take, which only a patched build tells


@contextmanager
def requests_about(session: Session, spec: TensorSpec, doing: str, label: str | None = None) -> Iterator[None]:
    """Turn a failure of the link into a DriverError that says what was being done."""
    try:
        yield
    except LinkError as error:
        circumstances = f" while {doing} tensor {spec.name!r} ({spec.type.name})"
        message = error.explain(circumstances=circumstances, last_words=session.link.last_words())
        raise DriverError(message, kernel=label) from None


def _rankings(picks: Array, experts: int) -> Array:
    """Return i32 [..., E]: each token's picks, followed by the experts that it did not pick."""
    ranks = np.full((*picks.shape[:-1], experts), experts, np.int32)
    np.put_along_axis(ranks, picks, np.arange(picks.shape[-1]), axis=-1)
    return np.argsort(ranks, axis=-1, kind="stable").astype("<i4")


class GgmlMatrix:
    def __init__(self, session: Session, spec: TensorSpec, where: Where, home: Home, took_planes: bool) -> None:
        self._session, self._link = session, session.link
        self._prepared: tuple[bytes, int] | None = None
        self.spec, self.where, self.home, self.took_planes = spec, where, home, took_planes
        self.label = f"{spec.operation.name}[{spec.type.name} in {home.buffer_type}]"
        self.overruns: dict[tuple[Form, int], int] = {}  # bytes written past the result's end, by form and N
        self.fatal_call: tuple[Form, int] | None = None  # in which the runner crashed or hung

    @contextmanager
    def _product(self, tokens: int, form: Form) -> Iterator[None]:
        call = f"N={tokens}" + (f", as {form.value}," if form.value else "")
        try:
            with requests_about(self._session, self.spec, f"multiplying {call} by", self.label):
                yield
        except DriverError:
            self.fatal_call = form, tokens
            raise

    def _device_for(self, call: bytes) -> str | None:
        return self._link.ask(RunnerKind.ROUTE, payload=call).payload.rstrip(b"\0").decode(errors="replace") or None

    def backend_for(self, tokens: int, form: Form = Form.PLAIN) -> str | None:
        """Return the name of the device that ggml's scheduler would give this product to, if any takes it."""
        with self._product(tokens, form):
            return self._device_for(product_call(self.spec, tokens, form))

    def _prepare(self, call: bytes, products: int = 1) -> None:
        """Keep the last graph if it will do, as llama.cpp does."""
        if self._prepared != (call, products):
            self._link.send(RunnerKind.PREPARE, [products], call)
            self._prepared = call, products

    def _run(self, call: bytes, inputs: Sequence[Array], shape: tuple[int, ...]) -> tuple[Array, int]:
        """Return the results of `shape[0]` calls, and the most bytes that one wrote past its end."""
        staging, nbytes = self._session.staging, 4 * math.prod(shape)
        with self._link.burst():
            self._prepare(call)
            end_of_inputs = staging.put(inputs)
            self._link.send(RunnerKind.COMPUTE, [shape[0]])
            staging.ask_for(end_of_inputs, nbytes)
        overrun = int.from_bytes(self._link.receive().payload, "little")
        return staging.take(end_of_inputs, nbytes).view("<f4").reshape(shape), overrun

    def _multiply(self, inputs: Sequence[Array], calls: int, tokens: int, form: Form) -> Array:
        shape = calls, tokens * self.spec.results_per_token, self.spec.dims.rows
        with self._product(tokens, form):
            y, overrun = self._run(product_call(self.spec, tokens, form), inputs, shape)
        if overrun > self.overruns.get((form, tokens), 0):
            self.overruns[form, tokens] = overrun
        return y

    def _multiply_stack(self, x: Array, heads: Array, form: Form) -> Array:
        """Take the rows of each token in the order of its `heads`, and return the results in that order."""
        calls, tokens, head_count = heads.shape
        columns = self.spec.dims.columns
        call_of, token_of = np.arange(calls)[:, None, None], np.arange(tokens)[:, None]
        rows = x.reshape(calls, tokens, head_count, columns)
        if form is Form.TOKEN_BY_TOKEN:
            stored = np.ones((calls, tokens, head_count, columns + self.spec.head_padding), "<f4")
            stored[call_of, token_of, heads, :columns] = rows
        else:
            stored = np.empty((calls, head_count, tokens, columns), "<f4")
            stored[call_of, heads, token_of] = rows
        y = self._multiply([stored], calls, tokens, form).reshape(calls, head_count, tokens, -1)
        by_position: Array = y[call_of, heads, token_of].reshape(calls, tokens * head_count, -1)
        return by_position

    def multiply_each(self, x: Array, experts: Array | None = None, *, form: Form = Form.PLAIN) -> Array:
        """Make several calls of `multiply` in one round trip. All arrays have one more axis, for the call."""
        x = np.asarray(x, "<f4")
        if experts is None:
            return self._multiply([x], len(x), x.shape[1], form)
        if self.spec.is_stack:
            return self._multiply_stack(x, experts, form)
        inputs = [array for pair in zip(x, _rankings(experts, self.spec.dims.experts), strict=True) for array in pair]
        return self._multiply(inputs, len(x), experts.shape[1], form)

    def multiply(self, x: Array, experts: Array | None = None, *, form: Form = Form.PLAIN) -> Array:
        """Multiply as `DeviceMatrix.multiply` does. In a stack, each token picks every head and has a row for each."""
        y: Array = self.multiply_each(x[None], None if experts is None else experts[None], form=form)[0]
        return y

    def look_up(self, rows: Array) -> Array | None:
        """Return those rows as the backend decodes them, or None if it declines to where the tensor lies."""
        call = lookup_call(len(rows))
        with requests_about(self._session, self.spec, "looking up rows of"):
            if not self._device_for(call):
                return None
            found: Array = self._run(call, [rows.astype("<i4")], (1, len(rows), self.spec.dims.columns))[0][0]
            return found

    def as_held(self) -> bytes:
        """Return what the CPU backend has made of a small tensor's blocks."""
        with requests_about(self._session, self.spec, "reading"):
            return self._link.ask(RunnerKind.SHOW).payload

    def seconds_each(self, x: Array, routes: Sequence[Array], products: int, rounds: int) -> list[float]:
        """Run one graph of that many products, once for each round. They rotate the copies and the routes."""
        tokens = len(routes[0] if routes else x)
        rankings = [_rankings(route, self.spec.dims.experts) for route in routes]
        rotated = [rankings[index % len(routes)] for index in range(products)] if routes else []
        with self._product(tokens, Form.PLAIN):
            self._prepare(product_call(self.spec, tokens), products)
            self._session.staging.put([np.asarray(x, "<f4"), *rotated])
            return [1e-9 * self._link.ask(RunnerKind.COMPUTE, [1]).value / products for _ in range(rounds)]
