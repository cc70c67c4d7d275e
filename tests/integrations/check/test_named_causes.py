"""Each kind of fault is named as the cause, and nothing else is blamed."""

import re
import shlex

import numpy as np
import pytest

import repack
from support.checked_runs import plain_logits, run_checked, with_changed_tensors
from support.commands import command

# The settings of faulty_backend.c, with the cause and the operation that the verdict must name.
FAULTS = {
    "a product at one batch size": ("FAULT_IN=MUL_MAT FAULT=tile ONLY_TOKENS=23 ONLY_TYPE=q8_0", "product", "MUL_MAT"),
    "a bank for one token": ("FAULT_IN=MUL_MAT_ID FAULT=swap ONLY_TOKENS=1 ONLY_TYPE=mxfp4", "product", "MUL_MAT_ID"),
    "a lookup": ("FAULT_IN=GET_ROWS FAULT=row", "operation", "GET_ROWS"),
    "RoPE": ("FAULT_IN=ROPE FAULT=late", "operation", "ROPE"),
    "attention without its mask": ("FAULT_IN=FLASH_ATTN_EXT FAULT=blind", "operation", "FLASH_ATTN_EXT"),
    "attention's last values": ("FAULT_IN=FLASH_ATTN_EXT FAULT=tile", "operation", "FLASH_ATTN_EXT"),
    "one row of a norm": ("FAULT_IN=RMS_NORM FAULT=row", "operation", "RMS_NORM"),
    "a sort": ("FAULT_IN=ARGSORT FAULT=swap", "operation", "ARGSORT"),
    "a fusion": ("FAULT_IN=MUL FAULT=row ONLY_AFTER=RMS_NORM", "fusion", "RMS_NORM+MUL"),
    "a fusion with a product": ("FAULT_IN=SWIGLU FAULT=tile ONLY_AFTER=MUL_MAT_ID", "fusion", "MUL_MAT_ID+SWIGLU"),
    "only the whole graph": ("FAULT_IN=FLASH_ATTN_EXT FAULT=blind ONLY_AMONG=80", "fusion", "the whole graph"),
    "a norm fused into a product": ("FAULT_IN=MUL_MAT FAULT=tile ONLY_AFTER=MUL", "fusion", "the whole graph"),
    "the upload of a matrix": ("SPOILT_UPLOAD=blk.1.attn_v", "conversion", "MUL_MAT"),
    "the upload of a norm": ("SPOILT_UPLOAD=blk.1.ffn_norm", "conversion", "MUL"),
    "a copy to the device": ("SPOILT_UPLOAD=kq_mask", "operation", "copy between backends"),
}


def settings_of(name):
    return dict(setting.split("=") for setting in FAULTS[name][0].split())


def causes_in(run):
    return {(fault.cause, fault.operation) for fault in run.check.faults}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_named(name, prompt, checked, experts, device):
    faulty = device(**settings_of(name))
    run = checked(experts, faulty)
    assert not run.check.ok and causes_in(run) == {FAULTS[name][1:]}, run.text
    assert run.check.faults[0].backend == "RPC0" and run.check.verdict[-1].startswith("FAILED")
    assert run.logits == plain_logits(prompt, experts, faulty) != plain_logits(prompt, experts, device())


@pytest.mark.parametrize(("operation", "cause"), [("MUL_MAT_ID", "product"), ("RMS_NORM", "operation")])
def test_one_nan_is_traced_to_its_node_though_the_program_then_aborts(operation, cause, checked, experts, device):
    run = checked(experts, device(FAULT_IN=operation, FAULT="nan"), may_crash=True)
    assert causes_in(run) == {(cause, operation)} and not run.logits


def test_faults_are_grouped_with_their_batch_sizes(checked, experts, device):
    [fault] = checked(experts, device(**settings_of("a product at one batch size"))).check.faults
    assert (fault.node, fault.weights, fault.types) == ("Qcur-0", "blk.0.attn_q.weight", "q8_0, f32 to f32")
    assert (fault.count, fault.least_tokens, fault.most_tokens) == (2 * 4, 23, 23)
    assert fault.shapes == "256x256, 256x23 to 256x23"


def test_the_size_of_the_error_is_given(checked, experts, device):
    [fault] = checked(experts, device(**settings_of("one row of a norm"))).check.faults
    assert fault.error == pytest.approx(0.05, rel=1e-3)


@pytest.mark.parametrize(
    "name", ["a product at one batch size", "the upload of a matrix", "attention without its mask"]
)
def test_the_remedy_avoids_the_fault(name, checked, experts, device):
    faulty = device(**settings_of(name))
    match shlex.split(checked(experts, faulty).check.faults[0].remedy):
        case ["-ot", override, "--no-op-offload"]:
            settings = ["cpu=" + override.removesuffix("=CPU"), "offload=0"]
        case remedy:
            assert remedy == ["-fa", "off"]
            settings = ["flash=0"]
    assert checked(experts, faulty, *settings).check.ok


def test_a_product_on_the_cpu_is_held_against_the_file(checked, experts, faulty_backend):
    run = checked(experts, LD_PRELOAD=faulty_backend, **settings_of("a bank for one token"))
    assert causes_in(run) == {("product", "MUL_MAT_ID")} and run.check.faults[0].backend == "CPU"


def test_a_fault_that_starts_late_is_found_by_sampling(checked, dense, device):
    faulty = device(FAULT_IN="ROPE", FAULT="late", ONLY_FROM="70")
    assert checked(dense, faulty, "tokens=1", "more=66").check.ok
    assert causes_in(checked(dense, faulty, "tokens=1", "more=100")) == {("operation", "ROPE")}


class TestOverflows:
    def test_sums_that_stop_at_the_limit_of_f16(self, checked, loud, device):
        assert checked(loud, device()).check.ok
        run = checked(loud, device(FAULT_IN="MUL_MAT", FAULT="f16"))
        assert causes_in(run) == {("overflow", "MUL_MAT")} and run.check.faults[0].weights == "blk.0.ffn_down.weight"

    def test_vulkan_on_lavapipe_and_its_remedy(self, conda_prompt, loud):
        run = run_checked(conda_prompt, loud, "more=0", GGML_VK_VISIBLE_DEVICES="0")
        assert causes_in(run) == {("overflow", "MUL_MAT")}
        remedy = dict([run.check.faults[0].remedy.split("=")])
        assert run_checked(conda_prompt, loud, "more=0", GGML_VK_VISIBLE_DEVICES="0", **remedy).check.ok

    def test_values_too_large_for_the_cache_are_traced_to_their_first_node(self, conda_prompt, dense, tmp_path):
        def amplify(tensors):
            tensors["blk.1.attn_norm.weight"][:] *= 1e5

        model = with_changed_tensors(dense, tmp_path / "model.gguf", amplify)
        run = run_checked(conda_prompt, model)
        assert causes_in(run) == {("overflow", "SET_ROWS")}, run.text
        assert "_l1" in run.check.faults[0].node and run.check.faults[0].remedy == "-ctk bf16 -ctv bf16"
        assert run_checked(conda_prompt, model, "cache=30").check.ok


class TestFiles:
    @pytest.mark.parametrize("name", ["blk.1.ffn_norm.weight", "blk.1.attn_k.weight", "token_embd.weight"])
    def test_weights_that_are_not_finite(self, name, conda_prompt, dense, tmp_path):
        def spoil(tensors):
            if tensors[name].ndim == 1:
                tensors[name][7] = np.inf
            else:  # the scale of a q8_0 or q6_k block, in the row of the first token
                row = tensors[name][504 % len(tensors[name])].view(np.float16)
                row[0 if "attn" in name else -1] = np.inf

        run = run_checked(conda_prompt, with_changed_tensors(dense, tmp_path / "model.gguf", spoil))
        assert [(fault.cause, fault.weights) for fault in run.check.faults] == [("file", name)], run.text

    @pytest.mark.parametrize(("start", "end", "is_a_hole"), [(1100, 80_000, True), (10 * 272, 400 * 272, False)])
    def test_zeros_in_the_middle_are_a_hole_unless_they_are_whole_rows(
        self, start, end, is_a_hole, checked, dense, tmp_path
    ):
        def blank(tensors):
            tensors["blk.0.ffn_up.weight"].reshape(-1)[start:end] = 0

        run = checked(with_changed_tensors(dense, tmp_path / "model.gguf", blank))
        expected = [("file", "blk.0.ffn_up.weight")] if is_a_hole else []
        assert [(fault.cause, fault.weights) for fault in run.check.faults] == expected

    def test_an_unfinished_download(self, checked, dense, tmp_path):
        whole = dense.read_bytes()
        (tmp_path / "model.gguf").write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))
        run = checked(tmp_path / "model.gguf")
        assert [fault.cause for fault in run.check.faults] == ["file"] and "unfinished download" in run.text
        advised = shlex.split(re.search(r"repack (verify .*) lists", run.text)[1])
        listed = command(*advised)
        assert listed.code == 1 and "are all zero" in listed.out
        assert command("verify", dense, "--checksums-only").code == 0


class TestReplay:
    @pytest.fixture
    def build(self, prompt):
        return str(prompt)

    @pytest.mark.parametrize("name", ["a bank for one token", "attention without its mask", "a fusion with a product"])
    def test_a_saved_failure_fails_only_where_the_fault_is(
        self, name, checked, experts, device, build, faulty_backend, monkeypatch, tmp_path
    ):
        [fault] = checked(experts, device(**settings_of(name)), save_failure=tmp_path).check.faults
        assert [str(path) for path in tmp_path.iterdir()] == [fault.saved]
        assert (tmp_path / fault.saved).stat().st_size < experts.stat().st_size / 3
        assert repack.replay(fault.saved, runtime=build, device="CPU").ok

        for setting, value in (settings_of(name) | {"LD_PRELOAD": faulty_backend}).items():
            monkeypatch.setenv(setting, value)
        [again] = repack.replay(fault.saved, runtime=build, device="CPU").faults
        assert (again.cause, again.operation, again.node) == (fault.cause, fault.operation, fault.node)

    def test_an_earlier_failure_is_kept(self, checked, experts, device, tmp_path):
        (tmp_path / "failure-1.gguf").write_text("earlier")
        [fault] = checked(experts, device(**settings_of("RoPE")), save_failure=tmp_path).check.faults
        assert fault.saved.endswith("failure-2.gguf") and (tmp_path / "failure-1.gguf").read_text() == "earlier"

    def test_other_files_and_devices_are_refused(self, checked, experts, device, build, tmp_path):
        [fault] = checked(experts, device(**settings_of("RoPE")), save_failure=tmp_path).check.faults
        with pytest.raises(repack.NoDeviceError, match=r"no device RPC0.*CPU"):
            repack.replay(fault.saved, runtime=build)
        saved = (tmp_path / fault.saved).read_bytes()
        (tmp_path / "cut.gguf").write_bytes(saved[:-100])
        middle = len(saved) // 2
        (tmp_path / "flipped.gguf").write_bytes(saved[:middle] + bytes([saved[middle] ^ 1]) + saved[middle + 1 :])
        for other in experts, *(tmp_path / f"{name}.gguf" for name in ("cut", "flipped", "missing")):
            with pytest.raises(repack.InputError, match="--save-failure"):
                repack.replay(other, runtime=build, device="CPU")
