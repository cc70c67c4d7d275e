"""`verify --runtime` meets the calls that llama.cpp makes. Each has a fault planted on it, which only it shows."""

import re

import numpy as np
import pytest

import repack
from support import small_models
from support.commands import command
from support.gguf_files import write_gguf
from support.requirements import require
from support.runner import faulty_runtime, repacking_libraries, runtime
from support.tensors import like_a_model

FEW = [1, 4, 32]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def verify(model, build, **options):
    return repack.verify(model, runtime=build, device="CPU", **options)


def only_fault(model, tokens=FEW, **faults):
    report = verify(model, faulty_runtime(**faults), tokens=tokens)
    (fault,) = report.faults
    assert not report.ok and {verdict.name for verdict in report.tensors if not verdict.ok} == set(fault.tensors)
    return fault


@pytest.mark.parametrize(
    ("model", "variant"),
    [
        (small_models.short_convolutions, "several sequences on three axes"),
        (small_models.lightning_attention, "several sequences on four axes"),
        (small_models.asks_for_precision, "a set precision"),
        (small_models.latent_attention, "permuted activations"),
        (small_models.tied_head, "looked-up rows"),
    ],
)
def test_a_sound_build_passes_and_the_report_names_the_calls(model, variant, path):
    report = verify(model(path), runtime("--no-repack"), tokens=FEW)
    assert report.ok and report.weights_checked == report.weights_total and report.calls.variants == (variant,)


@pytest.mark.parametrize(
    ("fault", "wrong"),
    [({"WRONG_AT_N": tokens}, {tokens}) for tokens in (7, 48, 128, 512)] + [({"WRONG_FROM_TOKEN": 256}, {512, 513})],
)
def test_a_fault_at_some_batch_sizes_is_found_by_default(fault, wrong, path):
    model = small_models.write_tensors(path, {"blk.0.attn_q": (16, 64)})
    assert set(only_fault(model, tokens=(), **fault).batches) == wrong


def test_tokens_reaches_a_batch_size_that_is_not_tried_by_default(path):
    model, build = small_models.write_tensors(path, {"blk.0.attn_q": (16, 64)}), faulty_runtime(WRONG_AT_N=2048)
    assert verify(model, build).ok and not verify(model, build, tokens=2048).ok


def test_every_tensor_meets_one_token(path):
    fault = only_fault(small_models.two_layers(path), WRONG_AT_N=1, ONLY_TENSOR="blk.1.attn_q.weight")
    assert (fault.tensors, fault.batches, fault.suspects) == (("blk.1.attn_q.weight",), (1,), ())


@pytest.mark.parametrize(
    ("model", "tensors"),
    [
        (small_models.short_convolutions, {"blk.0.shortconv.in_proj.weight"}),
        (small_models.lightning_attention, {"blk.0.attn_gate.weight", "blk.0.attn_qkv.weight"}),
    ],
)
def test_a_backend_that_computes_only_the_first_sequence_fails_where_a_model_has_several(model, tensors, path):
    fault = only_fault(model(path), FIRST_SEQUENCE=1)
    assert set(fault.tensors) == tensors and "several sequences" in fault.description and "-np 1" in fault.remedy


def test_the_abort_of_llama_cpp_1_0_on_four_axes_is_found(path):
    model, build = small_models.lightning_attention(path), runtime(libraries=repacking_libraries())
    if verify(model, build, tokens=1).tensors[0].buffer_type != "CPU_REPACK":
        pytest.skip("this CPU does not repack q4_0")
    with pytest.raises(repack.DriverError, match=r"(?s)on four axes.*ne13 == 1.*--no-repack"):
        verify(model, build, tokens=2)


def test_only_the_products_whose_graph_sets_a_precision_get_one(path):
    fault = only_fault(small_models.asks_for_precision(path), WRONG_WITH_PRECISION=1)
    assert (fault.tensors, fault.variants) == (("blk.0.ffn_down.weight",), ("a set precision",))


def test_a_gpu_may_use_bf16_where_it_is_asked_to_and_a_code_step_still_shows(path):
    model = small_models.asks_for_precision(path)
    report = verify(model, faulty_runtime(ACTS_AS_A_GPU=1, BF16_IF_ASKED=1), tokens=FEW)
    assert report.ok and not report.sensitivity.weights_unresolved
    flipping = {"FLIP_IN_UPLOAD": 5, "ONLY_TENSOR": "blk.0.ffn_down.weight"}
    assert only_fault(model, ACTS_AS_A_GPU=1, BF16_IF_ASKED=1, **flipping).example.column == 3


def test_prompts_go_to_blas_as_they_do_in_llama_cpp(path):
    model = small_models.write_tensors(path, {"blk.0.attn_q": (32, 64), "blk.1.attn_q": (32, 64)})
    assert verify(model, runtime("--no-repack"), tokens=FEW).calls.backends == ("CPU", "BLAS")
    (fault,) = verify(model, faulty_runtime("--no-repack", WRONG_ON="BLAS"), tokens=FEW).faults
    assert (fault.backend, fault.batches, len(fault.tensors)) == ("BLAS", (32,), 2) and "-ub 31" in fault.remedy


def test_weights_that_are_copied_from_the_host_for_a_prompt_are_tried(path):
    model = small_models.write_tensors(path, {"blk.0.attn_q": (16, 64)})
    fault = only_fault(model, ACTS_AS_A_GPU=1, WRONG_IF_COPIED=1)
    assert fault.batches == (32,) and "copied from the host" in fault.description and "--no-op-offload" in fault.remedy


def test_a_stack_meets_permuted_activations_and_a_wrong_weight_in_it_is_placed(path):
    model = small_models.latent_attention(path)
    assert len(only_fault(model, WRONG_IF_PERMUTED=1).tensors) == 2
    byte = ((2 * 16 + 5) * 2 + 1) * 18 + 2 + 7
    example = only_fault(model, FLIP_IN_UPLOAD=byte, ONLY_TENSOR="blk.0.attn_k_b.weight").example
    assert (example.expert, example.row, example.column) == (2, 5, 39)


def test_rows_are_looked_up_in_a_tied_head(path):
    fault = only_fault(small_models.tied_head(path), WRONG_LOOKUP=1)
    assert (fault.operation, fault.example.row, fault.example.column) == ("GET_ROWS", 19, 63)


def test_a_write_past_the_result_s_end_is_found(path):
    fault = only_fault(small_models.two_layers(path), OVERRUN_AT_N=4, ONLY_TENSOR="blk.0.attn_q.weight")
    assert fault.batches == (4,) and "12 bytes past the end" in fault.example.message
    assert "writes past the end" in fault.description


def test_a_product_that_overflows_passes_with_a_warning_that_names_it(path):
    tensors = [like_a_model(f"blk.{layer}.ffn_down.weight", "q8_0", (16, 64), 0.005 * 4000**layer) for layer in (0, 1)]
    model = write_gguf(path, tensors)
    assert not verify(model, runtime(), tokens=FEW).warnings
    report = verify(model, faulty_runtime(F16_RESULTS=1), tokens=FEW)
    (overflow,), (warning,) = report.overflows, report.warnings
    assert report.ok and overflow.tensor == "blk.1.ffn_down.weight" and overflow.tensor in warning
    assert 65504 < overflow.result <= 2 * 65504 and 50 < overflow.activation < 1000


@pytest.mark.slow
def test_the_vulkan_backend_overflows_for_prompts_unless_the_graph_sets_a_precision(path, monkeypatch):
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0")  # or it passes over a software driver
    drivers = {info.name: info.driver for info in repack.devices(runtime=runtime()).devices}
    if "llvmpipe" not in require(drivers.get("Vulkan0"), "a Vulkan driver"):
        pytest.skip("a GPU may take other kernels than lavapipe")
    model = small_models.write_tensors(path, {"blk.0.ffn_up": (64, 64), "blk.0.ffn_down": (64, 64)}, "glm4", "q8_0", 1)
    report = repack.verify(model, runtime=runtime(), device="Vulkan0", tokens=32)
    assert report.ok and [overflow.tensor for overflow in report.overflows] == ["blk.0.ffn_up.weight"]


def test_the_warning_names_the_layer_of_each_product_that_overflows_first(path):
    deviations = {"blk.0.ffn_up": 5, "blk.1.ffn_up": 50, "blk.0.ffn_down": 1, "blk.1.ffn_down": 0.005}
    tensors = [like_a_model(f"{name}.weight", "q8_0", (16, 64), size) for name, size in deviations.items()]
    (warning,) = verify(write_gguf(path, tensors), faulty_runtime(F16_RESULTS=1), tokens=FEW).warnings
    assert re.findall(r"blk\.\d\.\w+", warning) == ["blk.1.ffn_up", "blk.0.ffn_down"] and "in 1 more" in warning


def test_zeros_prove_nothing_and_leave_their_kind_s_sweep_to_the_next_tensor(path):
    zeros, real = (like_a_model(f"blk.{layer}.attn_q.weight", "f16", (16, 32), 0.02 * layer) for layer in (0, 1))
    zeros = zeros._replace(data=np.full(zeros.shape, -0.0, np.float16).view(np.uint8))  # whose bytes look like no hole
    assert only_fault(write_gguf(path, [zeros, real]), WRONG_AT_N=4).tensors == (real.name,)
    run = command("verify", write_gguf(path, [zeros]), "--runtime", faulty_runtime(COMPUTES_NOTHING=1))
    assert run.code == 4 and "all zero" in run.err


def test_selftest_has_a_bank_of_short_rows_that_fill_no_group_of_four():
    report = repack.selftest(layouts="ggml.q4_0", runtime=faulty_runtime(STRAY_ROWS=1), device="CPU")
    (verdict,) = report.layouts
    assert verdict.safe_kernels == ("MUL_MAT",) and verdict.failures[0].batches == (1,)
