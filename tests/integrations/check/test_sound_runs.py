"""The check raises no alarm on a sound run, changes none of its results, and counts what it could not check."""

import subprocess

import pytest

import repack
from repack.planning.targets import TARGETS
from support.checked_runs import plain_logits, run_checked
from support.llama_loader import environment_with
from support.thoroughness import usually
from support.tiny_models import write_mixed_model

SETTINGS = ["", "flash=0", "sequences=3 tokens=5", "cache=8", "tokens=1", "layers=1", "layers=0 tokens=40"]


def assert_passes_unchanged(prompt, model, *settings):
    run = run_checked(prompt, model, *settings)
    assert run.check.ok and not run.check.diverged_graphs, run.text
    assert run.check.verdict[-1].startswith("OK")
    assert run.logits and run.logits == plain_logits(prompt, model, *settings)
    return run


@pytest.mark.parametrize("settings", SETTINGS)
def test_a_second_device_passes_with_every_operation_checked(settings, prompt, experts, device):
    run = assert_passes_unchanged(prompt, experts, device(), *settings.split())
    assert not any(count.not_checked for count in run.check.operations if count.backend != "CPU")
    assert run.check.groups and run.count("MUL_MAT_ID").right


def test_on_the_cpu_only_what_has_its_own_reference_counts_as_checked(prompt, experts):
    run = assert_passes_unchanged(prompt, experts)
    checked = {count.operation for count in run.check.operations if count.right}
    assert checked == {"MUL_MAT", "MUL_MAT_ID", "GET_ROWS", "FLASH_ATTN_EXT"}
    assert run.count("ROPE").not_checked == 2 * 2 * 3  # in each layer of each graph, for the queries and the keys
    assert "not checked" in run.text and "ROPE" in run.text


def test_a_device_that_rounds_to_f16_passes(prompt, experts, device):
    run = assert_passes_unchanged(prompt, experts, device(ROUNDS_TO_F16="1"))
    assert 0 < run.count("RMS_NORM").closest < 1


@pytest.mark.parametrize("nodes", [2, 80], ids=["in fused groups", "in the whole graph"])
def test_a_device_that_rounds_only_among_other_nodes_passes(nodes, checked, experts, device):
    run = checked(experts, device(ROUNDS_TO_F16=str(nodes)))
    assert run.check.ok and run.check.diverged_graphs == (0 if nodes == 2 else 3), run.text
    assert ("not checked: the real run" in run.text) == (nodes == 80)


def test_a_shift_of_a_quantised_cache_passes(prompt, dense, device):
    run = assert_passes_unchanged(prompt, dense, device(), "cache=8", "shift=4")
    assert run.count("CPY").right


@pytest.fixture(scope="module")
def every_type(tmp_path_factory):
    return write_mixed_model(tmp_path_factory.mktemp("every_type") / "model.gguf")


def test_every_type_passes(prompt, every_type):
    assert_passes_unchanged(prompt, every_type, "tokens=5", "more=1")


@pytest.mark.parametrize("target", usually(["opencl", "llama.cpp-avx2"], of=TARGETS))
def test_a_container_is_checked_as_its_gguf_is(target, checked, every_type, tmp_path):
    container = repack.convert(every_type, tmp_path / "model.rpk", target=target).output
    run, expected = (checked(model, "tokens=2", "more=0") for model in (container, every_type))
    assert run.check.ok and run == expected


def test_the_programs_own_callback_sees_each_node_once(prompt, dense, tmp_path):
    def printed(environment):
        command = [prompt, dense, tmp_path / "logits", "watch=1"]
        return subprocess.run(command, env=environment, capture_output=True, check=True).stdout

    plain = environment_with({})
    assert printed(repack.run_environment(check=True, base=plain)) == printed(plain) != b"0 nodes\n"


@pytest.mark.parametrize(("every", "later_checked"), [(None, 3), (1, 66)])
def test_a_long_run_is_sampled(every, later_checked, checked, dense):
    check = checked(dense, "tokens=1", "more=129", check_every=every).check
    assert (check.graphs, check.checked_graphs) == (130, 64 + later_checked)


@pytest.mark.parametrize("settings", ["tokens=40", "tokens=40 layers=0"])
def test_conda_forges_vulkan_and_blas_pass(settings, conda_prompt, experts):
    variables = {} if "layers" in settings else {"GGML_VK_VISIBLE_DEVICES": "0"}
    run = run_checked(conda_prompt, experts, *settings.split(), **variables)
    assert run.check.ok, run.text
    assert run.logits == plain_logits(conda_prompt, experts, *settings.split(), **variables)
    assert ("Vulkan0" if variables else "BLAS") in {count.backend for count in run.check.operations if count.right}
