"""The public interface, as docs/reference/library.md and docs/reference/kernels.md promise it."""

import gc
import re
import threading
from typing import NamedTuple

import numpy as np
import pytest

import repack
from repack.formats.layouts import LAYOUTS
from support.containers import container_of
from support.gguf_files import I32, STRING, entry, write_gguf
from support.paths import ROOT
from support.tensors import Weights, assert_dequantizes, decoded, ragged_shape, weights
from support.tiny_models import Tiny, write_model

BANK, MATRIX = (3, 70, 352), (70, 352)


@pytest.mark.usefixtures("unsupervised")
def test_the_code_in_the_manual_runs(tmp_path, monkeypatch, capsys, cl):
    monkeypatch.chdir(tmp_path)
    source = write_model(tmp_path / "model.gguf", Tiny("granitemoe", "refact"))
    page = ROOT / "docs" / "reference" / "library.md"
    text = page.read_text("utf-8")
    names = {}
    for block in re.finditer(r"```python\n(?P<code>.*?)```", text, re.S):
        lines_before = text.count("\n", 0, block.start("code"))  # so that a traceback gives the page's own line
        exec(compile("\n" * lines_before + block["code"], page, "exec"), names)
    assert names["restored"].outputs[0].read_bytes() == source.read_bytes()
    assert re.search(r"table\.api\)  # (.*)", text)[1] in capsys.readouterr().out


class Call(NamedTuple):
    stage: str
    done: int
    total: int
    thread: threading.Thread


def test_progress_comes_in_order_on_the_callers_thread(tmp_path, capfd):
    calls = []

    def note(stage, done, total):
        calls.append(Call(stage, done, total, threading.current_thread()))

    source = write_gguf(tmp_path / "m.gguf", [weights(f"t{index}", "q8_0", MATRIX) for index in range(3)])
    path = repack.convert(source, compress=True, threads=2, progress=note).output
    assert repack.verify(path, checksums_only=True, progress=note).ok
    repack.restore(path, tmp_path / "again.gguf", progress=note)
    stages = list(dict.fromkeys(call.stage for call in calls))
    assert stages == ["converting", "compressing", "verifying", "restoring"]
    for stage in stages:
        _, done, totals, threads = zip(*(call for call in calls if call.stage == stage), strict=True)
        assert done[0] == 0 and list(done) == sorted(done) and set(totals) == {done[-1]}
        assert set(threads) == {threading.current_thread()}
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("work", ["convert", "verify", "restore"])
def test_an_exception_from_progress_stops_the_work_and_leaves_nothing(work, tmp_path, device_for):
    device_for("opencl")
    path, _ = container_of(tmp_path, "moe.q8_0", MATRIX, MATRIX)
    paths = {"convert": [tmp_path / "model.gguf", tmp_path / "new"], "restore": [path, tmp_path / "new"]}
    before = set(tmp_path.iterdir())

    def cancel(stage, done, total):
        if done:
            raise LookupError("enough")

    with pytest.raises(LookupError, match="enough"):
        getattr(repack, work)(*paths.get(work, [path]), progress=cancel)
    assert set(tmp_path.iterdir()) == before


def test_open_refuses_what_is_no_model(tmp_path):
    path, _ = container_of(tmp_path, "moe.q8_0")
    (tmp_path / "short.rpk").write_bytes(path.read_bytes()[:-20000])
    (tmp_path / "empty.rpk").touch()
    for name in "missing.rpk", "short.rpk", "empty.rpk", ".":
        with pytest.raises(repack.RepackError, match=re.escape(str(tmp_path / name))):
            repack.open(tmp_path / name)


@pytest.mark.parametrize("compress", [False, True])
def test_open_gives_metadata_and_views_that_outlive_it(compress, tmp_path):
    norm = Weights("norm", "f32", (5,), np.arange(5, dtype=np.float32).view(np.uint8))
    tensors = [weights("head", "q4_k", (70, 512)), norm, weights("position_embd.weight", "q8_0", (9, 64))]
    entries = [
        entry("general.architecture", STRING, "llama"),
        entry("words", STRING, ["a", "é"]),
        entry("sizes", I32, [1, -2]),
    ]
    result = repack.convert(write_gguf(tmp_path / "m.gguf", tensors, entries, alignment=64), compress=compress)
    with repack.open(result.output) as model:
        assert model.id == result.container.id
        assert dict(model.metadata) == {"general.architecture": "llama", "words": ["a", "é"], "sizes": [1, -2]}
        assert model.metadata.get("repack.target") is None
        found = list(model.tensors.values())
    del model
    gc.collect()
    assert [(tensor.name, tensor.type, tensor.shape) for tensor in found] == [
        (tensor.name, tensor.type, tensor.shape) for tensor in tensors
    ]
    assert [(tensor.layout, tensor.api) for tensor in found] == [("tiled.q4_k", "opencl"), ("raw", None), ("raw", None)]
    head, vector, table = found
    head_source, _, table_source = tensors
    assert {name: (plane.dtype, plane.shape) for name, plane in head.planes.items()} == {
        "q": (np.uint32, (2, 2, 8, 64, 4)),
        "s": (np.uint8, (2, 2, 64, 12)),
        "d": (np.float16, (2, 2, 64)),
        "dm": (np.float16, (2, 2, 64)),
    }
    assert vector.planes["raw"].tolist() == vector.dequantize().tolist() == [0, 1, 2, 3, 4]
    assert np.array_equal(table.planes["raw"], table_source.data)
    assert np.array_equal(head.dequantize(), decoded(head_source))
    assert np.array_equal(table.dequantize([8, 0]), decoded(table_source)[[8, 0]])
    assert not any(plane.flags.writeable or plane.flags.owndata for t in found for plane in t.planes.values())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pack_unpack_and_dequantize_without_files(layout):
    source = weights("t0", LAYOUTS[layout].type.name, ragged_shape(layout))
    planes = repack.pack(np.asfortranarray(source.data), layout)
    assert np.array_equal(repack.unpack(planes, layout, source.shape), source.data)
    assert_dequantizes(repack.Tensor("t0", source.type, source.shape, layout, planes), decoded(source))


def test_pack_gives_a_containers_planes(tmp_path):
    path, (source,) = container_of(tmp_path, "moe.q5_k")
    stored, packed = repack.open(path).tensors["t0"].planes, repack.pack(source.data, "moe.q5_k")
    assert list(stored) == list(packed) and all(np.array_equal(stored[name], packed[name]) for name in packed)


def test_wrong_blocks_and_planes_are_refused():
    blocks = weights("t0", "q4_0", (2, 64)).data
    planes, huge = repack.pack(blocks, "moe.q4_0"), blocks.copy()
    for call, words in [
        (lambda: repack.pack(blocks, "moe"), "no layout 'moe'"),
        (lambda: repack.pack(blocks, "moe.q8_0"), "34-byte blocks"),
        (lambda: repack.pack(blocks.astype(np.float32), "moe.q4_0"), "must be uint8"),
        (lambda: repack.pack(blocks[:0], "moe.q4_0"), "cannot hold"),
        (lambda: repack.pack(np.stack([blocks] * 2), "noshuffle.q4_0"), "cannot hold"),
        (lambda: repack.unpack(planes, "moe.q4_0", (2, 96)), "needs a plane 'q'"),
        (lambda: repack.unpack({"q": planes["q"]}, "moe.q4_0", (2, 64)), "needs a plane 'scale'"),
        (lambda: repack.Tensor("t0", "Q4_0", (2, 64), "moe.q4_0", planes), "lower case"),
        (lambda: repack.Tensor("t0", "q5_0", (2, 64), "moe.q4_0", planes), "cannot hold a tensor of q5_0"),
        (lambda: repack.Tensor("t0", "q4_0", (3, 64), "raw", {"raw": blocks}).dequantize(), "needs a plane 'raw'"),
    ]:
        with pytest.raises(repack.UsageError, match=words):
            call()
    huge[1, :2].view(np.float16)[0] = 9000
    with pytest.raises(repack.InputError, match="block 2"):
        repack.pack(huge, "moe.q4_0")
