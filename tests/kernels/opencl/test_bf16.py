"""The products in bf16 and their verification, with the tensor cores emulated unless the device has them."""

import gguf
import numpy as np
import pytest

import repack
from repack.formats.decoding import dequantize
from repack.formats.layouts import LAYOUTS
from repack.kernels import discovery
from repack.kernels.matrix import default_of
from repack.kernels.opencl import catalogue
from repack.kernels.spec import Arithmetic
from repack.verification.on_device import oracle
from repack.verification.on_device.bf16 import to_bf16
from repack.verification.synthetic import random_blocks
from support.containers import container_of
from support.devices import Fault, offering_only, verify_on
from support.paths import ROOT
from support.products import activations, load, q8_1_values, routed_product
from support.tensor_cores import emulating
from support.tensors import decoded, relative_error
from support.thoroughness import rarely, thorough, usually

EVERY_LAYOUT = [layout.id for layout in LAYOUTS.values() if layout.api == "opencl"]
IN_BF16 = [each for each in (*catalogue.FEW_TOKENS, *catalogue.MATMUL_BF16) if each.arithmetic is Arithmetic.BF16]
SMALL = IN_BF16[0]  # the quickest to emulate


def in_bf16(path):
    tensor = repack.open(path).tensors["t0"]
    blocks = repack.unpack(tensor.planes, tensor.layout, tensor.shape)
    return oracle.bf16_weights(LAYOUTS[tensor.layout], blocks.reshape(-1, blocks.shape[-1])).reshape(tensor.shape)


def test_rounding_goes_to_the_nearest_and_ties_to_even():
    assert to_bf16(np.array([0, 255, 257, 259, -257.001, 511])).tolist() == [0, 255, 256, 260, -258, 512]


def test_a_lopsided_types_weight_is_the_nearest_to_ggufs():
    """Eight steps of d nearly cancel m, and bf16 holds neither of them."""
    q4_1 = np.full((1, 20), 0x88, np.uint8)
    q4_1[:, :4] = np.array([1 + 1 / 1024, -8 - 2 / 128], "<f2").view(np.uint8)
    assert oracle.bf16_weights(LAYOUTS["trans4.q4_1"], q4_1)[0, 0] == -1 / 128


@pytest.mark.parametrize("layout", EVERY_LAYOUT)
def test_the_weights_stay_within_their_stated_distance_of_ggufs(layout, tmp_path):
    path, (tensor,) = container_of(tmp_path, layout)
    stored = repack.open(path).tensors["t0"]
    sizes = oracle.expected(LAYOUTS[layout], repack.unpack(stored.planes, layout, stored.shape)).sizes
    errors = np.abs(in_bf16(path) - decoded(tensor))
    assert (errors.reshape(-1) <= (2**-7 + 2**-10) * sizes.reshape(-1)).all()


SAMPLE = {
    tensor.name: tensor
    for tensor in gguf.GGUFReader(ROOT / "samples/granite-sample.gguf").tensors
    if len(tensor.shape) > 1
}


def real_rows(name):
    """The blocks of one of the sample's tensors as a matrix, and its weights in f64."""
    tensor = SAMPLE[name]
    blocks = np.array(tensor.data).reshape(-1, tensor.data.shape[-1])
    return blocks, gguf.dequantize(blocks, tensor.tensor_type).astype(np.float64)


def kinds_of_activations(tokens, columns):
    normal = activations(tokens, columns)
    gelu = normal / (1 + np.exp(-1.702 * normal))
    return {"normal": normal, "relu": np.maximum(normal, 0), "gelu": gelu, "mean 3": normal + 3}


@pytest.mark.parametrize("name", SAMPLE)
def test_the_stated_rounding_costs_real_weights_less_than_eight_bit_activations(name):
    kind = SAMPLE[name].tensor_type.name.lower()
    blocks, exact = real_rows(name)
    rounded = oracle.bf16_weights(LAYOUTS.get(f"trans4.{kind}") or LAYOUTS[f"moe.{kind}"], blocks)
    for case, x in kinds_of_activations(64, exact.shape[1]).items():
        right = x @ exact.T
        error = relative_error(to_bf16(x) @ rounded.T, right)
        assert error < min(0.0035, relative_error(q8_1_values(x) @ exact.T, right)), case


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        ("tiled.q4_k", "blk.0.attn_q.q4_k.weight"),
        rarely("moe.q4_1", "blk.1.ffn_down_exps.q4_1.weight"),
        rarely("moe.q4_k", "blk.2.ffn_down_exps.q4_k.weight"),
        rarely("trans4.q5_1", "blk.4.ffn_down_exps.q5_1.weight"),
        rarely("trans4.q5_k", "blk.5.ffn_down_exps.q5_k.weight"),
        rarely("trans4.iq4_nl", "blk.0.attn_k.iq4_nl.weight"),
    ],
)
def test_the_default_product_is_no_worse_than_the_integer_one(layout, name):
    blocks, exact = real_rows(name)
    tensor = repack.Tensor(name, LAYOUTS[layout].type.name, exact.shape, layout, repack.pack(blocks, layout))
    matrix, tokens = repack.Device(discovery.suite_for(emulating())).load(tensor), SMALL.tile_tokens
    with offering_only({SMALL.name, "matmul_dp4a"}):
        assert default_of(matrix, tokens, routed=False) is SMALL
    for case, x in kinds_of_activations(tokens, exact.shape[1]).items():
        default, integer = (matrix.multiply(x, kernel=kernel) for kernel in (None, "matmul_dp4a"))
        assert relative_error(default, x @ exact.T) < relative_error(integer, x @ exact.T), case


@pytest.mark.parametrize("layout", ["trans4.q2_k", "trans4.iq1_s", "soa.iq1_m"])
def test_the_many_equal_weights_of_a_coarse_type_do_not_all_round_one_way(layout):
    kind = LAYOUTS[layout].type
    blocks = random_blocks(kind, (1024, 256), np.random.default_rng(0))
    exact = dequantize(kind, blocks).astype(np.float64)

    def error_of_sums(weights):
        return np.linalg.norm((weights - exact).reshape(-1, 32).sum(axis=1))

    assert error_of_sums(oracle.bf16_weights(LAYOUTS[layout], blocks)) < 0.7 * error_of_sums(to_bf16(exact))


DECODED_APART = [
    *("tiled.q6_k", "moe.q8_0", "trans4.q4_0", "trans4.q2_0", "trans4.mxfp4"),
    *("tiled.q4_k", "moe.q5_k", "trans4.iq4_xs", "trans4.q2_k", "soa.iq1_s"),
]


@pytest.mark.parametrize("layout", usually(DECODED_APART, of=EVERY_LAYOUT))
def test_each_weight_is_exactly_as_stated(layout, tmp_path):
    path, _ = container_of(tmp_path, layout, (8, 256))
    assert np.array_equal(load(emulating(), path).multiply(np.eye(256), kernel=SMALL.name).T, in_bf16(path))


@pytest.mark.parametrize(
    ("layout", "shape"),
    [("trans4.q4_1", (3, 70, 1312)), rarely("trans4.q6_k", (140, 8448)), rarely("moe.q8_0", (37, 4640))],
)
@pytest.mark.parametrize("product", IN_BF16, ids=lambda product: product.name)
def test_products_are_right_and_repeat_to_the_bit(product, layout, shape, tmp_path):
    path, _ = container_of(tmp_path, layout, shape)
    matrix, weights = load(emulating(), path), in_bf16(path)
    x = activations(product.tile_tokens + 1, shape[-1])
    ids = np.stack([np.full(len(x), 1), np.arange(len(x)) % 2 * 2], axis=1) if len(shape) == 3 else None
    rounded = to_bf16(x).astype(np.float64)
    first, second = (matrix.multiply(x, ids, kernel=product.name) for _ in range(2))
    assert relative_error(first, rounded @ weights.T if ids is None else routed_product(weights, rounded, ids)) < 1e-5
    assert np.array_equal(first, second)


def failure_of(fault, tmp_path, product=SMALL, shape=(4, 256)):
    path, _ = container_of(tmp_path, "trans4.q4_0", shape)
    (failure,) = verify_on(emulating(fault), path, only=[product.name]).tensors[0].failures
    return failure


@thorough
def test_verify_passes_them(tmp_path):
    path, _ = container_of(tmp_path, "moe.q4_k", (4, 256))
    report = verify_on(emulating(), path, only=[SMALL.name])
    assert report.ok and f"{SMALL.name}[moe.q4_k]" in report.kernels


def test_verify_finds_one_wrong_code_although_rounding_changes_every_weight(tmp_path):
    wrong = "fetched[0][0].bits.q.y ^= ((source->m == 0) & (get_local_id(0) % 4 == 2) & (turn == 1)) << 12;"
    failure = failure_of(Fault(SMALL.name, "turn", wrong), tmp_path)
    assert (failure.kernel, failure.column) == (f"{SMALL.name}[trans4.q4_0]", 6 * 32 + 8 + 3)


def test_verify_finds_activations_that_are_cut_and_not_rounded(tmp_path):
    fault = Fault(SMALL.name, "activations", "x = as_float8(as_uint8(x) & 0xFFFF0000u);")
    assert failure_of(fault, tmp_path).kernel == f"{SMALL.name}[trans4.q4_0]"


def test_verify_holds_the_devices_rounded_reference_against_the_host(tmp_path):
    fault = Fault("compare_weights", "reference", "right.in_bf16 = right.weights;")
    assert "other sums than the host" in failure_of(fault, tmp_path).message


@thorough
def test_verify_meets_a_fault_that_needs_two_splits_of_a_wide_tile(tmp_path):
    wide = catalogue.MATMUL_BF16[0]
    fault = Fault(wide.name, "split", "if (splits == 2 && split == 1) continue;")
    failure = failure_of(fault, tmp_path, product=wide, shape=(4, 1024))
    assert failure.kernel == f"{wide.name}[trans4.q4_0]" and failure.column >= 512


@thorough
def test_verify_finds_a_column_that_one_slot_loses_in_a_long_row(tmp_path):
    fault = Fault(SMALL.name, "turn", "if (turn == 15) ((local ushort *)&stage->eights[0][15])[2] = 0;")
    assert failure_of(fault, tmp_path, shape=(4, 4096)).column // 256 == 7
