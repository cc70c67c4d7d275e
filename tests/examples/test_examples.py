"""examples/ and benchmarks/quality.py. llama.cpp judges the plain f32 run, and that run judges the kernels."""

import functools
import os
import re
import subprocess
import sys

import numpy as np
import pytest

import repack
from support.devices import Recording
from support.gguf_files import I32, STRING, entry, write_gguf
from support.llama_cpp import llama_cpp_prefix
from support.paths import ROOT
from support.tensors import relative_error, weights
from support.thoroughness import rarely
from support.tiny_models import Tiny, write_model

if not os.environ.get("CI"):
    pytest.importorskip("tokenizers", reason="needs tokenizers")
sys.path.insert(0, str(ROOT / "benchmarks"))
import quality  # isort: skip (it puts the examples on the path)
import generate

MODELS = {
    "llama": Tiny("llama", "smollm"),
    "llama with a head": Tiny("llama", "llama-bpe", own_head=True),
    "granitemoe": Tiny("granitemoe", "refact"),
}
TEXT = "IT'S 12345 in the café 🌊, the tide isn't in.\n\n  Then the end of it"


@pytest.fixture
def llama_cpp():
    return llama_cpp_prefix()


def converted(folder, model, target="opencl"):
    return repack.convert(write_model(folder / "tiny.gguf", MODELS[model]), target=target).output


@pytest.mark.parametrize("model", MODELS)
def test_the_f32_run_is_llama_cpps(model, tmp_path, llama_cpp):
    twin = write_model(tmp_path / "f32.gguf", MODELS[model], dequantized=True)
    opened = repack.open(converted(tmp_path, model))
    vocabulary = generate.Vocabulary(opened.metadata)
    tokens, expected = quality.llama_cpp(llama_cpp, twin, vocabulary, TEXT, *quality.LIKE_FOR_LIKE)  # or it raises
    assert relative_error(quality.logits(opened, generate.HostMatrix, tokens), expected) < 1e-4


@pytest.mark.parametrize(
    ("model", "target"),
    [
        rarely("llama", "opencl"),
        ("llama with a head", "opencl"),
        ("granitemoe", "opencl"),
        rarely("granitemoe", "opencl-full"),
        rarely("llama", "vulkan"),
        ("granitemoe", "vulkan"),  # its mxfp4 banks stay raw, and go to OpenCL
    ],
)
@pytest.mark.slow
def test_the_kernels_follow_the_f32_run(model, target, tmp_path, device_for, monkeypatch):
    opened = repack.open(converted(tmp_path, model, target))
    recording = functools.cache(lambda api: Recording(device_for(api)))
    monkeypatch.setattr(repack, "open_device", lambda _, api: recording(api).opened())
    apis = ["vulkan", "opencl"] if target == "vulkan" else ["opencl"]

    def take_products():
        return [product for api in apis for product in recording(api).take_products()]

    tokens = generate.Vocabulary(opened.metadata).encode(TEXT)
    transformer = generate.Transformer(opened, generate.on_device(preferred_api=apis[0]))
    rows = list(transformer.logits(transformer.read(tokens[:-8])))
    for_prompt = take_products()
    rows += [transformer.logits(transformer.read([token])[0]) for token in tokens[-8:]]

    count = sum(tensor.type != "f32" for tensor in opened.tensors.values()) - MODELS[model].own_head
    assert len(for_prompt) == count  # all its tokens at once
    assert take_products() == ["matvec"] * count * 8
    # Each product with q8_1 activations is off by 0.5%, and a token passes through 15. Where two experts' votes are
    # that close, a token may get the other one, and then differs by much more.
    errors = list(map(relative_error, rows, quality.logits(opened, generate.HostMatrix, tokens)))
    outliers = np.array(errors) > 0.005 * 15**0.5 * 2
    allowed = 2 if model == "granitemoe" else 0
    assert outliers.sum() <= allowed, errors


def test_a_raw_matrix_takes_the_device_that_there_is(tmp_path, device_for, monkeypatch, capsys):
    def only_vulkan(_, api):
        if api != "vulkan":
            raise repack.NoDeviceError("there is none")
        return Recording(device_for(api)).opened()

    monkeypatch.setattr(repack, "open_device", only_vulkan)
    source = write_gguf(tmp_path / "m.gguf", [weights(kind, kind, (4, 256)) for kind in ("q4_k", "q4_0", "f16")])
    tensors = repack.open(repack.convert(source, target="vulkan").output).tensors.values()
    assert isinstance(generate.on_device(preferred_api="vulkan")(next(iter(tensors))), repack.DeviceMatrix)
    assert not capsys.readouterr().err
    loaded = map(generate.on_device(), tensors)
    assert list(map(type, loaded)) == [repack.DeviceMatrix, generate.HostMatrix, generate.HostMatrix]
    assert capsys.readouterr().err.count("without opencl: there is none") == 1


@pytest.mark.usefixtures("opencl_driver")
def test_generate_prints_the_prompt_and_its_continuation(tmp_path):
    path = converted(tmp_path, "llama with a head")
    command = [sys.executable, "-X", "utf8", ROOT / "examples" / "generate.py", path, "--prompt", "the sea", "-n", "3"]
    done = subprocess.run(command, capture_output=True, check=True)
    printed = done.stdout.decode()
    assert re.search(rb"^\d+\.\d tokens a second", done.stderr, re.MULTILINE)

    opened = repack.open(path)
    vocabulary = generate.Vocabulary(opened.metadata)
    tokens = vocabulary.encode("the sea")
    for _ in range(3):  # from the start each time, so without the cache of keys and values
        logits = quality.logits(opened, generate.HostMatrix, tokens)[-1]
        assert np.diff(np.sort(logits))[-1] > 0.2, "choose a prompt whose continuation rounding cannot change"
        tokens.append(int(logits.argmax()))
    assert printed == vocabulary.tokenizer.decode(tokens[1:], skip_special_tokens=False) + "\n"


def test_generation_stops_at_the_end_token_and_prints_whole_characters(tmp_path):
    opened = repack.open(converted(tmp_path, "llama with a head"))

    def continuation(end):
        return list(generate.greedy(generate.Transformer(opened, generate.HostMatrix), [0, 70], 6, end))

    free = continuation(None)
    assert len(free) == 6 and continuation(free[3]) == free[: free.index(free[3])]
    vocabulary = generate.Vocabulary(opened.metadata)
    assert list(vocabulary.decode(vocabulary.encode("é🌊</s>!"))) == ["<s>", "é", "🌊", "</s>", "!"]


@pytest.mark.parametrize(
    ("tensor", "settings", "words"),
    [
        ("token_embd.weight", {"general.architecture": "gemma3"}, "not gemma3"),
        ("token_embd.weight", {"tokenizer.ggml.model": "llama"}, "only the BPE vocabularies"),
        ("token_embd.weight", {"llama.rope.scaling.type": "yarn"}, "RoPE scaling"),
        ("blk.0.attn_q.bias", {}, "blk.0.attn_q.bias"),
    ],
)
def test_generate_refuses_what_it_would_get_wrong(tensor, settings, words, tmp_path, capsys):
    strings = {"general.architecture": "llama", "tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "smollm"}
    strings |= {"tokenizer.ggml.tokens": ["a", "aa"], "tokenizer.ggml.merges": ["a a"], **settings}
    entries = [
        *(entry(key, STRING, value) for key, value in strings.items()),
        entry("tokenizer.ggml.token_type", I32, [1, 1]),
    ]
    path = repack.convert(write_gguf(tmp_path / "m.gguf", [weights(tensor, "q8_0", (2, 32))], entries)).output
    assert generate.main([str(path), "--prompt", "a"]) == 3
    printed = capsys.readouterr()
    assert words in printed.err and not printed.out


def test_closeness_of_known_distributions():
    reference, other = np.log([[0.5, 0.25, 0.25], [0.6, 0.2, 0.2]]), np.log([[0.25, 0.5, 0.25], [0.6, 0.2, 0.2]])
    assert quality.closeness(reference, other + 7) == pytest.approx((0.5, np.log(2) / 8))


@pytest.mark.usefixtures("unsupervised")
def test_the_quality_benchmark_tells_the_runs_apart(tmp_path, llama_cpp, capsys, monkeypatch):
    monkeypatch.setenv("LLAMA_CPP_PREFIX", str(llama_cpp))
    (tmp_path / "text").write_text(TEXT, "utf-8")
    quality.main([str(write_model(tmp_path / "tiny.gguf", MODELS["granitemoe"])), "--text", str(tmp_path / "text")])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if "%" in line]
    from_f32 = {run.removeprefix("| "): float(divergence or 0) for run, *_, divergence, _perplexity in rows}
    assert 0 < from_f32["f32 with moe's scales"] < from_f32["repack, opencl"] < 0.01
    assert 0 < from_f32["llama.cpp"] < 0.01
