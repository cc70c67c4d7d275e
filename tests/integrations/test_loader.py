"""llama.cpp with the patch, on this machine's CPU. What it makes of the GGUF judges what it makes of each container."""

import os
import re
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
import zstandard

import repack
from repack.formats.container.versions import ALIGNMENT
from repack.formats.gguf.header import align
from repack.formats.layouts import FAMILIES
from repack.planning.targets import TARGETS
from repack.storage.source import Source
from support.c_library import plane_of, resealed
from support.containers import flip
from support.llama_loader import LOAD_MODES, SKIP_CHECKS, assert_refused, assert_same_logits, link_with_llama
from support.thoroughness import usually


def laid_out(path):
    return [tensor for tensor in repack.inspect(path).tensors if tensor.layout != "raw"]


def keeps_raw(tensor):
    return tensor.planes[0].name == "raw"


@pytest.mark.parametrize(
    "target", usually(["opencl", "opencl-full", "llama.cpp-avx2", "llama.cpp-dotprod"], of=TARGETS)
)
def test_every_target_gives_the_logits_of_the_gguf(target, llama, source, stock, planned, tmp_path):
    container = repack.convert(source, tmp_path / "model.rpk", target=target).output
    run = llama(container)
    assert_same_logits(run, stock)

    wanted = {tensor.name: tensor.layout for tensor in laid_out(planned)}
    as_stored = [tensor for tensor in laid_out(container) if tensor.layout == wanted.get(tensor.name)]
    rebuilt = [tensor for tensor in laid_out(container) if tensor not in as_stored and not keeps_raw(tensor)]
    # The embedding is loaded a second time as the head, where the backend has a layout for that.
    twice = any(tensor.name == "token_embd.weight" for tensor in rebuilt)
    assert run.routes[:2] == (len(as_stored), len(rebuilt) + twice)
    assert ("REPACK_WRITE_PLAN" in run.log) == any(run.routes[1:])


@pytest.mark.parametrize("family", usually(["noshuffle", "cpu8x4"], of=FAMILIES))
def test_every_family_gives_the_logits_of_the_gguf(family, either, source, stock, tmp_path):
    container = repack.convert(source, tmp_path / "model.rpk", layouts={"*": family}).output
    assert_same_logits(either(container), stock)


def test_the_plan_has_the_layouts_that_ggml_says_it_makes(stock, planned):
    assert stock.repacked, "this processor has neither AVX2 nor Arm's dot product"
    assert {tensor.name: tensor.layout for tensor in laid_out(planned)} == stock.repacked
    assert [tensor.name for tensor in laid_out(planned) if keeps_raw(tensor)] == ["token_embd.weight"]


def test_a_planned_container_is_used_where_it_lies(llama, stock, planned):
    run = llama(planned)
    assert_same_logits(run, stock)
    assert run.routes == (len(laid_out(planned)), 0, 0)
    assert "repack tensor" not in run.log
    interleaved_bytes = sum(tensor.source_bytes for tensor in laid_out(planned))
    assert stock.figures["anonymous_bytes"] - run.figures["anonymous_bytes"] > 0.6 * interleaved_bytes


@pytest.mark.parametrize("options", [*LOAD_MODES, "-c", "-c -l none"])
def test_every_way_to_load_gives_the_same_logits(options, llama, stock, mixed):
    run = llama(mixed, *options.split())
    assert_same_logits(run, stock)
    assert all(run.routes[:2])


def test_one_tensor_is_counted_in_the_singular(either, source, plan, tmp_path):
    container = repack.convert(source, tmp_path / "m.rpk", plan=plan, layouts={"blk.0.attn_q.weight": "soa"}).output
    assert "rebuilding 1 tensor " in either(container).log


@pytest.mark.parametrize(
    ("layouts", "options", "cause"),
    [
        ({"blk.0.attn_q.weight": "soa"}, [], "rebuilding 1 tensor "),
        ({"blk.0.attn_q.weight": "raw"}, [], "the backend converts 1 tensor "),
        ({}, ["-l", "none"], "Choose a load mode with mmap"),
    ],
    ids=["rebuilt", "converted", "copied"],
)
def test_weights_that_are_required_to_be_mapped_and_are_not_stop_the_load(
    layouts, options, cause, either, source, plan, tmp_path
):
    container = repack.convert(source, tmp_path / "model.rpk", plan=plan, layouts=layouts).output
    assert_refused(either(container, *options, REPACK_REQUIRE_MAPPED="1"), "model.rpk is refused", cause)


def test_weights_that_are_mapped_meet_that_requirement(either, stock, planned):
    assert_same_logits(either(planned, REPACK_REQUIRE_MAPPED="1"), stock)


def test_without_repacking_the_interleaved_tensors_are_rebuilt(llama, source, planned):
    run = llama(planned, "-n")
    assert_same_logits(run, llama(source, "-n"))
    assert run.routes == (0, len(laid_out(planned)) - 1, 0)  # the embedding is stored raw too


@pytest.mark.parametrize("plane", ["w", "q"], ids=["mapped", "rebuilt"])
def test_a_changed_plane_that_is_not_checked_changes_the_logits(plane, either, source, stock, plan, tmp_path):
    name = "blk.0.attn_q.weight"
    layouts = {name: "soa"} if plane == "q" else {}
    container = repack.convert(source, tmp_path / "model.rpk", plan=plan, layouts=layouts).output
    start = plane_of(container, name, plane).offset
    for offset in range(start + 480, start + 544):  # the rounding of activations can hide a change to one weight
        flip(container, offset, bit=2)
    run = either(container, **SKIP_CHECKS)
    differs = run.logits != stock.logits
    assert run.logits and differs
    assert "not checked for damage" in run.log


@pytest.mark.parametrize(
    ("kind", "family", "plane"),
    [("q4_0", None, "w"), ("q4_0", "soa", "d"), ("q5_0", None, "raw")],
    ids=["mapped planes", "rebuilt", "mapped source"],
)
@pytest.mark.parametrize("mode", ["mmap", "none"])
def test_check_tensors_covers_every_route(kind, family, plane, mode, either, source, plan, tmp_path):
    """The NaN is the source's own, so the digests hold."""
    tensors = repack.inspect(source).tensors
    name = next(tensor.name for tensor in tensors if tensor.type == kind and tensor.name.startswith("blk."))
    layouts = {name: family} if family else {}
    spoiled = tmp_path / "model.gguf"
    spoiled.write_bytes(source.read_bytes())
    with spoiled.open("r+b") as file:
        file.seek(next(record.source_offset for record in Source(source).records if record.name == name))
        file.write(np.float16("nan").tobytes())
    container = repack.convert(spoiled, plan=plan, layouts=layouts, allow_damaged=True).output
    assert plane_of(container, name, plane)
    assert_refused(either(container, "-c", "-l", mode), f"tensor '{name}' has invalid data")


def test_only_what_is_used_from_the_mapping_is_prefetched(llama, source, plan, tmp_path, monkeypatch):
    layouts = {"blk.0.*": "soa"}  # these are read once, and rebuilt
    container = repack.convert(source, tmp_path / "model.rpk", plan=plan, layouts=layouts).output
    logger = tmp_path / "log_prefetch.so"
    subprocess.run(["cc", "-shared", "-fPIC", Path(__file__).with_name("log_prefetch.c"), "-o", logger], check=True)
    monkeypatch.setenv("LD_PRELOAD", str(logger))
    prefetched = sum(map(int, re.findall(r"prefetching (\d+) bytes", llama(container).log)))

    mapped = [tensor for tensor in repack.inspect(container).tensors if not tensor.layout.startswith("soa")]
    assert prefetched == sum(align(plane.nbytes, ALIGNMENT) for tensor in mapped for plane in tensor.planes)


@pytest.mark.parametrize("variables", [{}, SKIP_CHECKS], ids=["checked", "unchecked"])
def test_what_is_mapped_has_been_read_when_the_load_ends(variables, planned, tmp_path):
    """Advice to read ahead is not enough, since Linux follows it for a few megabytes only."""
    program = link_with_llama(Path(__file__).with_name("load_each.c"), tmp_path)
    mappings = subprocess.run([program, planned], env=os.environ | variables, capture_output=True, check=True).stdout
    resident_kib = re.findall(rb"planned\.rpk\n.*?^Rss: +(\d+)", mappings, re.MULTILINE | re.DOTALL)
    used_bytes = sum(plane.nbytes for tensor in repack.inspect(planned).tensors for plane in tensor.planes)
    assert sum(map(int, resident_kib)) * 1024 >= used_bytes


def version_entry(version):
    return b"repack.format_version" + struct.pack("<II", 4, version)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (version_entry(2), version_entry(9), "newer container format version 9"),
        (b".q4_0", b".q9_0", "unknown layout"),
        (b"token_embd.weight:w", b"token_embd.weight:x", "'token_embd.weight' lacks the plane w"),
    ],
    ids=["version", "layout", "plane"],
)
def test_a_malformed_container_is_refused_with_its_cause(old, new, cause, either, planned, tmp_path):
    (tmp_path / "bad.rpk").write_bytes(resealed(planned.read_bytes().replace(old, new, 1)))
    assert_refused(either(tmp_path / "bad.rpk"), cause)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (zstandard.compress, "is compressed; decompress it with zstd -d"),
        (lambda data: data[: len(data) // 2], "is truncated"),
        (lambda data: data[:-8], "is truncated: 8 bytes are missing"),
    ],
    ids=["compressed", "half", "padding"],
)
def test_a_container_that_is_not_all_there_is_refused_with_its_cause(spoil, cause, either, planned, tmp_path):
    (tmp_path / "bad.rpk").write_bytes(spoil(planned.read_bytes()))
    run = either(tmp_path / "bad.rpk")
    assert run.logits is None and cause in run.log
