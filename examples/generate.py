"""Print a prompt and its greedy continuation, from a container alone.

    python examples/generate.py MODEL.rpk --prompt "The capital of France is" -n 32

It runs `llama` and `granitemoe` models that have a byte-level BPE vocabulary, and needs repack's `examples` extra.
Every quantised matrix goes through the kernels; norms, RoPE and attention are NumPy. The speed goes to standard error.
"""

from __future__ import annotations

import argparse
import functools
import json
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

import repack

Array = NDArray[Any]

KNOWN_TENSORS = re.compile(
    r"(token_embd|output|output_norm|rope_freqs|blk\.\d+\.(attn_(norm|q|k|v|output)"
    r"|ffn_(norm|gate_inp|(gate|up|down)(_exps)?)))\.weight"
)
# How each kind of vocabulary (tokenizer.ggml.pre) cuts text into words, before BPE merges within them.
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
WORD_PATTERNS = {"smollm": [r"\p{N}", GPT2_WORDS], "refact": [r"\p{N}", GPT2_WORDS], "llama-bpe": [LLAMA3_WORDS]}
CONTROL = 3  # in tokenizer.ggml.token_type


class Vocabulary:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        def setting(key: str, default: Any = None) -> Any:
            return metadata.get(f"tokenizer.ggml.{key}", default)

        if setting("model") != "gpt2" or setting("pre") not in WORD_PATTERNS:
            raise repack.InputError(f"this example knows only the BPE vocabularies {', '.join(WORD_PATTERNS)}")
        tokens = setting("tokens")
        is_llama3 = setting("pre") == "llama-bpe"
        ids = {token: index for index, token in enumerate(tokens)}
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in WORD_PATTERNS[setting("pre")]
        ]
        as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        description = {  # a tokenizer.json, which every version of the package reads
            "version": "1.0",
            "model": {"type": "BPE", "vocab": ids, "merges": setting("merges"), "ignore_merges": is_llama3},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, as_bytes]},
            "decoder": as_bytes,
        }
        tokenizer = Tokenizer.from_str(json.dumps(description))
        tokenizer.add_special_tokens(
            [t for t, kind in zip(tokens, setting("token_type"), strict=True) if kind == CONTROL]
        )
        self.tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from version 1.0 on
        self.start = [setting("bos_token_id")] if setting("add_bos_token", is_llama3) else []
        self.end = setting("eos_token_id")

    def encode(self, text: str) -> list[int]:
        return [*self.start, *self.tokenizer.encode(text).ids]

    def decode(self, tokens: Iterable[int]) -> Iterator[str]:
        """The text, piece by piece. A character may take several tokens."""
        pending: list[int] = []
        for token in tokens:
            pending.append(token)
            text = self.tokenizer.decode(pending, skip_special_tokens=False)
            if not text.endswith("\N{REPLACEMENT CHARACTER}"):
                pending = []
                yield text
        if pending:
            yield text


class HostMatrix:
    """Does a DeviceMatrix's work in plain f32, for the tensors that no device takes."""

    def __init__(self, tensor: repack.Tensor) -> None:
        self.dequantize = tensor.dequantize

    @functools.cached_property
    def weights(self) -> Array:
        return self.dequantize()

    def multiply(self, x: Array, experts: Array | None = None) -> Any:
        weights = self.weights
        if experts is None:
            return x @ weights.T
        x = np.repeat(x, experts.size // len(x), axis=0)  # a row for each pick
        y = np.empty((experts.size, weights.shape[1]), np.float32)
        for expert in np.unique(experts):
            picked = experts.reshape(-1) == expert
            y[picked] = x[picked] @ weights[expert].T
        return y


Loader = Callable[[repack.Tensor], repack.DeviceMatrix | HostMatrix]


def on_device(device: int | str | None = None, preferred_api: str | None = None) -> Loader:
    """Puts each tensor on a device that can load it. A raw one may have the choice of several APIs."""
    opened = functools.cache(lambda api: repack.open_device(device, api=api))

    @functools.cache
    def has_device(api: str) -> bool:
        try:
            opened(api)
        except repack.NoDeviceError as error:
            print(f"note: raw matrices may need much memory without {api}: {error}", file=sys.stderr)
            return False
        return True

    def load(tensor: repack.Tensor) -> repack.DeviceMatrix | HostMatrix:
        choices = sorted(tensor.apis, key=lambda api: api != preferred_api)
        api = tensor.api or next(filter(has_device, choices), None)
        return opened(api).load(tensor) if api else HostMatrix(tensor)

    return load


def softmax(scores: Array) -> Any:
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def silu(x: Array) -> Any:
    return x * (1 + np.tanh(x / 2)) / 2  # x / (1 + exp(-x)), which would overflow


class Transformer:
    def __init__(self, model: repack.Model, load: Loader) -> None:
        self.metadata = model.metadata
        self.architecture = model.metadata.get("general.architecture")
        if self.architecture not in ("llama", "granitemoe"):
            raise repack.InputError(f"this example runs llama and granitemoe models, not {self.architecture}")
        unknown = [name for name in model.tensors if not KNOWN_TENSORS.fullmatch(name)]
        if unknown:
            raise repack.InputError(f"this example cannot run a model with {unknown[0]}")
        if self.setting("rope.scaling.type", "none") != "none":
            raise repack.InputError("this example cannot run a model with RoPE scaling")
        tensors = {name.removesuffix(".weight"): tensor for name, tensor in model.tensors.items()}
        self.vectors = {name: tensor.dequantize() for name, tensor in tensors.items() if len(tensor.shape) == 1}
        self.matrices = {name: load(tensor) for name, tensor in tensors.items() if len(tensor.shape) > 1}
        self.heads = self.setting("attention.head_count")
        self.head_size = tensors["blk.0.attn_q"].shape[0] // self.heads
        turned = self.setting("rope.dimension_count", self.head_size)
        self.frequencies = self.setting("rope.freq_base", 10000.0) ** (-np.arange(0, turned, 2) / turned)
        self.frequencies /= self.vectors.get("rope_freqs", 1)
        self.position = 0
        self.past: dict[str, Array] = {}  # each layer's keys and values so far

    def setting(self, key: str, default: Any = None) -> Any:
        return self.metadata.get(f"{self.architecture}.{key}", default)

    def read(self, tokens: list[int]) -> Any:
        """Take the next tokens, and give a state for each. The library picks batched kernels if there are several."""
        x = self.matrices["token_embd"].dequantize(tokens) * self.setting("embedding_scale", 1)
        share = self.setting("residual_scale", 1)
        for index in range(self.setting("block_count")):
            layer = f"blk.{index}"
            x += share * self.attend(layer, self.normalize(f"{layer}.attn_norm", x))
            x += share * self.feed_forward(layer, self.normalize(f"{layer}.ffn_norm", x))
        self.position += len(tokens)
        return self.normalize("output_norm", x)

    def logits(self, states: Array) -> Any:
        head = self.matrices.get("output", self.matrices["token_embd"])
        return head.multiply(states) / self.setting("logit_scale", 1)

    def normalize(self, name: str, x: Array) -> Any:
        epsilon = self.setting("attention.layer_norm_rms_epsilon")
        return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + epsilon) * self.vectors[name]

    def attend(self, layer: str, x: Array) -> Any:
        count, size = len(x), self.head_size
        q, k, v = (self.matrices[f"{layer}.attn_{part}"].multiply(x).reshape(count, -1, size) for part in "qkv")
        positions = self.position + np.arange(count)
        turns = np.exp(1j * positions[:, None, None] * self.frequencies)
        for heads in q, k:  # RoPE turns each pair of neighbours as one complex number
            heads.view(np.complex64)[..., : len(self.frequencies)] *= turns
        new = np.stack([k, v]).swapaxes(1, 2)
        self.past[layer] = np.concatenate([self.past[layer], new], axis=2) if self.position else new
        keys, values = self.past[layer][:, :, None]  # [key heads, 1, positions, size]: several queries share each
        queries = q.swapaxes(0, 1).reshape(len(keys), -1, count, size)
        scores = queries @ keys.swapaxes(2, 3) * self.setting("attention.scale", size**-0.5)
        is_visible = np.arange(self.position + count) <= positions[:, None]
        mixed = softmax(np.where(is_visible, scores, -np.inf)) @ values
        return self.matrices[f"{layer}.attn_output"].multiply(mixed.transpose(2, 0, 1, 3).reshape(count, -1))

    def feed_forward(self, layer: str, x: Array) -> Any:
        def gated(suffix: str, experts: Array | None) -> Any:
            gate, up, down = (self.matrices[f"{layer}.ffn_{part}{suffix}"] for part in ("gate", "up", "down"))
            return down.multiply(silu(gate.multiply(x, experts)) * up.multiply(x, experts), experts)

        if not self.setting("expert_count"):
            return gated("", None)
        votes = self.matrices[f"{layer}.ffn_gate_inp"].multiply(x)
        experts = np.argsort(-votes)[:, : self.setting("expert_used_count")]
        shares = softmax(np.take_along_axis(votes, experts, axis=1))
        return np.einsum("nu,num->nm", shares, gated("_exps", experts).reshape(*experts.shape, -1))


def greedy(transformer: Transformer, tokens: list[int], count: int, end: int | None) -> Iterator[int]:
    for _ in range(count):
        last_state = transformer.read(tokens)[-1]
        token = int(transformer.logits(last_state).argmax())
        if token == end:
            return
        yield token
        tokens = [token]


def timed(tokens: Iterable[int], arrivals: list[float]) -> Iterator[int]:
    """The same tokens. The time at which each came is added to `arrivals`."""
    for token in tokens:
        arrivals.append(time.perf_counter())
        yield token


def tokens_a_second(arrivals: list[float]) -> float:
    """By the median token, since the first ones also read the prompt and compile kernels."""
    return 1 / float(np.median(np.diff(arrivals)))


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Print a prompt and its greedy continuation.")
    parser.add_argument("model", metavar="MODEL.rpk")
    parser.add_argument("--prompt", required=True, metavar="TEXT")
    parser.add_argument("-n", type=int, default=32, metavar="TOKENS", help="the most tokens to add (default: 32)")
    parser.add_argument("--device", help="an index from `repack devices`, or a part of a name")
    options = parser.parse_args(arguments)
    try:
        model = repack.open(options.model, verify=True)
        vocabulary = Vocabulary(model.metadata)
        prompt = vocabulary.encode(options.prompt)
        if not prompt:
            parser.error("the prompt is empty; give some text to continue")
        api_of_layouts = next((tensor.api for tensor in model.tensors.values() if tensor.api), None)
        transformer = Transformer(model, on_device(options.device, api_of_layouts))
        print(options.prompt, end="", flush=True)
        arrivals: list[float] = []
        for text in vocabulary.decode(timed(greedy(transformer, prompt, options.n, vocabulary.end), arrivals)):
            print(text, end="", flush=True)
        print()
        if len(arrivals) > 1:
            print(f"{tokens_a_second(arrivals):.1f} tokens a second", file=sys.stderr)
    except repack.RepackError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    return 0


if __name__ == "__main__":
    sys.exit(main())
