"""After a failure, `check` says how many weights are wrong and where they lie. Different bugs read differently."""

import numpy as np
import pytest

import repack
from repack import Indices
from repack.verification.on_host import extent
from support.black_boxes import kernel, like_a_model, under
from support.tensors import decoded, weights

SHAPE = (4, 40, 512)
ALL = slice(None)


@pytest.fixture(autouse=True)
def ample_time(monkeypatch):
    monkeypatch.setattr(extent, "SECONDS", 600.0)


def q4_k_bank():
    source = weights("t", "q4_k", SHAPE)
    return repack.Tensor("t", "q4_k", SHAPE, "raw", {"raw": source.data}), decoded(source)


def with_wrong_weights(values, where):
    wrong = values.copy()
    wrong[where] += np.abs(values).max()
    return wrong


BUGS = {
    "50% of the weights are wrong, all in sub-blocks 4 to 7 of each block (columns 128 to 255 of every 256)": (
        (ALL, ALL, np.arange(512) % 256 >= 128),
        {"columns": Indices(256, ((128, 255),), period=256)},
    ),
    "20% of the weights are wrong, all in the last 8 rows (32 to 39)": (
        (ALL, slice(32, None)),
        {"rows": Indices(8, ((32, 39),))},
    ),
    "25% of the weights are wrong, all in expert 2": (2, {"experts": Indices(1, ((2, 2),))}),
    "One weight is wrong: expert 1, row 17, column 300": (
        (1, 17, 300),
        {"experts": Indices(1, ((1, 1),)), "rows": Indices(1, ((17, 17),)), "columns": Indices(1, ((300, 300),))},
    ),
    "3.1% of the weights are wrong, all in row 1 of every 2, the last 32 columns (480 to 511)": (
        (ALL, slice(1, None, 2), slice(480, None)),
        {"rows": Indices(20, ((1, 1),), period=2), "columns": Indices(32, ((480, 511),))},
    ),
    "30% of the weights are wrong, all over the tensor": (np.random.default_rng(0).random(SHAPE) < 0.3, {}),
    "100% of the weights are wrong": (ALL, {}),
}


@pytest.mark.parametrize("precision", ["f32", "f16"])
@pytest.mark.parametrize("description", BUGS)
def test_each_bug_gets_its_own_true_description(description, precision):
    tensor, values = q4_k_bank()
    where, axes = BUGS[description]
    wrong = with_wrong_weights(values, where)
    report = repack.check(tensor, under(precision, kernel(wrong)), precision=precision, batches=16)
    assert report.failures[0].extent == repack.Extent(pytest.approx(np.mean(wrong != values)), description, **axes)
    assert description in report.conclusion


def test_rows_that_are_never_written_are_named():
    tensor, values = like_a_model((35, 64))
    values[32:] = np.nan
    assert "the last 3 rows (32 to 34)" in repack.check(tensor, kernel(values), batches=4).conclusion


def test_scattered_rows_are_given_no_pattern():
    tensor, values = like_a_model((300, 64))
    wrong = with_wrong_weights(values, np.random.default_rng(0).choice(300, 20, replace=False))
    assert "all in 20 scattered rows" in repack.check(tensor, kernel(wrong), batches=4).conclusion


def test_a_few_columns_that_a_fault_spares_make_no_pattern():
    tensor, values = like_a_model((8, 256))
    wrong = with_wrong_weights(values, (2, np.delete(np.arange(256), [17, 130])))
    found = repack.check(tensor, kernel(wrong), batches=16).failures[0].extent
    assert found.columns is None and found.description.endswith("all in row 2")


def test_a_fault_of_some_tokens_names_them_and_their_columns():
    tensor, values = like_a_model((8, 128))

    def multiply(x):
        x[256:, :32] = 0
        return kernel(values)(x)

    found = repack.check(tensor, multiply, batches=512).failures[0].extent
    assert (found.tokens, found.columns) == (Indices(256, ((256, 511),)), Indices(32, ((0, 31),)))
    assert "only for the last 256 tokens" in found.description


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda x: x[::-1], "mix up tokens"),
        (lambda x: np.where(np.cumsum(x != 0, axis=1) > 8, 0, x), "No weight is wrong when it is multiplied alone"),
    ],
)
def test_no_weights_are_blamed_for_a_fault_of_the_activations(spoil, words):
    tensor, values = like_a_model((8, 128))
    found = repack.check(tensor, lambda x: kernel(values)(spoil(x)), batches=8).failures[0].extent
    assert found.share == 0 and words in found.description


def test_when_time_runs_out_the_share_is_estimated_and_said_to_be(monkeypatch):
    tensor, values = q4_k_bank()
    ticks = iter(range(10**6))
    monkeypatch.setattr(extent, "monotonic", lambda: next(ticks))
    monkeypatch.setattr(extent, "SECONDS", 60)
    wrong = with_wrong_weights(values, (ALL, slice(32, None)))
    found = repack.check(tensor, kernel(wrong), batches=16).failures[0].extent
    assert 0 < found.share_examined < 0.6 and found.share == pytest.approx(0.2)
    assert found.description.startswith("About 20%") and "from a sample" in found.description
