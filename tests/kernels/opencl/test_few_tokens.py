"""The products of a few tokens, with the tensor cores emulated unless the device has them."""

import dataclasses
from unittest import mock

import numpy as np
import pytest

import repack
from repack.formats.geometry import Dims
from repack.formats.layouts import LAYOUTS
from repack.kernels import discovery
from repack.kernels.device import Buffer
from repack.kernels.matrix import parts_of
from repack.kernels.opencl import catalogue, few_tokens
from repack.kernels.opencl.few_tokens import UNIT_WARPS, Division
from repack.kernels.spec import Arithmetic, Operands
from repack.kernels.suite import POISON, Suite
from repack.verification.on_device.overruns import GuardedScratch
from support.containers import container_of
from support.devices import Fault, verify_briefly, verify_on
from support.faults import Edit
from support.gguf_files import write_gguf
from support.products import activations, load, q8_1_values, routed_product
from support.tensor_cores import emulating
from support.tensors import decoded, like_a_model, relative_error
from support.thoroughness import rarely, thorough, usually

EVERY_LAYOUT = [layout.id for layout in LAYOUTS.values() if layout.api == "opencl" and not layout.rounds_scales]
ONE, TWO, FOUR, EIGHT = catalogue.FEW_TOKENS[:4]


def multiply(device, tensor, product, division, x):
    """With the work divided in that way. It runs twice, since a launch must leave its boxes empty."""
    suite = discovery.suite_for(device)
    parts, rows = parts_of(repack.Device(suite).load(tensor)), tensor.shape[0]
    suite.poisons_results, results = True, []
    for _ in range(2):
        y = suite.results("y", len(x) * rows)
        operands = Operands(suite.put("x", x.astype(np.float32)), None, y, len(x), picks=1, y_stride=rows)
        dataclasses.replace(product, division=division).enqueue(suite, parts, operands)
        results.append(suite.read_floats(y, len(x), rows))
    assert results[0].tobytes() == results[1].tobytes()
    return results[0]


DECODED_APART = ["tiled.q4_k", "tiled.q6_k", "moe.q8_0", "trans4.q4_0", "soa.q2_k"]


@pytest.mark.parametrize("layout", usually(DECODED_APART, of=EVERY_LAYOUT))
def test_they_multiply_ggufs_weights_by_activations_in_q8_1(layout, tmp_path):
    path, (tensor,) = container_of(tmp_path, layout)
    weights = decoded(tensor)
    x = activations(3, weights.shape[-1])
    ids = np.arange(3)[:, None] % len(weights) if weights.ndim == 3 else None
    right = q8_1_values(x) @ weights.T if ids is None else routed_product(weights, q8_1_values(x), ids)
    kernel = TWO.name if ids is None else ONE.name
    assert relative_error(load(emulating(), path).multiply(x, ids, kernel=kernel), right) < 1e-5


@pytest.mark.parametrize(
    ("product", "layout", "division"),
    [
        (ONE, "trans4.q4_0", Division(team_warps=1, teams=11, splits=2)),
        (FOUR, "moe.q8_0", Division(team_warps=5, teams=2, splits=4)),
        rarely(TWO, "trans4.q5_1", Division(team_warps=3, teams=5, splits=1)),
        rarely(FOUR, "noshuffle.q4_0", Division(team_warps=2, teams=1, splits=8)),
    ],
    ids=lambda each: getattr(each, "name", str(each)),
)
def test_ragged_rows_columns_and_batches_are_right_however_the_work_is_divided(product, layout, division):
    family, kind = layout.split(".")
    tensor = repack.random_tensor(kind, (LAYOUTS[layout].rows_from(101), 3104), layout=family)
    x = activations(product.tile_tokens + 1, 3104)
    right = q8_1_values(x) @ tensor.dequantize().astype(np.float64).T
    assert relative_error(multiply(emulating(), tensor, product, division, x), right) < 1e-5


@pytest.mark.parametrize(
    ("kernel", "kind"),
    [(ONE.name, "q4_0"), ("matmul_mma", "q4_0"), rarely(ONE.name, "mxfp4"), rarely(ONE.name, "q6_k")],
)
def test_huge_activations_are_right_for_as_long_as_the_results_are_finite(kernel, kind):
    tensor = repack.random_tensor(kind, (4, 256), layout="trans4")
    weights, x = tensor.dequantize().astype(np.float64), activations(1, 256)
    unit = 2.0**114
    assert unit * (np.abs(x) @ np.abs(weights).T).max() < 2.0**127
    y = repack.Device(discovery.suite_for(emulating())).load(tensor).multiply(x * unit, kernel=kernel)
    assert relative_error(y / unit, q8_1_values(x) @ weights.T) < 1e-5


def test_a_split_whose_sum_is_minus_zero_still_counts():
    """Negative terms that underflow give it. With its sign flipped it would look like an empty box."""
    tensor = repack.random_tensor("q4_0", (4, 256), layout="trans4")
    device = emulating(Fault(ONE.name, "zeros", "FOR_EACH_PAIR results->pairs[i] = -0.0f;"))
    assert not multiply(device, tensor, ONE, Division(1, 1, 2), activations(1, 256)).any()


@pytest.mark.parametrize("product", catalogue.FEW_TOKENS, ids=lambda product: product.name)
@pytest.mark.parametrize("layout", ["tiled.q4_k", "trans4.q4_0", "moe.q8_0"])
@pytest.mark.parametrize("dims", [Dims(1, 64, 256), Dims(1, 151936, 4096), Dims(1, 1024, 28672)], ids=str)
def test_every_division_fits_the_kernel_and_verify_meets_it_on_an_excerpt(product, layout, dims):
    layout = LAYOUTS[layout]
    divisions = product.divisions(layout, dims, tiles=1)
    for team_warps, teams, _ in divisions:
        assert team_warps >= product.parameters_for(layout)["LEAST_TEAM_WARPS"] and team_warps * teams <= UNIT_WARPS
        assert teams < 16 or team_warps == 1  # the others need a barrier each, of 15
    excerpt = mock.Mock(layout=layout, dims=dims._replace(rows=128))
    assert divisions and set(divisions) <= {each.division for each in product.other_launches(None, excerpt)}


@pytest.mark.parametrize(
    ("product", "layout"),
    [(ONE, "trans4.q4_0"), (FOUR, "moe.q8_0"), *(rarely(each, "trans4.q4_0") for each in catalogue.FEW_TOKENS[1:])],
    ids=lambda each: getattr(each, "name", each),
)
def test_the_boxes_hold_the_largest_launch_that_splits_k(product, layout, monkeypatch):
    """Verify's excerpts use only the first few, so here the limit is lowered to one that a small launch reaches."""
    suite = discovery.suite_for(emulating())
    family, kind = layout.split(".")
    rows = few_tokens.MOST_GROUP_ROWS
    matrix = repack.Device(suite).load(repack.random_tensor(kind, (rows, 512), layout=family))
    division = Division(team_warps=rows // product.warp_rows(LAYOUTS[layout]), teams=1, splits=2)
    monkeypatch.setattr(few_tokens, "_MOST_SPLIT_WARPS", division.team_warps * division.splits)
    guarded = suite.scratch = GuardedScratch(suite.driver)
    x = suite.put("x", activations(product.tile_tokens, 512).astype(np.float32))
    y = suite.results("y", product.tile_tokens * rows)
    operands = Operands(x, None, y, product.tile_tokens, picks=1, y_stride=rows)
    dataclasses.replace(product, division=division).enqueue(suite, parts_of(matrix), operands)
    assert not guarded.was_overrun()


@pytest.mark.parametrize("largest_buffer", [1 << 30, 1 << 14], ids=["whole", "in parts"])
def test_one_token_marks_an_unknown_id_without_a_launch_before_it(largest_buffer):
    cl_array = pytest.importorskip("pyopencl.array")
    device = emulating()
    tensor = repack.random_tensor("q4_0", (3, 70, 256), layout="trans4")
    suite = discovery.suite_for(device)
    with mock.patch.object(device, "info", dataclasses.replace(device.info, max_buffer=largest_buffer)):
        bank = repack.Device(suite).load(tensor)
    assert (len(parts_of(bank)) > 1) == (largest_buffer < 1 << 30)
    x, ids = activations(1, 256).astype(np.float32), np.array([[1, 3, 0, -1]], np.int32)
    x_there, ids_there, out = (cl_array.to_device(device.queue, each) for each in (x, ids, np.zeros((4, 70), "f4")))
    with mock.patch.object(suite, "fill", wraps=suite.fill) as fill:
        y = bank.multiply(x_there, ids_there, kernel=ONE.name, out=out).get()
    assert POISON not in [call.args[-1] for call in fill.call_args_list]
    assert np.isnan(y[[1, 3]]).all() and np.array_equal(y[[0, 2]], bank.multiply(x, [[1, 0]], kernel=ONE.name))


def failure_of(fault, tmp_path, shape):
    path, _ = container_of(tmp_path, "trans4.q4_0", shape)
    (failure,) = verify_on(emulating(fault), path, only=[fault.kernel]).tensors[0].failures
    assert failure.kernel == f"{fault.kernel}[trans4.q4_0]"
    return failure


@thorough
@pytest.mark.parametrize(
    "product",
    [each for each in catalogue.FEW_TOKENS if each.arithmetic is Arithmetic.Q8_1],
    ids=lambda product: product.name,
)
def test_verify_passes_them(product, tmp_path):
    path, _ = container_of(tmp_path, "trans4.q4_0", (4, 256))
    report = verify_on(emulating(), path, only=[product.name])
    assert report.ok and f"{product.name}[trans4.q4_0]" in report.kernels


@thorough
@pytest.mark.parametrize(
    ("place", "statement"),
    [
        ("split", "if (round == 4) found[i] = 0;"),
        ("teams", "if (teams == 5 && other == 4) results->pairs[i] = sum * 2;"),
    ],
    ids=["the third round", "five teams"],
)
def test_verify_meets_a_division_that_this_device_would_not_choose(place, statement, tmp_path):
    failure_of(Fault(TWO.name, place, statement), tmp_path, shape=(4, 1280))


@thorough
def test_verify_finds_a_box_that_is_not_emptied(tmp_path):
    """Only the next launch with as many splits would be wrong."""
    emptying = "(boxes + box)[i * WARP] = "
    fault = Edit(TWO.name, emptying + "0;", emptying + "round == 4 && split_boxes == 4 * WARP_PAIRS;")
    failure_of(fault, tmp_path, shape=(4, 1024))


@thorough
def test_verify_finds_a_box_left_full_that_only_a_larger_launch_would_open(tmp_path):
    fault = Fault(TWO.name, "zeros", "boxes[60000] = 1;")
    assert "zero" in failure_of(fault, tmp_path, shape=(4, 256)).message


@thorough
def test_verify_meets_a_fault_that_needs_a_size_of_team_and_a_number_of_splits(tmp_path):
    statement = "results->pairs[0] *= 1.0f + (split_boxes == 3 * WARP_PAIRS) * (splits == 2);"
    failure_of(Fault(TWO.name, "zeros", statement), tmp_path, shape=(4, 256))


@thorough
@pytest.mark.parametrize(
    ("kernel", "test"),
    [
        (ONE.name, "as_float(found[i].x) != 0.0f;"),
        (TWO.name, "as_float(found[i].x) != 0.0f || as_float(found[i].y) != 0.0f;"),
        (TWO.name, "found[i].x != 0 && !isnan(as_float(found[i].x));"),
        (TWO.name, "found[i].x != 0 && !isnan(as_float(found[i].y));"),
    ],
    ids=["zero", "two zeros", "NaN first", "NaN second"],
)
def test_verify_sends_sums_that_are_zero_or_nan_through_every_division(kernel, test, tmp_path):
    """The fault needs a division that this device would not choose."""
    fault = Edit(kernel, "found[i].x != 0;", "split_boxes != 3 * WARP_PAIRS ? found[i].x != 0 : " + test)
    failure_of(fault, tmp_path, shape=(4, 256))


@thorough
def test_the_wide_bound_of_bf16_hides_no_turn_that_one_division_drops(tmp_path):
    turns = "turns = ceil_div(K / 32, TURN_BLOCKS)"
    fault = Edit(EIGHT.name, turns, turns + " - (splits == 2)")
    path = repack.convert(
        write_gguf(tmp_path / "m.gguf", [like_a_model("t0", "q4_0", (16, 14336))]), layouts={"*": "trans4"}
    ).output
    assert not verify_on(emulating(fault), path, only=[EIGHT.name]).ok


@thorough
def test_verify_finds_boxes_that_are_too_small(tmp_path):
    """The memory after them may happen to be zeros, and then every result is right."""
    counters = Suite.counters
    with mock.patch.object(Suite, "counters", lambda suite, purpose, nbytes: counters(suite, purpose, 512)):
        path, _ = container_of(tmp_path, "trans4.q4_0", (4, 256))
        device = emulating()
        device.allocate = lambda nbytes: Buffer(device.upload(np.zeros(nbytes + (1 << 20), np.uint8)).handle, nbytes)
        assert not verify_on(device, path, only=[TWO.name]).ok


MARKED_ROW = "y[(Index)tile.index * y_stride + y_first + warp_row"


@thorough
@pytest.mark.parametrize(
    ("old", "new", "shape"),
    [
        (MARKED_ROW, MARKED_ROW.replace("tile.index", "(splits == 4 ? group.x % 4 : tile.index)"), (3, 4, 32)),
        ("is_unknown && lane <", "is_unknown && get_local_id(0) <", (3, 4, 32)),
        ("all_experts != 0 &&", "all_experts > 1 &&", (4, 32)),
    ],
    ids=["with splits", "in a later warp", "in a plain matrix"],
)
def test_verify_meets_unknown_ids_in_every_division_and_in_a_matrix(old, new, shape, tmp_path):
    failure_of(Edit(ONE.name, old, new), tmp_path, shape)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("ids[tile.index] >= all_experts;", "ids[tile.index] > all_experts;", "no row of NaN"),
        rarely("ids[tile.index] >= all_experts;", "(int)ids[tile.index] >= (int)all_experts;", "no row of NaN"),
        rarely("ids[tile.index] >= all_experts;", "ids[tile.index] >= E;", "outside its results"),
        rarely("ids[tile.index] >= all_experts;", "ids[tile.index] >= first_expert + E;", "outside its results"),
        rarely(MARKED_ROW, MARKED_ROW.replace("tile.index", "(tile.index / picks)"), "the kernel gives"),
        rarely("warp_row + lane < M", "warp_row + lane <= M", "outside its results"),
        rarely("if (source.e >= E) return;", "if (source.e >= E - (all_experts != 0)) return;", "never writes"),
    ],
    ids=["the first unknown", "negative", "an earlier part's", "a later part's", "picks", "a row too many", "known"],
)
def test_verify_meets_ids_that_no_host_has_checked(old, new, words, tmp_path):
    path, _ = container_of(tmp_path, "trans4.q4_0", (3, 4, 32))
    (failure,) = verify_briefly(emulating(Edit(ONE.name, old, new)), path, only=[ONE.name]).tensors[0].failures
    assert words in failure.message
