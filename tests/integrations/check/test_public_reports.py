"""What the check says of the public reports in docs/internals/public-reports.md, including those that it misses."""

import re
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import pytest

from support.checked_runs import PROMPT_LIBRARIES, link_preloadable, plain_logits, run_checked
from support.llama_loader import built_folder, link_with_llama
from support.paths import ROOT
from support.rpc import rpc_server
from support.thoroughness import usually

REPORTED_FAULTS = ROOT / "tests" / "support" / "reported_faults.c"
CONVERSATION = Path(__file__).with_name("conversation.c")
PAGE = ROOT / "docs" / "internals" / "public-reports.md"
HEAD_SIZE, KEY_HEADS, LAYERS, VOCABULARY, HIDDEN = 64, 2, 2, 256, 256
TAPS, STATE, RANK = 4, 16, 32  # of Mamba
MISSED = None


class Model(NamedTuple):
    """Two layers with random weights, and whatever a report needs to show."""

    architecture: str = "llama"
    kind: str = "q8_0"
    width: int = 256
    heads: int = 4
    rotated: int = HEAD_SIZE
    window: int = 0
    joins_qkv: bool = False
    embedding_rms: float = 0.06
    value_bias: float = 0


class Report(NamedTuple):
    verdict: tuple | None  # the first cause and its operation
    model: Model | str  # or the name of a fixture
    settings: str = ""  # of prompt.c
    turns: str = ""  # the steps of conversation.c, which then runs instead
    is_in_the_program: bool = False  # and not in a second device
    converted_as: Model | None = None


ATTENTION = "FLASH_ATTN_EXT"
REPORTS = {
    17030: Report(("product", "MUL_MAT"), Model("mamba", "q4_0"), "sequences=2", is_in_the_program=True),
    17089: Report(("product", "MUL_MAT_ID"), "experts"),
    25464: Report(("product", "MUL_MAT"), "dense"),
    21638: Report(("conversion", "MUL_MAT"), Model(), turns="16 1 16"),
    3964: Report(("operation", "GET_ROWS"), Model(), is_in_the_program=True),
    25698: Report(("conversion", "MUL_MAT_ID"), "experts"),
    7904: Report(("operation", ATTENTION), Model(), turns="16 5"),
    19115: Report(("operation", ATTENTION), Model(heads=6)),
    2830: Report(("operation", "ROPE"), Model(joins_qkv=True)),
    19299: Report(("operation", "ROPE"), Model("glm4", rotated=32), turns="16 shift 1"),
    26708: Report(("operation", "RMS_NORM"), Model(kind="f32", width=132)),
    16558: Report(MISSED, Model("olmo"), is_in_the_program=True),
    14545: Report(("fusion", "RMS_NORM+MUL"), Model(embedding_rms=0.003)),
    28113: Report(("fusion", "MUL_MAT_ID+MUL_MAT_ID+SWIGLU"), "experts", "tokens=5"),
    13101: Report(("overflow", "MUL_MAT"), "loud", "tokens=64"),
    17746: Report(("overflow", ATTENTION), Model(value_bias=20000), "tokens=40"),
    7565: Report(MISSED, Model(), "cache=8 more=4"),
    28058: Report(MISSED, Model(), turns="48", is_in_the_program=True),
    27812: Report(MISSED, Model(), is_in_the_program=True),
    12373: Report(MISSED, Model(), turns="16 shift 1", is_in_the_program=True),
    12957: Report(MISSED, Model("glm4", rotated=32), converted_as=Model("glm4")),
    8227: Report(MISSED, Model("gemma2", window=8), converted_as=Model("gemma2", window=4096)),
}
LIKE_OTHERS = {25464, 25698, 19115, 2830, 28113, 13101, 12373, 12957, 8227}


def mamba_shapes(width):
    inner = 2 * width
    matrices = {"in": (2 * inner, width), "x": (RANK + 2 * STATE, inner), "dt": (inner, RANK), "out": (width, inner)}
    shapes = {f"ssm_{name}.weight": shape for name, shape in (matrices | {"conv1d": (inner, TAPS)}).items()}
    vectors = dict.fromkeys(["ssm_conv1d.bias", "ssm_dt.bias", "ssm_d"], (inner,))
    return shapes | vectors | {"ssm_a": (inner, STATE), "attn_norm.weight": (width,)}


def transformer_shapes(model):
    width, queries, keys = model.width, model.heads * HEAD_SIZE, KEY_HEADS * HEAD_SIZE
    shapes = {"ffn_gate": (HIDDEN, width), "ffn_up": (HIDDEN, width), "ffn_down": (width, HIDDEN)}
    if model.architecture == "glm4":
        shapes = {"ffn_up": (2 * HIDDEN, width), "ffn_down": (width, HIDDEN)}
    if model.architecture != "olmo":
        shapes |= {"attn_norm": (width,), "ffn_norm": (width,)}
    if model.architecture in ("gemma2", "glm4"):
        shapes |= {"post_attention_norm": (width,), "post_ffw_norm": (width,)}
    rows = {"qkv": queries + 2 * keys} if model.joins_qkv else {"q": queries, "k": keys, "v": keys}
    shapes |= {f"attn_{name}": (count, width) for name, count in rows.items()} | {"attn_output": (width, queries)}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def add_keys(writer, model):
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(VOCABULARY)
    writer.add_context_length(256)
    writer.add_embedding_length(model.width)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_block_count(LAYERS)
    writer.add_head_count(model.heads)
    writer.add_head_count_kv(KEY_HEADS)
    writer.add_key_length(HEAD_SIZE)
    writer.add_value_length(HEAD_SIZE)
    writer.add_rope_dimension_count(model.rotated)
    writer.add_layer_norm_eps(1e-5)
    writer.add_layer_norm_rms_eps(1e-5)
    if model.architecture == "mamba":
        writer.add_ssm_conv_kernel(TAPS)
        writer.add_ssm_inner_size(2 * model.width)
        writer.add_ssm_state_size(STATE)
        writer.add_ssm_time_step_rank(RANK)
    if model.window:
        writer.add_sliding_window(model.window)


def write(path, model):
    rng = np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, model.architecture)
    add_keys(writer, model)

    def add(name, shape, rms=0.06):
        values = rng.normal(len(shape) == 1, rms, shape).astype(np.float32)
        kind = gguf.GGMLQuantizationType[model.kind.upper() if len(shape) == 2 and shape[1] >= 32 else "F32"]
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)

    add("token_embd.weight", (VOCABULARY, model.width), model.embedding_rms)
    if model.architecture != "olmo":
        add("output_norm.weight", (model.width,))
    shapes = mamba_shapes(model.width) if model.architecture == "mamba" else transformer_shapes(model)
    for layer in range(LAYERS):
        for name, shape in shapes.items():
            add(f"blk.{layer}.{name}", shape)
    if model.value_bias:
        writer.add_tensor("blk.0.attn_v.bias", np.full(KEY_HEADS * HEAD_SIZE, model.value_bias, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture(scope="module")
def reported_faults(folder):
    return str(link_preloadable(REPORTED_FAULTS, folder))


@pytest.fixture(scope="module")
def conversation(folder):
    return link_with_llama(CONVERSATION, folder, *PROMPT_LIBRARIES, build=built_folder("stock"))


@pytest.fixture
def run_report(request, reported_faults, tmp_path):
    """Gives `runner` the program and the model of a report, and a new device, since some faults leave a state."""

    def run(runner, number, is_planted, **options):
        report = REPORTS[number]
        model = (is_planted and report.converted_as) or report.model
        path = request.getfixturevalue(model) if isinstance(model, str) else write(tmp_path / "model.gguf", model)
        program = request.getfixturevalue("conversation" if report.turns else "prompt")
        words = (report.turns or report.settings).split()
        variables = {"LD_PRELOAD": reported_faults, "REPORT": str(number) if is_planted else ""}
        if report.is_in_the_program:
            return runner(program, path, *words, **options, **variables)
        with rpc_server(**variables) as endpoint:
            return runner(program, path, f"rpc={endpoint}", *words, **options)

    return run


def differ_clearly(logits, sound):
    """Without logits, the tests' build of llama.cpp has aborted on NaN."""
    if logits is None:
        return True
    logits, sound = (np.frombuffer(data, np.float32) for data in (logits, sound))
    return np.linalg.norm(logits - sound) > 0.02 * np.linalg.norm(sound)


@pytest.mark.parametrize("number", usually(REPORTS.keys() - LIKE_OTHERS, of=REPORTS))
def test_the_verdict_on_a_report(number, run_report):
    sound = run_report(run_checked, number, is_planted=False)
    assert sound.check.ok, sound.text
    spoilt = run_report(plain_logits, number, is_planted=True)
    assert differ_clearly(spoilt, sound.logits)

    run = run_report(run_checked, number, is_planted=True, may_crash=spoilt is None)
    causes = [(fault.cause, fault.operation) for fault in run.check.faults]
    assert next(iter(causes), MISSED) == REPORTS[number].verdict, run.text
    assert causes or (spoilt and run.check.ok)


def test_the_page_has_each_report_with_its_verdict():
    rows = re.findall(r"^\| \[[\w.]+ (\d+)\].*\| (\w+)[^|]*\|$", PAGE.read_text(), re.MULTILINE)
    verdicts = {str(number): report.verdict[0] if report.verdict else "OK" for number, report in REPORTS.items()}
    assert dict(rows) == verdicts
