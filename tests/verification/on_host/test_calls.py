"""`check` meets the calls that a model makes: large batches, many picks, a row for each pick, and other contracts."""

import numpy as np
import pytest

import repack
from repack.formats.geometry import Dims
from repack.formats.types import TYPES
from repack.verification.on_host import extent
from repack.verification.on_host.design import Design
from repack.verification.on_host.overflow import find_overflow
from repack.verification.on_host.precision import contracts
from repack.verification.on_host.product import BlackBox
from repack.verification.on_host.weights import Weights
from support.black_boxes import all_in_f16, in_f32, kernel, like_a_model, place, q8_0_of, under

pytestmark = pytest.mark.usefixtures("brief_extents")


def tile_of(tokens):
    """As ggml's CUDA backend chooses it: the narrowest that needs the fewest."""
    return min([8, 16, 24, 32, 40, *range(48, 129, 16)], key=lambda tile: -(-tokens // tile))


TOKENS_HIT = {
    "at 512": lambda tokens: slice(None) if tokens == 512 else slice(0),
    "at multiples of 128": lambda tokens: slice(0) if tokens % 128 else slice(None),
    "past 512": lambda tokens: slice(512, None),
    "from token 256 on": lambda tokens: slice(256, None),
    **{
        f"the last token of a tile of {tile}": lambda tokens, tile=tile: (
            slice(tile - 1, tile) if tile_of(tokens) == tile else slice(0)
        )
        for tile in (48, 96, 112)
    },
}


@pytest.mark.parametrize("precision", ["f32", "f16"])
@pytest.mark.parametrize("shape", [(40, 256), (4, 12, 256)], ids=["matrix", "bank"])
@pytest.mark.parametrize("fault", TOKENS_HIT)
def test_a_block_that_is_dropped_only_in_some_large_batches_is_found(fault, shape, precision):
    tensor, values = like_a_model(shape)

    def multiply(x, *experts):
        x[TOKENS_HIT[fault](len(x)), -32:] = 0
        return kernel(values)(x, *experts)

    (failure,) = repack.check(tensor, under(precision, multiply), precision=precision).failures
    assert failure.column >= 224 and min(failure.batches) >= 48


def with_any_rows(values, spoil=lambda x, experts: x):
    """A bank's kernel that takes a row for each token or for each pick. `spoil` changes the latter."""

    def multiply(x, experts):
        rows = x.repeat(experts.shape[1], axis=0) if len(x) == len(experts) else spoil(x, experts)
        return np.einsum("pk,pmk->pm", rows, values[experts.ravel()])

    return multiply


def test_a_row_for_each_pick_is_checked_if_the_kernel_takes_it():
    tensor, values = like_a_model((5, 6, 64))
    both = repack.check(tensor, with_any_rows(values), batches=[1, 9])
    assert both.ok and "for each token and for each pick" in both.conclusion

    def first_pick_s_row(x, experts):
        return x[:: experts.shape[1]].repeat(experts.shape[1], axis=0)

    report = repack.check(tensor, with_any_rows(values, first_pick_s_row), batches=[1, 9])
    assert not report.ok and report.conclusion.startswith("With a row of activations for each pick")
    assert repack.check(tensor, with_any_rows(values, first_pick_s_row), batches=[1, 9], row_per_pick=False).ok


def test_a_kernel_that_knows_only_a_row_for_each_token_passes_and_hears_so():
    tensor, values = like_a_model((5, 6, 64))

    def reads_n_rows(x, experts):
        return kernel(values)(x[: len(experts)], experts)

    for multiply in kernel(values), reads_n_rows:
        report = repack.check(tensor, multiply, batches=[1, 9])
        assert report.ok and "activations for each token." in report.conclusion
    assert not repack.check(tensor, reads_n_rows, batches=[1, 9], row_per_pick=True).ok


def test_up_to_16_picks_are_tried_unless_the_caller_lists_others():
    tensor, values = like_a_model((20, 3, 64))

    def with_room_for_8(x, experts):
        return kernel(values)(x, experts[:, np.arange(experts.shape[1]) % 8])

    assert not repack.check(tensor, with_room_for_8, batches=2).ok
    assert repack.check(tensor, with_room_for_8, batches=2, picks=[2, 8]).ok
    for options, words in [({"picks": 21}, "has 20 experts"), ({"picks": []}, "picks must list")]:
        with pytest.raises(repack.UsageError, match=words):
            repack.check(tensor, with_room_for_8, **options)
    with pytest.raises(repack.UsageError, match="is a matrix"):
        repack.check(like_a_model((3, 64))[0], kernel(values[0]), picks=2)


def to_bf16(values):
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)


def in_bf16(x, matrix):
    return to_bf16(in_f32(to_bf16(x), to_bf16(matrix)))


def all_in_bf16(x, matrix):
    sums, matrix = np.zeros((len(x), len(matrix)), np.float32), to_bf16(matrix)
    for column in np.flatnonzero(x.any(axis=0)):
        sums = to_bf16(sums + to_bf16(x[:, column, None] * matrix[:, column]))
    return sums


@pytest.mark.parametrize("arithmetic", [in_bf16, all_in_bf16])
def test_a_kernel_in_bf16_passes_under_its_contract_and_a_dropped_block_does_not(arithmetic):
    tensor, values = like_a_model((40, 256))
    report = repack.check(tensor, kernel(values, arithmetic), precision="bf16", batches=[1, 33])
    assert report.ok and report.sensitivity.precision == "bf16"
    assert report.sensitivity.weights_unresolved == values.size  # bf16 has too few bits for a step of q8_0

    values[17, 64:96] = 0
    failure = repack.check(tensor, kernel(values, arithmetic), precision="bf16", batches=[1, 33]).failures[0]
    assert failure.row == 17 and failure.column in range(64, 96)


@pytest.mark.parametrize(
    ("arithmetic", "asked", "met"), [(all_in_f16, "f32", "f16"), (in_bf16, "f32", "bf16"), (in_bf16, "f16", "bf16")]
)
def test_a_kernel_that_meets_only_a_looser_contract_fails_and_hears_which(arithmetic, asked, met):
    tensor, values = like_a_model((40, 128))
    report = repack.check(tensor, kernel(values, arithmetic), precision=asked, batches=[1, 33])
    assert (report.ok, report.looser_precision) == (False, met) and f'precision="{met}"' in report.conclusion


def test_a_fault_is_not_put_down_to_a_looser_contract(monkeypatch):
    monkeypatch.setattr(extent, "SECONDS", 600.0)
    tensor, values = like_a_model((40, 128))
    one_step_off = values.copy()
    one_step_off[3, 70] += np.abs(values[3, 64:96]).max() / 127  # which bf16's bound would hide
    for wrong in one_step_off, -values:
        report = repack.check(tensor, kernel(wrong), batches=[1, 33])
        assert (report.ok, report.looser_precision) == (False, None)


def test_zeros_prove_nothing_but_can_still_fail():
    tensor, values = q8_0_of(np.zeros((8, 64)))
    with pytest.raises(repack.InputError, match="all zeros"):
        repack.check(tensor, kernel(values), batches=1)
    assert not repack.check(tensor, lambda x: kernel(values)(x) * np.nan, batches=1).ok

    tensor, values = q8_0_of(like_a_model((8, 64))[1] * (np.arange(8) < 3)[:, None])
    assert "5 of the 8 rows are all zeros" in repack.check(tensor, kernel(values), batches=1).conclusion
    design = design_for(tensor)
    assert (design.weights_shown, design.is_typical) == (3 * 64, False)


def design_for(tensor):
    kind = TYPES[tensor.type]
    return Design(Weights(kind, Dims(1, *tensor.shape), tensor.planes["raw"]), contracts("f16", kind))


@pytest.mark.parametrize("tokens", [1, 32])
@pytest.mark.parametrize(
    "narrowed", [lambda y: y.astype(np.float16), lambda y: y.clip(-65504, 65504)], ids=["to infinity", "clamped"]
)
@np.errstate(over="ignore")
def test_the_size_at_which_a_product_overflows_is_found(narrowed, tokens):
    tensor, values = q8_0_of(np.random.default_rng(0).standard_normal((40, 1024)))
    assert find_overflow(BlackBox(kernel(values)), design_for(tensor), tokens) is None
    largest_results = {}  # by the size of the activations

    def multiply(x):
        y = in_f32(x, values)
        largest_results[float(np.abs(x).max())] = np.abs(y).max()
        return narrowed(y)

    overflow = find_overflow(BlackBox(multiply), design_for(tensor), tokens)
    assert largest_results[overflow.activation / 2] <= 65504 < largest_results[overflow.activation]
    assert overflow.result == pytest.approx(largest_results[overflow.activation], rel=1e-5)


def test_a_wrong_result_that_does_not_repeat_fails_though_the_bound_of_its_long_sum_would_hold_it():
    tensor, values = like_a_model((100, 2048))
    calls = iter(range(10**6))

    def with_a_race(x):
        y = in_f32(x, values)
        if next(calls) == 0:
            y[0, 7] = y[0, 8]
        return y.astype(np.float16)

    assert place(repack.check(tensor, with_a_race, precision="f16", batches=1).failures[0]) == (0, 7, None)
