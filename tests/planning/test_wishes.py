"""`convert --runtime`, and what `verify --runtime` says of a container's load."""

import shlex

import pytest

import repack
from support.commands import command
from support.gguf_files import write_gguf
from support.runner import faulty_runtime, repacking_libraries, runtime
from support.tensors import weights

MATRIX, BANK, HEAD = "blk.0.attn_q.weight", "blk.0.ffn_up_exps.weight", "token_embd.weight"
NEVER_REPACKED = {
    "blk.0.attn_k.weight": (17, 64),
    "blk.0.attn_k_b.weight": (2, 16, 64),
    "per_layer_token_embd.weight": (16, 64),
}


@pytest.fixture
def model(tmp_path):
    shapes = {MATRIX: (72, 1088), BANK: (3, 16, 64), HEAD: (32, 64), **NEVER_REPACKED}
    tensors = [weights(name, "q4_0", shape) for name, shape in shapes.items()]
    tensors += [weights(f"blk.1.{kind}.weight", kind, (16, 256)) for kind in ("q2_k", "q4_k", "q6_k", "mxfp4", "f16")]
    return write_gguf(tmp_path / "model.gguf", tensors)


def stock(**faults):
    return faulty_runtime(repacking=True, HIDES_PLANES=1, **faults)


def layouts(result):
    return {tensor.name: tensor.layout for tensor in result.container.tensors}


def loading(container, build):
    return repack.verify(container, runtime=build, tensors=BANK).loading


def test_the_layouts_that_are_learnt_by_example_are_those_that_a_patched_build_names(model):
    learnt = repack.convert(model, runtime=stock(), dry_run=True)
    named = repack.convert(model, runtime=runtime(libraries=repacking_libraries()), dry_run=True)
    assert layouts(learnt) == layouts(named) and not learnt.notes
    assert all(layouts(learnt)[name].startswith("cpu") for name in (MATRIX, BANK, HEAD, "blk.1.q4_k.weight"))
    assert {layouts(learnt)[name] for name in NEVER_REPACKED} == {"raw"}
    kept_twice = [tensor.name for tensor in learnt.container.tensors if len(tensor.planes) == 2]
    assert kept_twice == [HEAD] and "`repack run`" in learnt.read_by


def test_a_build_that_repacks_nothing_gains_nothing_and_says_so(model):
    result = repack.convert(model, runtime=runtime("--no-repack"), dry_run=True)
    assert set(layouts(result).values()) == {"raw"} and "saves no memory there" in result.notes[0]


def test_a_form_that_no_container_holds_stays_raw_and_is_not_called_mapped(model):
    other_form = stock(FLIP_IN_UPLOAD=5, ONLY_TENSOR=MATRIX)
    result = repack.convert(model, runtime=other_form)
    assert layouts(result)[MATRIX] == "raw" and "no container can hold" in result.notes[0]
    found = loading(result.output, other_form)
    assert (found.unmappable_bytes, found.rebuilt_bytes, found.remedy) == (72 * 34 * 18, 0, None)


def test_the_command_that_verify_gives_leaves_nothing_to_rebuild(model):
    build, container = stock(), repack.convert(model).output
    run = command("verify", container, "--runtime", build, "--tensor", BANK)
    assert run.code == 0 and "and rebuilds " in run.out and "rebuilds nothing" not in run.out
    _, *mending = shlex.split(run.out.partition("to mend that: ")[2].splitlines()[0])
    mended = command(*mending, "--json").json["output"]

    found = loading(mended, build)
    assert found.rebuilt_bytes == 0 and found.mapped_bytes == sum(
        one.source_bytes for one in repack.inspect(mended).tensors
    )
    without_repacking = loading(mended, runtime("--no-repack"))
    packed = [one for one in repack.inspect(mended).tensors if one.layout != "raw" and one.name != HEAD]
    assert without_repacking.rebuilt_bytes == sum(one.source_bytes for one in packed)


def test_convert_verifies_with_the_runtime_that_it_asked(tmp_path):
    source = write_gguf(tmp_path / "model.gguf", [weights(MATRIX, "q8_0", (8, 64))])
    run = command("convert", source, "--runtime", faulty_runtime(WRONG_AT_N=2), "--device", "CPU", "--verify")
    assert run.code == 1 and "N=2" in run.out and (tmp_path / "model.rpk.failed").exists()
    assert command("convert", source, "--runtime", runtime(), "--target", "opencl").code == 2
    assert command("convert", source, "--runtime", runtime(), "--device", "CUDA7").code == 4
