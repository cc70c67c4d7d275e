"""Dense probes find a single code step in long rows, and narrow ones are spent only where rounding could hide it."""

import numpy as np
import pytest

from repack.formats.geometry import Dims
from repack.formats.types import TYPES
from repack.verification.cases import Bank
from repack.verification.on_host.checker import Checker
from repack.verification.on_host.design import Design
from repack.verification.on_host.precision import contracts
from repack.verification.on_host.product import BlackBox
from repack.verification.on_host.weights import Weights
from support.black_boxes import in_f32, kernel, like_a_model, only_at, place, q8_0_of


def with_sums_in_f16(x, matrix):
    """As tensor cores do: weights in f16, and the sum rounded after every 64 columns."""
    sums = np.zeros((len(x), len(matrix)), np.float16)
    for start in 64 * np.unique(np.flatnonzero(x.any(axis=0)) // 64):
        some = slice(start, start + 64)
        sums = (sums + in_f32(x[:, some], matrix[:, some].astype(np.float16).astype(np.float32))).astype(np.float16)
    return sums


def weights_checked(tensor, multiply, batches, seed=0):
    """As `verify --runtime` checks every tensor."""
    kind, is_bank = TYPES[tensor.type], len(tensor.shape) == 3
    dims = Dims(*tensor.shape) if is_bank else Dims(1, *tensor.shape)
    design = Design(Weights(kind, dims, tensor.planes["raw"]), contracts("f16", kind), seed)
    checker = Checker(BlackBox(multiply, Bank(dims.experts, [2]) if is_bank else None), design, batches)
    checker.check_weights()
    return checker


def one_step_off(values, where):
    wrong, start = values.copy(), where[-1] // 32 * 32
    wrong[where] += np.abs(values[where[:-1]][start : start + 32]).max() / 127
    return wrong


def recording(multiply, calls):
    def record(x, *experts):
        calls.append((x.copy(), *experts))
        return multiply(x, *experts)

    return record


@pytest.mark.parametrize("arithmetic", [in_f32, with_sums_in_f16])
@pytest.mark.parametrize("seed", range(6))
def test_a_step_is_found_in_a_long_row_whose_blocks_differ_a_thousandfold(seed, arithmetic):
    rng = np.random.default_rng(seed)
    scales = 10 ** rng.uniform(-3, 0, (48, 128)).repeat(32, axis=1)
    tensor, values = q8_0_of(scales * rng.standard_normal(scales.shape))
    row = int(rng.integers(48))
    column = int(scales[row].argmin() + rng.integers(32))
    checker = weights_checked(tensor, kernel(one_step_off(values, (row, column)), arithmetic), [32], seed)
    assert place(checker.failures[0]) == (0, row, column)


@pytest.mark.parametrize("tokens", [1, 32])
def test_a_step_that_only_one_batch_size_has_is_found(tokens):
    tensor, values = like_a_model((4, 40, 2048))
    multiply = only_at(tokens, kernel(one_step_off(values, (3, 21, 1500))), kernel(values))
    (failure,) = weights_checked(tensor, multiply, [1, 32]).failures
    assert (place(failure), failure.batches) == ((3, 21, 1500), (tokens,))


@pytest.mark.parametrize("shape", [(64, 512), (640, 512), (64, 5120)])
def test_a_precise_product_gets_as_few_calls_whatever_its_shape(shape):
    tensor, values = like_a_model(shape)
    calls = []
    assert not weights_checked(tensor, recording(kernel(values), calls), [1, 32]).failures
    assert [len(x) for (x,) in calls] == [1, 1, 32]


def test_only_the_expert_with_a_tiny_scale_gets_narrow_probes():
    values = 50 * like_a_model((8, 64, 2048))[1]
    values[5, 9, 1024:1056] *= 3e-4
    tensor, values = q8_0_of(values)
    calls = []
    assert not weights_checked(tensor, recording(kernel(values), calls), [1]).failures
    narrow = [experts for x, experts in calls if np.count_nonzero(x) < 2048]
    assert 0 < len(narrow) <= 24 and all(5 in experts for experts in narrow)

    (failure,) = weights_checked(tensor, kernel(one_step_off(values, (5, 9, 1030))), [1]).failures
    assert place(failure) == (5, 9, 1030)


def test_the_most_precise_batch_size_resolves_the_steps():
    tensor, values = like_a_model((64, 2048))
    calls = []
    multiply = only_at(32, recording(kernel(values, with_sums_in_f16), calls), kernel(values))
    checker = weights_checked(tensor, multiply, [1, 32])
    sensitivity = checker.sensitivity()
    assert not checker.failures and sensitivity.precision == "f16"
    assert sensitivity.unseen_error < 1 / 127 < sensitivity.unseen_error_at_other_batches
    assert not any(np.count_nonzero(x, axis=1).max() < 32 for (x,) in calls)

    for row in range(0, 64, 8):
        wrong = values.copy()
        wrong[row, 31 * row] += 1.01 * sensitivity.unseen_error_at_other_batches * np.abs(values).max()
        multiply = only_at(32, kernel(wrong, with_sums_in_f16), kernel(values))
        assert place(weights_checked(tensor, multiply, [1, 32]).failures[0]) == (0, row, 31 * row)
