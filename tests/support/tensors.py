"""Tensors of random weights, and their reference values."""

import hashlib
import math
from typing import NamedTuple

import gguf
import numpy as np
import pytest

import repack
from repack.formats.decoding import dequantize
from repack.formats.layouts.for_raw import KERNEL_LAYOUTS
from repack.formats.types import TYPES
from repack.formats.types.numbers import mask_halves


class Weights(NamedTuple):
    name: str
    type: str
    shape: tuple  # outermost axis first
    data: np.ndarray  # uint8


def hashed_blocks(kind, shape, seed=""):
    """uint8 [blocks, bytes of a block]: any bytes at all."""
    stream = hashlib.shake_128((kind + seed).encode()).digest(TYPES[kind].tensor_bytes(shape))
    return np.frombuffer(stream, np.uint8).reshape(-1, TYPES[kind].nbytes).copy()


def golden_blocks(kind, shape, seed=""):
    """uint8 [..., row bytes]: any bytes at all, but finite numbers. Without a seed, the golden digests' input."""
    kind = TYPES[kind]
    blocks = hashed_blocks(kind.name, shape, seed)
    if kind.is_described:
        mask_halves(kind, blocks, 0xBFFF)
        for field in kind.scalar_fields:
            if field.dtype != "f16":  # an exponent
                blocks[:, field.offset] = 116 + (blocks[:, field.offset] & 15)
    elif kind.leading_float:
        blocks[:, kind.leading_float.nbytes - 1] &= 0xBF  # the top bit of its exponent
    columns = shape[-1] if shape else 1
    return blocks.reshape(*shape[:-1], kind.row_bytes(columns))


def weights(name, kind, shape):
    return Weights(name, kind, tuple(shape), golden_blocks(kind, shape, name.encode(errors="replace").hex()))


def like_a_model(name, kind, shape, deviation=0.02):
    """Normal weights, for the types that the gguf package can quantise."""
    values = deviation * np.random.default_rng(0).standard_normal(shape, np.float32)
    return Weights(name, kind, shape, gguf.quantize(values, gguf.GGMLQuantizationType[kind.upper()]).view(np.uint8))


def reshaped(name, kind, shape):
    """As `weights`, for a shape whose rows need not be whole blocks."""
    return weights(name, kind, [math.prod(shape)])._replace(shape=tuple(shape))


def decoded(tensor):
    """The reference decoder's weights."""
    return dequantize(TYPES[tensor.type], tensor.data).reshape(*tensor.data.shape[:-1], -1)


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def ragged_shape(layout_id):
    """Small, with rows that fill no tile, and where the type allows a width that is no multiple of 256."""
    layout = KERNEL_LAYOUTS[layout_id]
    columns = next(width for width in (352, 320, 384, 512) if width % layout.type.weights == 0)
    matrix = (layout.rows_from(70), columns)
    return (3, *matrix) if layout.takes_banks else matrix


def assert_dequantizes(thing, bank):
    flat = bank.reshape(-1, bank.shape[-1])
    rows = np.array([[len(flat) - 1, 0], [64, 0]])
    assert np.array_equal(thing.dequantize(), bank)
    assert np.array_equal(thing.dequantize(rows), flat[rows])
    assert np.array_equal(thing.dequantize(3), flat[3])
    assert thing.dequantize([]).shape == (0, flat.shape[1])
    height = bank.shape[-2]
    last = len(flat) // height - 1
    assert np.array_equal(thing.dequantize(expert=last), flat[-height:])
    assert np.array_equal(thing.dequantize([height - 1, 1], expert=last), flat[[-1, 1 - height]])
    for wrong in [len(flat)], [-1], [0.5], [True], [[0], [0, 1]], "0":
        with pytest.raises(repack.UsageError, match="rows must be"):
            thing.dequantize(wrong)
    for rows, expert in ([height], 0), ([0], last + 1), ([0], -1), ([0], [0, 0]):
        with pytest.raises(repack.UsageError):
            thing.dequantize(rows, expert)
