"""Tries the products of a ggml build on generated weights, with the checks of `verify --runtime`.

ggml chooses its own layouts, so what is tried here is a type, under the id `ggml.TYPE`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from repack.execution.workplace import Workplace
from repack.formats.arrays import Array
from repack.formats.geometry import Dims
from repack.formats.types import TYPES, BlockType
from repack.kernels.ggml.calls import Form, TensorSpec
from repack.kernels.ggml.device import DeclinedError
from repack.verification.findings import ProofResult
from repack.verification.on_host.ggml_examiner import GgmlExaminer, prepare_specimen
from repack.verification.on_host.model_file import Contents
from repack.verification.on_host.weights import is_checkable
from repack.verification.synthetic import random_blocks

TYPES_BY_LAYOUT = {f"ggml.{name}": kind for name, kind in TYPES.items() if is_checkable(kind)}
OPERATIONS = ("MUL_MAT", "MUL_MAT_ID")


def _specs(layout: str) -> Iterator[TensorSpec]:
    """From 512 rows and columns on, some backends turn to their fast kernels. A vocabulary may be any number."""
    kind = TYPES_BY_LAYOUT[layout]
    yield TensorSpec("blk.0.attn_q.weight", kind, Dims(1, 512, 512))
    yield TensorSpec("output.weight", kind, Dims(1, 515, 512), is_looked_up=True)
    yield TensorSpec("blk.0.ssm_out.weight", kind, Dims(1, 64, 256), forms=(Form.THREE_AXES,))
    yield TensorSpec("blk.0.attn_v_b.weight", kind, Dims(3, 32, 256), forms=(Form.TOKEN_BY_TOKEN, Form.PLAIN))
    yield TensorSpec("blk.0.ffn_up_exps.weight", kind, Dims(4, 64, 512), picks=2)
    yield TensorSpec("blk.0.ffn_down_exps.weight", kind, Dims(4, 64, 256), picks=2, row_per_pick=True)
    # Kernels take several short rows at once, and here the last ones fill no such group.
    yield TensorSpec("blk.0.ffn_gate_exps.weight", kind, Dims(3, 125, 512), picks=3)


def valid_blocks(kind: BlockType, shape: tuple[int, ...]) -> Array:
    """Random blocks that mean the same to every backend."""
    blocks = random_blocks(kind, shape, np.random.default_rng(0))
    if kind.name == "nvfp4":  # its scales are unsigned, and backends disagree on a byte with the top bit set
        blocks.reshape(-1, kind.nbytes)[:, kind.fields["s"].where] &= 0x7F
    return blocks


@dataclass(frozen=True)
class GgmlProof:
    """A job that tries one of ggml's products with one type."""

    layout: str
    product: str

    def __call__(self, place: Workplace) -> ProofResult:
        examiner, declined, was_taken = GgmlExaminer(place.ggml()), [], False
        for seed, spec in enumerate(_specs(self.layout)):
            if spec.operation.name != self.product:
                continue
            where = f"in the shape {list(spec.dims if spec.dims.experts > 1 else spec.dims[1:])}"
            specimen = prepare_specimen(spec, Contents(valid_blocks(spec.type, spec.dims)), seed)
            try:
                failures = examiner.examine(specimen).failures
            except DeclinedError as error:
                declined.append(f"{self.layout} was not checked {where}: {error}")
                continue
            if failures:
                return ProofResult(dataclasses.replace(failures[-1], message=f"{where}, {failures[-1].message}"))
            was_taken = True
        return ProofResult(warnings=(*declined, *examiner.warnings)) if was_taken else ProofResult(was_declined=True)
