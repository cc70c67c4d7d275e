"""An unpatched llama.cpp, with the library of `repack run`. What it makes of the GGUF without that is the judge."""

import shlex
import subprocess
import sys

import gguf
import numpy as np
import pytest

import repack
from repack.planning.targets import TARGETS
from support.commands import cli
from support.gguf_files import STRING, entry, write_gguf
from support.llama_loader import (
    LOAD_MODES,
    LOGITS_SOURCE,
    assert_refused,
    assert_same_logits,
    assert_telling_logits,
    environment_with,
    link_with_unpatched_llama,
    preloading,
    run_logits,
)
from support.rpc import rpc_server
from support.steps import STEPS_SOURCE, run_steps
from support.tensors import Weights
from support.thoroughness import usually
from support.tiny_models import Tiny, write_model


def laid_out(path):
    return [tensor for tensor in repack.inspect(path).tensors if tensor.layout != "raw"]


@pytest.fixture(scope="module")
def unaided(link_stock, source, tmp_path_factory):
    run = run_logits([link_stock(LOGITS_SOURCE)], source, tmp_path_factory.mktemp("unaided") / "logits.bin")
    assert_telling_logits(run)
    return run


@pytest.fixture
def steps(link_stock, tmp_path):
    """Runs steps.c, with the library unless it is told not to."""
    program = link_stock(STEPS_SOURCE, "-DWITH_1_0", "-lllama", "-lggml", "-lggml-base")

    def run(*steps, preload=True):
        return run_steps([program], tmp_path / "logits.bin", *steps, **(preloading() if preload else {}))

    return run


@pytest.fixture(scope="module")
def small_source(tmp_path_factory):
    """It has a vocabulary, and types that every version knows."""
    return write_model(tmp_path_factory.mktemp("small") / "small.gguf", Tiny("granitemoe", "smollm"))


@pytest.fixture(scope="module")
def small(small_source):
    return repack.convert(small_source).output


def test_without_the_library_a_container_is_refused(link_stock, planned, tmp_path):
    assert_refused(run_logits([link_stock(LOGITS_SOURCE)], planned, tmp_path / "logits.bin"))


def test_a_gguf_is_left_alone(preloaded, source, unaided):
    run = preloaded(source, REPACK_REQUIRE_MAPPED="1")
    assert_same_logits(run, unaided)
    assert run.repacked == unaided.repacked and not run.said


@pytest.mark.parametrize("target", usually(["opencl", "llama.cpp-avx2", "llama.cpp-dotprod"], of=TARGETS))
def test_every_target_gives_the_logits_of_the_gguf_by_the_routes_of_the_patch(
    target, preloaded, llama, source, unaided, tmp_path
):
    container = repack.convert(source, tmp_path / "model.rpk", target=target).output
    run = preloaded(container)
    assert_same_logits(run, unaided)
    assert run.routes[1:] == llama(container).routes[1:]


def test_a_container_for_this_build_is_used_where_it_lies_without_a_word(preloaded, unaided, planned):
    run = preloaded(planned)
    assert_same_logits(run, unaided)
    assert not run.said and not run.repacked
    interleaved_bytes = sum(tensor.source_bytes for tensor in laid_out(planned))
    assert unaided.figures["anonymous_bytes"] - run.figures["anonymous_bytes"] > 0.6 * interleaved_bytes


@pytest.mark.parametrize("options", [*LOAD_MODES, "-c", "-c -l none"])
def test_every_way_to_load_gives_the_same_logits(options, preloaded, unaided, mixed):
    assert_same_logits(preloaded(mixed, *options.split()), unaided)


def test_one_line_counts_what_is_rebuilt_and_its_command_mends_that(preloaded, source, unaided, tmp_path):
    container = repack.convert(source, tmp_path / "it's a model.rpk", target="opencl-full").output
    (line,) = preloaded(container).said
    embedding, *others = laid_out(container)  # which is loaded twice, since it is the head too
    megabytes = (2 * embedding.source_bytes + sum(tensor.source_bytes for tensor in others)) / 1e6
    assert f"rebuilding {len(others) + 2} tensors" in line and f"{megabytes:.0f} MB of memory" in line

    assert cli(*shlex.split(line.partition(": repack ")[2]), cwd=tmp_path).code == 0
    mended = preloaded(tmp_path / "NEW.rpk", REPACK_REQUIRE_MAPPED="1")
    assert_same_logits(mended, unaided)


def test_a_run_that_uses_no_layout_is_told_to_take_the_gguf(preloaded, source, planned):
    run = preloaded(planned, "-n")
    assert_same_logits(run, preloaded(source, "-n"))
    (line,) = run.said
    assert "saves it nothing" in line and "repack restore" in line


def test_the_plan_is_the_one_that_the_patch_writes(preloaded, source, plan, tmp_path):
    preloaded(source, plan=tmp_path / "plan.json")
    assert (tmp_path / "plan.json").read_text() == plan.read_text()


def test_the_library_stands_aside_for_the_patch(llama, stock, planned):
    run = llama(planned, **preloading())
    assert_same_logits(run, stock)
    assert run.count("taking N") == len(laid_out(planned))


def test_two_models_run_side_by_side_and_after_each_other(steps, source, planned, small_source, small):
    def story(first, second):
        loads = [f"vocab={second}", "free", f"cancel={first}", f"load={first}", f"load={second}", f"stream={first}"]
        return *loads, "run=0", "run=1", "run=2", "free", "run=0", "free", "free", f"load={first}", "run=0"

    assert_same_logits(steps(*story(planned, small)), steps(*story(source, small_source), preload=False))


@pytest.mark.parametrize("story", [["load={}", "free"], ["cancel={}"], ["vocab={}", "free"]], ids=" ".join)
def test_a_model_that_is_gone_leaves_no_mapping(story, steps, planned):
    assert "planned.rpk" in steps(f"load={planned}", "maps").figures["printed"]
    printed = steps(*(step.format(planned) for step in story), "maps").figures["printed"]
    assert "libllama" in printed and "planned.rpk" not in printed


def write_adapter(path):
    rng = np.random.default_rng(0)
    shapes = {"blk.0.attn_q.weight.lora_a": (32, 256), "blk.0.attn_q.weight.lora_b": (256, 32)}
    tensors = [Weights(name, "f32", shape, rng.normal(0, 0.1, shape).astype("f4")) for name, shape in shapes.items()]
    keys = {"general.architecture": "llama", "general.type": "adapter", "adapter.type": "lora"}
    entries = [entry(key, STRING, value) for key, value in keys.items()]
    return write_gguf(path, tensors, [*entries, entry("adapter.lora.alpha", gguf.GGUFValueType.FLOAT32, 32.0)])


def test_an_adapter_works_on_a_container_and_cannot_be_one(steps, source, planned, tmp_path):
    adapter = write_adapter(tmp_path / "adapter.gguf")
    adapted = steps(f"load={source}", f"lora={adapter}", "run=0", preload=False)
    differs = adapted.logits != steps(f"load={source}", "run=0", preload=False).logits
    assert differs
    assert_same_logits(steps(f"load={planned}", f"lora={adapter}", "run=0"), adapted)
    assert_refused(steps(f"load={planned}", f"lora={repack.convert(adapter).output}"), "can only be run as a model")


def test_a_device_with_memory_of_its_own_gets_the_blocks(steps, source, mixed):
    with rpc_server() as endpoint:
        run = steps(f"rpc={endpoint}", f"load={mixed}", "run=0")
        assert_same_logits(run, steps(f"rpc={endpoint}", f"load={source}", "run=0", preload=False))
    assert "for the device" in run.said[0]


def test_another_version_of_llama_cpp_runs_a_container(small_source, small, tmp_path):
    program = link_with_unpatched_llama(STEPS_SOURCE, tmp_path)
    expected = run_steps([program], tmp_path / "logits.bin", f"load={small_source}", "run=0")
    assert_telling_logits(expected)
    assert_same_logits(
        run_steps([program], tmp_path / "logits.bin", f"load={small}", "run=0", **preloading()), expected
    )


_THROUGH_CTYPES = """
import ctypes, sys
for library, out in zip(sys.argv[2::2], sys.argv[3::2]):
    words = [ctypes.create_string_buffer(word.encode()) for word in ("steps", out, "load=" + sys.argv[1], "run=0")]
    assert ctypes.CDLL(library).main(4, (ctypes.c_void_p * 4)(*map(ctypes.addressof, words))) == 0
"""


def test_python_may_load_two_versions_outside_the_global_scope(link_stock, small_source, small, tmp_path):
    """As llama-cpp-python and another package with a ggml of its own do."""
    flags = ("-shared", "-fPIC", "-lllama", "-lggml")
    libraries = [link_stock(STEPS_SOURCE, *flags), link_with_unpatched_llama(STEPS_SOURCE, tmp_path, *flags)]

    def logits(model, variables):
        outs = [tmp_path / "first.bin", tmp_path / "second.bin"]
        pairs = [word for pair in zip(libraries, outs, strict=True) for word in pair]
        subprocess.run(
            [sys.executable, "-c", _THROUGH_CTYPES, model, *pairs], env=environment_with(variables), check=True
        )
        return [out.read_bytes() for out in outs]

    is_same = logits(small, preloading()) == logits(small_source, {})
    assert is_same
