"""`verify --runtime`, against llama.cpp's CPU backend: as it is, and with faults planted in it."""

import numpy as np
import pytest

import repack
from repack.formats.types import TYPES
from repack.storage.source import Source
from repack.verification.on_host.weights import is_checkable
from support.agent import agent
from support.commands import command
from support.containers import flip
from support.gguf_files import write_gguf
from support.runner import faulty_runtime, runtime
from support.tensors import like_a_model, weights

MATRIX, BANK = "blk.0.attn_q.weight", "blk.0.ffn_down_exps.weight"


@pytest.fixture
def model(tmp_path):
    tensors = [
        weights("blk.0.attn_norm.weight", "f32", (64,)),
        like_a_model(MATRIX, "q4_0", (16, 64)),
        like_a_model(BANK, "q8_0", (3, 16, 64)),
        like_a_model("blk.1.attn_q.weight", "q4_0", (16, 64)),
    ]
    return write_gguf(tmp_path / "model.gguf", tensors)


def verify(path, runner, *flags):
    return command("verify", path, "--runtime", runner, "--device", "CPU", *flags)


@pytest.mark.parametrize("damage", ["a hole", "a NaN in a norm"])
def test_a_damaged_gguf_fails_and_the_runtime_is_not_blamed(damage, model):
    data, norm = bytearray(model.read_bytes()), Source(model).records[0]
    if damage == "a hole":
        data[-2000:] = bytes(2000)
    else:
        data[norm.source_offset : norm.source_offset + 4] = np.float32("nan").tobytes()
    model.write_bytes(data)
    run = verify(model, runtime())
    assert (run.code, "[health]" in run.out, "The model is damaged" in run.out) == (1, True, True)


@pytest.mark.slow
def test_every_type_passes_on_the_cpu(tmp_path):
    kinds = [name for name, kind in TYPES.items() if is_checkable(kind)]
    make = {False: like_a_model, True: weights}
    tensors = [make[TYPES[kind].is_described](f"blk.0.{kind}.weight", kind, (8, 256)) for kind in kinds]
    report = repack.verify(write_gguf(tmp_path / "types.gguf", tensors), runtime=runtime(), device="CPU")
    assert report.ok, [verdict for verdict in report.tensors if not verdict.ok]
    assert {"f16", "bf16", "q4_k", "iq1_m"} <= {verdict.name.split(".")[2] for verdict in report.tensors}
    assert all("does not know" in tensor.reason for tensor in report.not_checked)  # an older llama.cpp


def test_a_pass_is_a_few_lines_that_say_what_ran_and_what_did_not(model):
    run = verify(model, runtime())
    device, verdict, calls, caveats = run.out.splitlines()
    assert run.code == 0 and not run.err and "CPU backend of ggml" in device
    assert "98.7% of the weights are multiplied right by CPU. The rest are vectors" in verdict
    assert "met N=1, 32, and the first of each kind" in calls and "to 513" in calls
    assert "attention and the runtime's other operations were not" in caveats and "No GPU" in caveats

    narrowed = verify(model, runtime(), "--tokens", "3,700").out
    assert "met N=3, and the first of each kind met N=3, 700." in narrowed


def test_every_tensor_that_was_multiplied_passes_in_junit(model, tmp_path):
    assert verify(model, runtime(), "--junit", tmp_path / "junit.xml").code == 0
    assert 'skipped="1"' in (tmp_path / "junit.xml").read_text()  # the vector


def test_a_container_gives_its_source_s_weights_and_damage_is_not_blamed_on_the_runtime(model):
    result = repack.convert(model)
    report = repack.verify(result.output, runtime=runtime(), device="CPU", expect=result.container.id, source=model)
    assert report.ok and report.weights_checked == 5 * 16 * 64 and "bytes" in report.checks

    flip(result.output, next(tensor for tensor in result.container.tensors if tensor.name == MATRIX).planes[0].offset)
    run = verify(result.output, runtime())
    assert run.code == 1 and "The container is damaged" in run.out


@pytest.mark.parametrize("options", [(), ("--no-repack",)], ids=["repacking", "plain"])
@pytest.mark.parametrize(
    ("tensor", "byte", "where"),
    [(MATRIX, (13 * 2 + 1) * 18 + 2 + 5, (0, 13, 37)), (BANK, ((2 * 16 + 7) * 2) * 34 + 2 + 31, (2, 7, 31))],
)
def test_a_code_changed_in_the_upload_is_found_and_placed(tensor, byte, where, options, model):
    run = verify(model, faulty_runtime(*options, FLIP_IN_UPLOAD=byte), "--tensor", tensor, "--json")
    failure = run.json["tensors"][0]["failures"][0]
    assert run.code == 1 and failure["check"] == "weights"
    assert (failure["expert"], failure["row"], failure["column"]) == where
    assert not options or run.json["tensors"][0]["buffer_type"] == "CPU"


@pytest.mark.parametrize(("fault", "words"), [("CRASH_AT_N", "a planted crash"), ("HANG_AT_N", "silent")])
@pytest.mark.slow
def test_a_crash_or_a_hang_is_exit_6_with_the_tensor_its_type_and_n(fault, words, model):
    run = verify(model, faulty_runtime(**{fault: 5}), "--timeout", 60 if fault == "CRASH_AT_N" else 5)
    assert run.code == 6 and words in run.err
    assert f"multiplying N=5 by tensor '{MATRIX}' (q4_0)" in run.err


def test_a_declined_tensor_is_not_checked_and_never_counts_as_passed(model):
    declining = faulty_runtime(DECLINE_TYPE="q8_0")
    report = repack.verify(model, runtime=declining, device="CPU")
    assert report.ok and report.weights_checked == 2 * 16 * 64
    assert BANK not in [verdict.name for verdict in report.tensors]
    assert repack.Unchecked(BANK, "the backend declines this product of q8_0") in report.not_checked

    assert "39.5% of the weights were proved" in verify(model, declining, "--min-coverage", 90).out
    assert verify(model, declining, "--min-coverage", 90).code == 1
    assert verify(model, declining, "--tensor", BANK).code == 4


def test_a_declined_batch_size_is_a_warning(model):
    run = verify(model, faulty_runtime(DECLINE_AT_N=9), "--tensor", MATRIX)
    assert run.code == 0 and "was not checked at N=9, which the backend declines" in run.err


def test_quick_checks_one_tensor_of_each_kind(model):
    report = repack.verify(model, runtime=runtime(), device="CPU", quick=True)
    assert report.ok and len(report.tensors) == 2 and len(report.left_out) == 1


def test_wrong_devices_commands_and_flags_are_explained(model):
    for run, code, words in [
        (verify(model, runtime(), "--require-gpu"), 4, "is no GPU"),
        (command("verify", model, "--runtime", runtime(), "--device", "CUDA7"), 4, "no device 'CUDA7'; it has"),
        (verify(model, "./no-such-runner"), 4, "cannot start"),
        (verify(model, agent()), 4, "--via"),
        (command("devices", "--via", faulty_runtime()), 4, "--runtime"),
        (verify(model, runtime(), "--portable"), 2, "do not go together"),
        (verify(model, runtime(), "--expect", "0" * 32), 2, "is a plain GGUF"),
        (verify(model, runtime(), "--tokens", "0"), 2, "batch sizes from 1"),
        (command("verify", model, "--tokens", "1"), 2, "only for use with --runtime"),
        (command("verify", model), 3, "--runtime"),
    ]:
        assert run.code == code and words in run.err, run


def taking_planes(**faults):
    return faulty_runtime("--no-repack", TAKES_PLANES=1, **faults)


def test_planes_go_as_they_lie_only_where_the_backend_wants_their_layout(model):
    container = repack.convert(model, layouts={"*": "soa"}).output
    run = verify(container, taking_planes())
    assert run.code == 0 and "the backend took 1 tensor as stored, and 2 as GGUF blocks" in run.out, run
    assert "as stored" not in verify(container, runtime()).out

    other = repack.convert(model, layouts={"*": "moe"}, force=True).output
    run = verify(other, taking_planes(REFUSES_PLANES=1))
    assert run.code == 0 and "as stored" not in run.out, run


def test_a_byte_of_a_plane_that_changes_on_its_way_is_placed(model):
    container = repack.convert(model, layouts={"*": "soa"}).output
    runner = taking_planes(FLIP_IN_PLANE=(2 * 16 + 5) * 64 + 41)
    (verdict,) = repack.verify(container, runtime=runner, device="CPU", tensors=BANK).tensors
    assert verdict.took_planes
    assert {(failure.expert, failure.row, failure.column) for failure in verdict.failures} == {(2, 5, 41)}


def test_a_backend_that_refuses_the_planes_it_asked_for_is_a_driver_s_failure(model):
    run = verify(repack.convert(model, layouts={"*": "soa"}).output, taking_planes(REFUSES_PLANES=1))
    assert run.code == 6 and "refuses the planes" in run.err and BANK in run.err, run
