"""Tensors and NumPy kernels for the tests of `repack.check`."""

import gguf
import numpy as np

import repack


def q8_0_of(values):
    blocks = gguf.quantize(values.astype(np.float32), gguf.GGMLQuantizationType.Q8_0)
    tensor = repack.Tensor("t", "q8_0", values.shape, "raw", {"raw": blocks})
    return tensor, gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q8_0)


def like_a_model(shape):
    return q8_0_of(0.02 * np.random.default_rng(0).standard_normal(shape))


def in_f32(x, matrix):
    return x @ matrix.T


def with_8_bit_activations(x, matrix):
    blocks = gguf.quantize(x, gguf.GGMLQuantizationType.Q8_0)
    return in_f32(gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q8_0), matrix)


def all_in_f16(x, matrix):
    """Rounds every weight, product and partial sum."""
    x, matrix = x.astype(np.float16), matrix.astype(np.float16)
    sums = np.zeros((len(x), len(matrix)), np.float16)
    for column in np.flatnonzero(x.any(axis=0)):
        sums += x[:, column, None] * matrix[:, column]
    return sums


def kernel(values, arithmetic=in_f32):
    """For a bank, it takes only a row of activations for each token."""

    def multiply(x, experts=None):
        if experts is None:
            return arithmetic(x, values)
        by_expert = np.stack([arithmetic(x, matrix) for matrix in values])
        return by_expert[experts, np.arange(len(x))[:, None]].reshape(experts.size, -1)

    return multiply


def only_at(tokens, faulty, sound):
    return lambda x, *experts: (faulty if len(x) == tokens else sound)(x, *experts)


def under(precision, multiply):
    """Under f16 the results are rounded, so that the checker meets that much rounding."""

    @np.errstate(over="ignore")  # a planted fault may pass f16's range
    def rounded(*arguments):
        return multiply(*arguments).astype(np.float16)

    return multiply if precision == "f32" else rounded


def place(failure):
    return failure.expert, failure.row, failure.column
