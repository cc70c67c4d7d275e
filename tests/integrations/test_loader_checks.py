"""Patched or preloaded, llama.cpp never runs damage, and says what happened to a file that it refuses."""

import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest

import repack
from support import c_library
from support.c_library import new_metadata, plane_of, set_metadata
from support.containers import flip
from support.gguf_files import STRING, U32, entry, write_gguf
from support.llama_loader import (
    LOAD_MODES,
    SKIP_CHECKS,
    assert_refused,
    assert_same_logits,
    link_with_llama,
    link_with_unpatched_llama,
)
from support.tensors import Weights
from support.tiny_models import Tiny, write_model

QUANTIZE = Path(__file__).with_name("quantize.c")
EPSILON = "llama.attention.layer_norm_rms_epsilon"
LAZY_TABLE = "per_layer_token_embd.weight"
# A tensor and a plane of the container `mixed` for each way in which bytes reach llama.cpp.
ROUTES = {
    "the backend's planes": ("token_embd.weight", "w"),
    "the raw copy beside them": ("token_embd.weight", "raw"),
    "rebuilt": ("blk.0.attn_q.weight", "d"),
    "raw": ("output_norm.weight", "raw"),
}


@pytest.fixture(scope="module")
def common_source(tmp_path_factory):
    """A model whose types are old enough for every tool to know them."""
    return write_model(tmp_path_factory.mktemp("common") / "model.gguf", Tiny("llama", "smollm"))


@pytest.fixture(scope="module")
def common(common_source):
    return repack.convert(common_source, layouts={"blk.*.attn_?.weight": "soa", "blk.*.ffn_*": "raw"}).output


def copy_of(path, folder):
    return Path(shutil.copy(path, folder))


def with_flipped_bit(container, name, plane, folder):
    copy = copy_of(container, folder)
    place = plane_of(copy, name, plane)
    flip(copy, place.offset + place.nbytes - 1)
    return copy


@pytest.mark.parametrize("mode", LOAD_MODES)
@pytest.mark.parametrize("route", ROUTES)
def test_a_flipped_bit_stops_the_load(route, mode, either, mixed, tmp_path):
    name, plane = ROUTES[route]
    run = either(with_flipped_bit(mixed, name, plane, tmp_path), *mode.split())
    assert_refused(run, f"mixed.rpk is damaged: tensor '{name}'", f"plane {plane}")


@pytest.mark.parametrize("mode", ["mmap", "none"])
def test_a_raw_tensor_is_checked_before_the_backend_converts_it(mode, either, source, plan, tmp_path):
    name = next(t.name for t in repack.inspect(source).tensors if t.type == "q4_0" and t.name.startswith("blk."))
    container = repack.convert(source, tmp_path / "model.rpk", plan=plan, layouts={name: "raw"}).output
    assert either(container, "-l", mode).routes[2] == 1
    flip(container, plane_of(container, name, "raw").offset)
    assert_refused(either(container, "-l", mode), f"is damaged: tensor '{name}'")


def test_every_piece_of_a_mapped_tensor_is_checked(either, tmp_path):
    container = repack.convert(write_lazy_model(tmp_path / "model.gguf"), layouts={"*": "raw"}).output
    assert plane_of(container, LAZY_TABLE, "raw").nbytes > 4 << 20
    (tmp_path / "bad").mkdir()
    assert_refused(either(with_flipped_bit(container, LAZY_TABLE, "raw", tmp_path / "bad")), f"tensor '{LAZY_TABLE}'")


def write_lazy_model(path):
    """A tiny Gemma 4, whose table of embeddings for each layer llama.cpp can read lazily."""
    width, layers, vocabulary = 64, 2, 9000
    counts = {"vocab_size": vocabulary, "context_length": 256, "block_count": layers, "attention.head_count": 1}
    widths = ["embedding_length", "embedding_length_per_layer_input", "feed_forward_length", "attention.sliding_window"]
    counts |= dict.fromkeys([*widths, "attention.key_length_swa", "attention.value_length_swa"], width)
    entries = [
        entry("general.architecture", STRING, "gemma4"),
        entry("tokenizer.ggml.model", STRING, "none"),
        entry("gemma4.attention.layer_norm_rms_epsilon", gguf.GGUFValueType.FLOAT32, 1e-5),
        entry("gemma4.attention.sliding_window_pattern", gguf.GGUFValueType.BOOL, [True, False]),
        *(entry(f"gemma4.{key}", U32, count) for key, count in counts.items()),
    ]
    shapes = {
        "token_embd": (vocabulary, width),
        "per_layer_token_embd": (vocabulary, layers * width),
        "per_layer_model_proj": (layers * width, width),
        "per_layer_proj_norm": (width,),
        "output_norm": (width,),
        "rope_freqs": (width // 2,),
    }
    norms = "attn attn_q attn_k post_attention ffn post_ffw post"
    matrices = "attn_q attn_k attn_v attn_output ffn_gate ffn_up ffn_down inp_gate proj"
    for layer in range(layers):
        shapes |= {f"blk.{layer}.{name}_norm": (width,) for name in norms.split()}
        shapes |= {f"blk.{layer}.{name}": (width, width) for name in matrices.split()}
    rng = np.random.default_rng(0)
    tensors = [Weights(f"{name}.weight", "f32", shape, rng.random(shape, np.float32)) for name, shape in shapes.items()]
    return write_gguf(path, tensors, entries)


@pytest.mark.parametrize("mode", ["mmap", "none", "dio"])
def test_a_lazily_read_tensor_is_checked(mode, either, tmp_path):
    source = write_lazy_model(tmp_path / "model.gguf")
    container = repack.convert(source, layouts={"*": "raw"}).output
    run = either(container, "-z", "-l", mode)
    assert "lazy read enabled" in run.log
    assert_same_logits(run, either(source, "-z", "-l", mode))

    flip(container, plane_of(container, LAZY_TABLE, "raw").offset)
    assert_refused(either(container, "-z", "-l", mode), f"is damaged: tensor '{LAZY_TABLE}'")


@pytest.mark.parametrize("variables", [{}, SKIP_CHECKS], ids=["by default", "with the weights unchecked"])
def test_a_changed_header_stops_the_load(variables, either, planned, tmp_path):
    layout = next(tensor.layout for tensor in repack.inspect(planned).tensors if tensor.layout.endswith(".q4_0"))
    other = "cpu4x8.q4_0" if layout != "cpu4x8.q4_0" else "cpu8x8.q4_0"
    (tmp_path / "bad.rpk").write_bytes(planned.read_bytes().replace(layout.encode(), other.encode(), 1))
    assert_refused(either(tmp_path / "bad.rpk", **variables), "its header does not match its digest")


def test_a_container_that_lost_its_version_is_not_run_as_a_gguf(either, source, tmp_path):
    container = repack.convert(source, tmp_path / "model.rpk", layouts={"*": "raw"}).output
    flip(container, container.read_bytes().index(b"repack.format_version") + len("repack."))
    assert_refused(either(container), "is damaged")


def test_a_hole_in_the_last_tenth_stops_the_load(either, planned, tmp_path):
    data = planned.read_bytes()
    (tmp_path / "bad.rpk").write_bytes(data[: len(data) * 9 // 10].ljust(len(data), b"\0"))
    assert_refused(either(tmp_path / "bad.rpk"), "unfinished download")


def test_only_a_one_skips_the_checks(either, mixed, tmp_path):
    run = either(with_flipped_bit(mixed, *ROUTES["raw"], tmp_path), REPACK_SKIP_WEIGHT_CHECKS="0")
    assert_refused(run, "is damaged")


@pytest.mark.parametrize("mode", ["mmap", "none"])
def test_skipping_the_checks_gives_the_same_logits(mode, either, mixed, stock):
    assert_same_logits(either(mixed, "-l", mode, **SKIP_CHECKS), stock)


def test_an_edited_key_is_named_and_both_ways_to_change_it_work(either, common_source, common, tmp_path):
    wanted = either(set_metadata(copy_of(common_source, tmp_path), EPSILON, 0.25))
    differs = wanted.logits != either(common_source).logits
    assert differs
    edited = set_metadata(copy_of(common, tmp_path), EPSILON, 0.25)
    assert_refused(either(edited), f"the key '{EPSILON}' was changed", "--override-kv", "repack restore")

    assert_same_logits(either(common, "-k", f"{EPSILON}=0.25"), wanted)

    (restored,) = repack.restore(edited, tmp_path / "restored.gguf").outputs
    assert_same_logits(either(repack.convert(set_metadata(restored, EPSILON, 0.25)).output), wanted)


def test_a_key_that_gguf_new_metadata_added_is_named(llama, common, tmp_path):
    edited = new_metadata(common, tmp_path / "new.rpk", "--chat-template", "{{ messages }}")
    assert_refused(llama(edited), "the key 'tokenizer.chat_template' was added", "--chat-template-file")


def test_the_pieces_of_llama_gguf_split_are_called_that(either, common, tmp_path):
    pieces = c_library.split(common, tmp_path, most_tensors=12)
    assert len(pieces) > 1
    for piece in pieces:
        assert_refused(either(piece), "made of a repack container by llama-gguf-split", "repack restore")


def test_a_split_gguf_still_loads(either, common_source, tmp_path):
    first, second, *_ = c_library.split(common_source, tmp_path, most_tensors=12)
    assert_same_logits(either(first), either(common_source))
    assert_refused(either(second), "must be loaded with the first split")


def test_what_an_unpatched_llama_quantize_makes_is_called_that(llama, dump, common, tmp_path):
    quantized = tmp_path / "quantized.gguf"
    subprocess.run([link_with_unpatched_llama(QUANTIZE, tmp_path), common, quantized], capture_output=True, check=True)
    assert_refused(llama(quantized), "made of a repack container by llama-quantize", "repack restore")
    assert "made of a repack container by llama-quantize" in dump(quantized).stderr


def test_the_patched_llama_quantize_never_takes_planes_for_weights(common, tmp_path):
    program = link_with_llama(QUANTIZE, tmp_path)
    unversioned = new_metadata(common, tmp_path / "unversioned.rpk", "--remove-metadata", "repack.format_version")
    for model in common, unversioned, *c_library.split(common, tmp_path, most_tensors=12):
        done = subprocess.run([program, model, tmp_path / "out.gguf"], capture_output=True)
        assert done.returncode == 1 and f"{model} ".encode() in done.stderr.splitlines()[-1]
        assert not (tmp_path / "out.gguf").exists()
