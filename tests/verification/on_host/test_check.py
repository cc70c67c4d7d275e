"""`check` passes every sound kernel, and finds and places the faults of the others."""

import dataclasses
import itertools

import gguf
import numpy as np
import pytest

import repack
from repack.formats.types import TYPES
from repack.verification.on_host.checker import BATCHES
from repack.verification.on_host.weights import is_checkable
from support.black_boxes import (
    all_in_f16,
    in_f32,
    kernel,
    like_a_model,
    only_at,
    place,
    q8_0_of,
    under,
    with_8_bit_activations,
)
from support.devices import Recording
from support.tensors import decoded, weights
from support.thoroughness import rarely, usually

pytestmark = pytest.mark.usefixtures("brief_extents")
QUANTISED = [name for name, kind in TYPES.items() if is_checkable(kind) and kind.is_described]


@pytest.mark.parametrize("arithmetic", [in_f32, with_8_bit_activations])
def test_a_sound_kernel_passes_and_hears_what_could_have_hidden(arithmetic):
    tensor, values = like_a_model((3, 19, 160))
    report = repack.check(tensor, kernel(values, arithmetic))
    assert report.ok and report.failures == ()
    assert report.batches == BATCHES
    assert report.sensitivity.precision == "f32" and report.sensitivity.weights_unresolved == 0
    assert 0 < report.sensitivity.unseen_error < 1 / 127  # a step of the largest block
    assert "could have passed" in report.conclusion


def test_f16_arithmetic_passes_under_its_own_contract_only():
    tensor, values = like_a_model((19, 96))
    report = repack.check(tensor, kernel(values, all_in_f16), precision="f16", batches=[1, 33])
    assert report.ok and report.sensitivity.precision == "f16"
    assert not repack.check(tensor, kernel(values, all_in_f16), batches=[1, 33]).ok


@pytest.mark.parametrize("size", [1e-5, 1, 3000])
def test_probes_stay_within_the_range_of_f16(size):
    tensor, values = q8_0_of(size * np.random.default_rng(0).uniform(0.5, 1, (5, 64)))
    assert repack.check(tensor, kernel(values, all_in_f16), precision="f16", batches=[9]).ok


def test_weights_beyond_f16_are_refused_and_no_kernel_is_blamed():
    tensor, values = q8_0_of(np.full((2, 32), 1e6))
    with pytest.raises(repack.InputError, match="too much for f16"):
        repack.check(tensor, kernel(values), precision="f16")
    assert repack.check(tensor, kernel(values), batches=1).ok


def with_scales_multiplied_in_f16(codes, scales, minimums):
    """As ggml's CUDA backend takes q4_1 and q5_1. The arguments are [M, blocks, 32], [M, blocks] and [M, blocks]."""

    def multiply(x):
        blocks = by_blocks(x)
        own = np.abs(blocks).max(axis=2) / np.float32(127)
        dots = np.einsum("nbk,mbk->nmb", np.rint(blocks / np.where(own, own, 1)[:, :, None]), codes)
        products = own.astype(np.float16)[:, None] * scales
        offsets = blocks.sum(axis=2).astype(np.float16)[:, None] * minimums
        return (dots * products + offsets).sum(axis=2, dtype=np.float32)

    return multiply


@pytest.mark.parametrize("size", [2e-5, 1e-3, 0.02, 30])
@pytest.mark.parametrize("kind", ["q4_1", "q5_1"])
def test_a_product_of_two_scales_may_pass_through_f16_and_a_step_is_still_found(kind, size):
    ggml_type = gguf.GGMLQuantizationType[kind.upper()]
    blocks = gguf.quantize(size * np.random.default_rng(0).standard_normal((40, 512), np.float32), ggml_type)
    tensor = repack.Tensor("t", kind, (40, 512), "raw", {"raw": blocks})
    scales, minimums = blocks.reshape(40, 16, -1)[:, :, :4].copy().view(np.float16).transpose(2, 0, 1)
    codes = np.rint((by_blocks(gguf.dequantize(blocks, ggml_type)) - minimums[:, :, None]) / scales[:, :, None])
    multiply = with_scales_multiplied_in_f16(codes, scales, minimums)
    report = repack.check(tensor, multiply, precision="f16", batches=[1, 8])
    assert report.ok and report.sensitivity.precision == "f16", report.conclusion

    if size >= 1e-3:
        assert report.sensitivity.weights_unresolved == 0
        codes[17, 3, 5] += 1
        assert place(repack.check(tensor, multiply, precision="f16", batches=[8]).failures[0]) == (0, 17, 101)


def with_one_code_changed(source, rng):
    """The weights after the least change that one bit makes to a single weight, in a random block."""
    kind, right = TYPES[source.type], decoded(source)
    blocks = source.data.reshape(-1, kind.nbytes)
    block = rng.integers(len(blocks))
    flips = np.packbits(np.eye(8 * kind.nbytes, dtype=np.uint8), axis=1)
    with np.errstate(all="ignore"):
        changes = decoded(source._replace(data=blocks[block] ^ flips)) - right.reshape(-1, kind.weights)[block]
    changes = changes[np.isfinite(changes).all(axis=1) & changes.any(axis=1)]
    counts = np.count_nonzero(changes, axis=1)
    fewest = rng.permutation(changes[counts == counts.min()])  # an index into a grid changes several weights
    change = fewest[np.abs(fewest).max(axis=1).argmin()]
    wrong = right.copy()
    wrong.reshape(-1, kind.weights)[block] += change
    return right, wrong


@pytest.mark.parametrize("kind", QUANTISED)
def test_one_changed_code_of_any_type_is_found_and_placed(kind):
    source = weights("t", kind, (2, 5, 512))
    tensor = repack.Tensor("t", kind, source.shape, "raw", {"raw": source.data})
    right, wrong = with_one_code_changed(source, np.random.default_rng(0))
    assert repack.check(tensor, kernel(right), batches=[32]).ok

    failure = repack.check(tensor, kernel(wrong), batches=[32]).failures[0]
    assert failure.check == "weights"
    assert failure.expected == right[place(failure)] != wrong[place(failure)]
    assert failure.actual == pytest.approx(wrong[place(failure)], rel=1e-5, abs=1e-12)


@pytest.mark.parametrize(("precision", "arithmetic"), [("f32", with_8_bit_activations), ("f16", all_in_f16)])
@pytest.mark.parametrize("where", [(0, 0, 0), (1, 4, 37), (2, 6, 95)])
def test_a_single_step_is_found_through_a_kernel_s_own_rounding(where, precision, arithmetic):
    tensor, values = like_a_model((3, 7, 96))
    expert, row, column = where
    block = values[expert, row].reshape(-1, 32)[column // 32]
    wrong = values.copy()
    wrong[where] += np.abs(block).max() / 127
    report = repack.check(tensor, kernel(wrong, arithmetic), precision=precision, batches=[33])
    assert not report.ok and place(report.failures[0]) == where
    assert f"expert {expert}, row {row}, column {column}" in report.conclusion


def test_an_error_just_over_the_stated_sensitivity_is_found():
    tensor, values = like_a_model((7, 96))
    unseen = repack.check(tensor, kernel(values), batches=[32]).sensitivity.unseen_error
    for where in np.ndindex(7, 3):
        wrong = values.copy()
        wrong[where[0], 32 * where[1] + where[0]] += 1.01 * unseen * np.abs(values).max()
        assert not repack.check(tensor, kernel(wrong), batches=[32]).ok


@pytest.mark.parametrize("precision", ["f32", "f16"])
@pytest.mark.parametrize("tokens", usually([1, 2, 33, max(BATCHES)], of=BATCHES))
def test_the_last_block_of_the_last_row_dropped_at_one_batch_size_is_found(tokens, precision):
    tensor, values = like_a_model((9, 320))
    short = values.copy()
    short[-1, -32:] = 0
    arithmetic = in_f32 if precision == "f32" else lambda x, matrix: in_f32(x, matrix).astype(np.float16)
    multiply = only_at(tokens, kernel(short, arithmetic), kernel(values, arithmetic))
    report = repack.check(tensor, multiply, precision=precision)
    assert report.failures and all(failure.batches == (tokens,) for failure in report.failures)
    assert report.failures[0].row == 8 and report.failures[0].column >= 288
    assert f"wrong at N={tokens} and right at N=" in report.failures[-1].message


def _last_token_repeats(sound, x, experts):
    y = sound(x, experts)
    y[-1] = y[0]
    return y


def _unwritten_result(sound, x, experts):
    y = sound(x, experts)
    y[-1, -1] = np.nan
    return y


FAULTS = {
    "expert 0 stands in for the last": lambda sound, x, experts: sound(x, experts % 3),
    "picks come back in reverse": lambda sound, x, experts: sound(x, experts[:, ::-1]),
    "tokens come back in reverse": lambda sound, x, experts: sound(x[::-1], experts),
    "the last position repeats the first": _last_token_repeats,
    "a result is not written": _unwritten_result,
    "two columns are swapped": lambda sound, x, experts: sound(x[:, [1, 0, *range(2, x.shape[1])]], experts),
    "activations lose their sign": lambda sound, x, experts: sound(np.abs(x), experts),
    "small activations are lost": lambda sound, x, experts: sound(
        np.where(np.abs(x) < np.abs(x).max(axis=1, keepdims=True) / 30, 0, x), experts
    ),
    "activations are clamped": lambda sound, x, experts: sound(np.clip(x, -8, 8), experts),
    "only the first window counts": lambda sound, x, experts: sound(
        np.where(np.cumsum(x != 0, axis=1) > 256, 0, x), experts
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_faults_of_routing_and_of_activations_are_found(fault):
    tensor, values = like_a_model((4, 5, 512))
    sound = kernel(values)
    assert not repack.check(tensor, lambda x, experts: FAULTS[fault](sound, x, experts), batches=[2, 33]).ok


def by_blocks(x, block=32):
    return x.reshape(len(x), -1, block)


def quantised(x, block=32, scales=lambda scales: scales, rounded=np.rint):
    """Activations after eight bits. `scales` gives those that the codes are multiplied by, [N, blocks, 1]."""
    own = np.abs(by_blocks(x, block)).max(axis=2, keepdims=True) / np.float32(127)
    return (rounded(by_blocks(x, block) / np.where(own, own, 1)) * scales(own)).reshape(x.shape)


def in_f16(scales):
    return scales.astype(np.float16).astype(np.float32)


@pytest.mark.parametrize("precision", ["f32", "f16"])
@pytest.mark.parametrize("rounded", [np.rint, np.trunc])
@pytest.mark.parametrize("block", [32, rarely(96), rarely(256), 768])
def test_any_quantiser_of_the_contract_passes(block, rounded, precision):
    tensor, values = like_a_model((40, 768))
    multiply = under(precision, lambda x: in_f32(quantised(x, block, in_f16, rounded), values))
    assert repack.check(tensor, multiply, precision=precision, batches=[1, 33]).ok


WRONG_SCALES = {
    "a pair of blocks shares the larger": lambda own: by_blocks(own, 2).max(axis=2).repeat(2, axis=1)[..., None],
    "a token has one for all blocks": lambda own: own.max(axis=1, keepdims=True),
    "only the exponent is kept": lambda own: np.ldexp(np.float32(0.5), np.frexp(own)[1]),
    "a token of zeros divides by zero": lambda own: np.where(own.any(axis=1, keepdims=True), own, np.nan),
}


@pytest.mark.parametrize("precision", ["f32", "f16"])
@pytest.mark.parametrize("fault", WRONG_SCALES)
def test_a_wrong_scale_of_the_activations_is_found(fault, precision):
    tensor, values = like_a_model((8, 512))
    multiply = under(precision, lambda x: in_f32(quantised(x, scales=WRONG_SCALES[fault]), values))
    for tokens in 1, 33:
        assert not repack.check(tensor, multiply, precision=precision, batches=tokens).ok


@pytest.mark.parametrize(("precision", "columns"), [("f32", 14336), ("f16", 768)])
@pytest.mark.parametrize("lost", [slice(-32, None), slice(-1, None), slice(96, 128)])
def test_a_block_that_only_the_last_token_drops_is_found(lost, precision, columns):
    tensor, values = like_a_model((8, columns))

    def multiply(x):
        x[-1, lost] = 0
        return in_f32(x, values)

    failure = repack.check(tensor, under(precision, multiply), precision=precision, batches=129).failures[0]
    assert "token 128 of 129" in failure.message and failure.column in range(columns)[lost]


@pytest.mark.parametrize(("precision", "columns"), [("f32", 14336), ("f16", 768)])
def test_a_partial_sum_that_overwrites_another_is_found(precision, columns):
    tensor, values = like_a_model((8, columns))

    def multiply(x):
        first, second, *others = (in_f32(*part) for part in zip(np.hsplit(x, 4), np.hsplit(values, 4), strict=True))
        return np.where(second, second, first) + sum(others)

    assert not repack.check(tensor, under(precision, multiply), precision=precision, batches=2).ok


def test_sums_of_codes_that_overflow_are_found():
    tensor, values = like_a_model((4, 64))
    scales = np.abs(by_blocks(values)).max(axis=2) / 127

    def with_limit(limit, codes):
        def multiply(x):
            own = np.abs(by_blocks(x)).max(axis=2) / 127
            sums = np.einsum("nbk,mbk->nmb", by_blocks(x) / np.where(own, own, 1)[..., None], codes)
            return in_f32(x, values) + ((sums.clip(-limit, limit) - sums) * scales * own[:, None]).sum(axis=2)

        return multiply

    codes = by_blocks(values) / scales[..., None]
    largest = 127 * np.abs(codes).sum(axis=2)
    assert repack.check(tensor, with_limit(1.01 * largest.max(), codes), batches=1).ok
    assert not repack.check(tensor, with_limit(0.95 * largest.min(), codes), batches=1).ok
    assert not repack.check(tensor, with_limit(4000, np.ones_like(codes)), batches=1).ok


@pytest.mark.parametrize("batches", [[1], [2, 3, 4, 5]])
def test_any_two_swapped_weights_are_found_under_f16(batches):
    tensor, values = q8_0_of(np.resize([1, -1, 0.5, -0.5, 0.25, -0.25, 0.75, -0.75], (1, 32)) / 10)
    for pair in itertools.combinations(range(8), 2):
        wrong = values.copy()
        wrong[0, pair] = values[0, pair[::-1]]
        report = repack.check(tensor, under("f16", kernel(wrong)), precision="f16", batches=batches)
        assert "kernels" in [failure.check for failure in report.failures], pair


@pytest.mark.parametrize("picks", [1, 2, 3, 4, 6, 8])
def test_a_fault_at_one_number_of_picks_is_found(picks):
    tensor, values = like_a_model((9, 3, 64))
    sound = kernel(values)
    assert not repack.check(tensor, lambda x, experts: sound(x, experts) * (experts.shape[1] != picks), batches=33).ok


def test_an_expert_without_room_for_all_tokens_is_found():
    tensor, values = like_a_model((40, 3, 64))

    def multiply(x, experts):
        y = kernel(values)(x, experts)
        y[np.flatnonzero(experts == np.bincount(experts.ravel()).argmax())[128:]] = 0
        return y

    assert not repack.check(tensor, multiply, batches=129).ok


@pytest.mark.parametrize("spoil", [lambda y: y[::-1], lambda y: y + np.float32(0.01), lambda y: y * np.nan])
def test_no_weight_is_blamed_for_a_fault_that_is_none_of_a_weight(spoil):
    tensor, values = like_a_model((4, 64))
    report = repack.check(tensor, lambda x: spoil(in_f32(x, values)), batches=32)
    assert [failure.column for failure in report.failures] == [None, None]
    assert "gets a wrong result" in report.conclusion


def test_no_batch_size_is_called_right_at_which_either_check_failed():
    tensor, values = like_a_model((4, 512))

    def multiply(x):
        has_fault = len(x) == 32 or not x.any()
        return in_f32(x, values) + has_fault

    report = repack.check(tensor, multiply, batches=[1, 32])
    assert [failure.batches for failure in report.failures] == [(32,), (1, 32)]
    assert "right" not in report.conclusion


def test_the_conclusion_claims_only_what_was_tried():
    values = like_a_model((4, 64))[1]
    tensor = repack.Tensor("t", "f32", values.shape, "raw", {"raw": values})
    conclusion = repack.check(tensor, kernel(values), batches=[1, 2, 3, 8]).conclusion
    assert "code step" not in conclusion and "at N=1 to 3, 8," in conclusion


def test_only_the_batch_sizes_that_the_kernel_takes_are_used():
    tensor, values = like_a_model((4, 64))
    seen = set()

    def multiply(x):
        seen.add(len(x))
        y = in_f32(x, values)
        x[:] = 0  # which must not disturb the checker
        return y

    assert repack.check(tensor, multiply, batches=np.array([8, 4, 8])).ok
    assert seen == {4, 8}


@pytest.mark.parametrize("layout", ["tiled.q4_k", "moe.q5_0"])
def test_the_library_s_own_kernels_pass(layout, device_for):
    kind, shape = layout.partition(".")[2], (70, 256) if layout.startswith("tiled") else (3, 70, 256)
    blocks = weights("t", kind, shape).data
    tensor = repack.Tensor("t", kind, shape, layout, repack.pack(blocks, layout))
    with Recording(device_for("opencl")).opened() as device:
        assert repack.check(tensor, device.load(tensor).multiply, batches=[1, 33]).ok


def test_wrong_arguments_are_explained():
    tensor, values = like_a_model((4, 64))
    sound = kernel(values)
    vector = dataclasses.replace(tensor, shape=(256,))
    for arguments, options, message in [
        ((values, sound), {}, "takes a repack.Tensor"),
        ((vector, sound), {}, "takes a matrix or a bank"),
        ((tensor, sound), {"precision": "f8"}, "no precision 'f8'"),
        ((tensor, sound), {"batches": []}, "batches must list"),
        ((tensor, sound), {"batches": [0]}, "batches must list"),
        ((tensor, sound), {"batches": np.array(0)}, "batches must list"),
        ((repack.Tensor("t", "q8_0", (16, 16), "raw", tensor.planes), sound), {}, "no whole q8_0 blocks"),
        ((tensor, lambda x: (sound(x), 0.5)), {}, "returned a tuple that NumPy cannot read"),
        ((tensor, lambda x: None), {}, r"shape \[1, 4\] for this call, and returned None"),
        ((tensor, lambda x: sound(x).T), {}, r"returned float32 \[4, 1\]"),
    ]:
        with pytest.raises(repack.UsageError, match=message):
            repack.check(*arguments, **options)


def test_a_result_that_is_never_written_is_no_wrong_weight():
    source = weights("t", "q4_0", (8, 64))
    tensor = repack.Tensor("t", "q4_0", source.shape, "raw", {"raw": source.data})

    def multiply(x):
        y = np.zeros((len(x), 8), np.float32)
        y[:, :7] = x @ decoded(source)[:7].T
        return y

    report = repack.check(tensor, multiply, batches=[1, 4])
    assert [(failure.row, failure.column) for failure in report.failures] == [(7, None)] * 2
    assert "wrong weight" not in report.conclusion
