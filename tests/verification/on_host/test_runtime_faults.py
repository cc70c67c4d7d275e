"""What `verify --runtime` makes of failures: one report for each cause, a remedy, and a file for a bug report."""

import re
import shlex

import pytest

import repack
from repack.verification.on_host import checker
from repack.verification.on_host.extent import find_extent
from repack.verification.on_host.faults import pattern_for
from support import small_models
from support.commands import command
from support.gguf_files import write_gguf
from support.runner import faulty_runtime
from support.tensors import like_a_model


@pytest.fixture
def model(tmp_path):
    kinds = {"attn_q": "q5_0", "attn_k": "q5_0", "attn_v": "q8_0"}
    tensors = [like_a_model(f"blk.{i}.{role}.weight", kind, (16, 64)) for i in range(2) for role, kind in kinds.items()]
    return write_gguf(tmp_path / "model.gguf", tensors)


def verify(path, build, *flags):
    return command("verify", path, "--runtime", build, "--device", "CPU", "--tokens", "1,4,32", *flags)


def test_one_faulty_kernel_is_one_report_that_names_its_type(model):
    run = verify(model, faulty_runtime(COMPUTES_NOTHING=1, ONLY_TYPE="q5_0"))
    assert run.code == 1 and run.out.count("MUL_MAT of q5_0") == 1 and len(run.out.splitlines()) <= 8
    assert "4 tensors" in run.out and "wrong only for q5_0" in run.out and "of the weights are wrong" in run.out


def test_types_that_fail_alike_share_a_report_and_those_that_do_not_have_their_own(model):
    (fault,) = repack.verify(model, runtime=faulty_runtime(WRONG_AT_N=4), tokens=[1, 4]).faults
    assert (fault.types, len(fault.tensors)) == (("q5_0", "q8_0"), 6)
    faults = repack.verify(model, runtime=faulty_runtime(FLIP_IN_UPLOAD=30), tokens=[1, 4]).faults
    assert [fault.types for fault in faults] == [("q5_0",), ("q8_0",)]  # that byte is another column in each


def test_a_race_that_hides_when_one_type_is_read_back_is_still_one_report(model, monkeypatch):
    def hides_in_q5_0(box, design, sighting):
        return repack.Extent(0.0, "gone") if design.weights.kind.name == "q5_0" else find_extent(box, design, sighting)

    monkeypatch.setattr(checker, "find_extent", hides_in_q5_0)
    (fault,) = repack.verify(model, runtime=faulty_runtime(WRONG_AT_N=4), tokens=[1, 4]).faults
    assert fault.types == ("q5_0", "q8_0") and "the last row" in fault.example.extent.description


def test_a_smaller_batch_is_not_advised_where_that_is_wrong_too(tmp_path):
    model = small_models.write_tensors(tmp_path / "model.gguf", {"blk.0.attn_q": (32, 64)})
    faults = repack.verify(model, runtime=faulty_runtime("--no-repack", COMPUTES_NOTHING=1), tokens=[1, 32]).faults
    assert [(fault.backend, "-ub" in fault.remedy) for fault in faults] == [("CPU", False), ("BLAS", False)]


def test_the_override_covers_the_tensors_that_did_not_meet_the_faulty_batch_size(model):
    (fault,) = verify(model, faulty_runtime(ACTS_AS_A_GPU=1, WRONG_AT_N=4, ONLY_TYPE="q5_0"), "--json").json["faults"]
    assert (len(fault["tensors"]), len(fault["suspects"]), fault["right_batches"]) == (2, 2, [1, 32])
    flag, override = shlex.split(fault["remedy"])[-2:]
    pattern, _, buffer_type = override.rpartition("=")
    moved = {tensor.name for tensor in repack.inspect(model).tensors if re.search(pattern, tensor.name)}
    assert (flag, buffer_type) == ("-ot", "CPU") and moved == {*fault["tensors"], *fault["suspects"]}


@pytest.mark.parametrize("chosen", [[0], [0, 1, 2], [1, 3, 4], [2, 5, 6], [6]])
def test_a_pattern_matches_the_chosen_tensors_and_no_others(chosen):
    names = [f"blk.{layer}.{role}.weight" for role in ("ffn_up", "ffn_up_exps") for layer in (1, 10, 11)]
    names += ["output.weight", "blk.1.attn_output.weight"]
    pattern = pattern_for([names[index] for index in chosen], names)
    assert [index for index, name in enumerate(names) if re.search(pattern, name)] == chosen and "," not in pattern


def replay(saved, monkeypatch):
    monkeypatch.chdir(saved.parent)
    return command(*shlex.split(saved.with_suffix(".txt").read_text().splitlines()[0])[1:])


def test_the_saved_tensor_keeps_only_what_its_fault_needs(tmp_path, monkeypatch):
    model = small_models.write_tensors(
        tmp_path / "model.gguf", {"blk.3.ffn_up_exps": (6, 37, 256)}, expert_used_count=4
    )
    report = repack.verify(model, runtime=faulty_runtime(STRAY_ROWS=1), tokens=[1, 2], save_failure=tmp_path / "new")
    saved = report.faults[0].saved
    assert [tensor.shape for tensor in repack.inspect(saved).tensors] == [(2, 1, 32)]
    again = replay(saved, monkeypatch)
    assert again.code == 1 and "MUL_MAT_ID of q4_0" in again.out


def test_a_saved_tensor_is_still_called_as_its_model_calls_it(tmp_path, monkeypatch):
    model, build = small_models.lightning_attention(tmp_path / "model.gguf"), faulty_runtime(FIRST_SEQUENCE=1)
    report = repack.verify(model, runtime=build, tensors="*gate*", tokens=2, save_failure=tmp_path)
    assert "four axes" in replay(report.faults[0].saved, monkeypatch).out


def test_a_crash_is_saved_too_and_a_pass_saves_nothing(tmp_path, monkeypatch):
    model = small_models.write_tensors(tmp_path / "model.gguf", {"blk.0.attn_q": (2, 32)})
    assert verify(model, faulty_runtime(), "--save-failure", tmp_path / "saved").code == 0
    assert not (tmp_path / "saved").exists()
    run = verify(model, faulty_runtime(ACTS_AS_A_GPU=1, CRASH_AT_N=4), "--save-failure", tmp_path / "saved")
    (saved,) = (tmp_path / "saved").glob("*.gguf")
    assert run.code == 6 and str(saved) in run.err and "-ot" in run.err and "\\n" not in run.err
    assert replay(saved, monkeypatch).code == 6


def test_a_folder_that_cannot_be_written_does_not_cost_the_report(model):
    run = verify(model, faulty_runtime(WRONG_AT_N=4, ONLY_TYPE="q8_0"), "--save-failure", model)
    assert run.code == 1 and "MUL_MAT of q8_0" in run.out and "was not saved" in run.err
