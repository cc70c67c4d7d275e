"""What a backend chooses its buffer and its kernels by: a tensor, and the form in which it is called."""

from __future__ import annotations

import struct
from enum import Enum, IntEnum
from typing import NamedTuple

from repack.formats.geometry import Dims
from repack.formats.types import BlockType

_CALL = struct.Struct("<8Q")
_SEQUENCE_COUNTS = (4, 3, 2)


class Operation(IntEnum):
    MUL_MAT = 0
    MUL_MAT_ID = 1
    GET_ROWS = 2


class LeastPrecision(IntEnum):
    """What a graph may ask of a product, as ggml numbers it."""

    ANY = 0
    F32 = 10
    BF16 = 15
    Q8 = 30


class Where(IntEnum):
    """Where a tensor is to be put."""

    ON_DEVICE = 0
    ON_HOST = 1  # where llama.cpp puts what the device declines
    COPIED_FOR_A_CALL = 2  # to the device, from a layer that stays on the host


class Form(Enum):
    """How the activations of N tokens lie. Each value completes "wrong with ..." in a report."""

    PLAIN = ""
    THREE_AXES = "several sequences on three axes"
    FOUR_AXES = "several sequences on four axes"
    TOKEN_BY_TOKEN = "permuted activations"  # of a stack, whose plain ones lie head by head

    def sequences(self, tokens: int) -> int:
        """Return among how many sequences the tokens are shared out, or 0 if this form cannot have that many."""
        if self not in (Form.THREE_AXES, Form.FOUR_AXES):
            return 1
        return next((count for count in _SEQUENCE_COUNTS if tokens % count == 0), 0)


class TensorSpec(NamedTuple):
    """A matrix; a bank, if it has picks; or else a stack, whose matrices all meet every token."""

    name: str
    type: BlockType
    dims: Dims
    picks: int = 0  # the experts that a token meets in a bank
    row_per_pick: bool = False  # each pick has its own activations, as after a bank's first product
    forms: tuple[Form, ...] = (Form.PLAIN,)  # in which the model calls it, the usual one first
    head_padding: int = 0  # floats of other data behind each row of permuted activations
    accumulator: LeastPrecision = LeastPrecision.ANY
    activations: LeastPrecision = LeastPrecision.ANY
    is_looked_up: bool = False  # its rows are an embedding as well

    @property
    def operation(self) -> Operation:
        return Operation.MUL_MAT_ID if self.picks else Operation.MUL_MAT

    @property
    def is_stack(self) -> bool:
        return self.dims.experts > 1 and not self.picks

    @property
    def results_per_token(self) -> int:
        return self.picks or self.dims.experts


def _axes(spec: TensorSpec, tokens: int, form: Form) -> tuple[int, int, int]:
    if spec.picks:
        return spec.picks if spec.row_per_pick else 1, tokens, 1
    if spec.is_stack:
        return tokens, spec.dims.experts, 1
    sequences = form.sequences(tokens)
    return (tokens // sequences, 1, sequences) if form is Form.FOUR_AXES else (tokens // sequences, sequences, 1)


def product_call(spec: TensorSpec, tokens: int, form: Form = Form.PLAIN) -> bytes:
    """Encode the product with that many tokens for the runner."""
    head_stride = spec.dims.columns + spec.head_padding if form is Form.TOKEN_BY_TOKEN else 0
    axes = _axes(spec, tokens, form)
    return _CALL.pack(spec.operation, *axes, spec.picks, head_stride, spec.accumulator, spec.activations)


def trial_call(spec: TensorSpec) -> bytes:
    """Encode the product with which llama.cpp asks whether a buffer type suits a weight."""
    bare = TensorSpec(spec.name, spec.type, spec.dims, spec.picks, row_per_pick=True)
    return product_call(bare, tokens=512)


def lookup_call(rows: int) -> bytes:
    return _CALL.pack(Operation.GET_ROWS, rows, 1, 1, 0, 0, 0, 0)
