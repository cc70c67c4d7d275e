"""What someone who writes a kernel needs besides `check`: a GGUF's tensors, random ones, and timings."""

import numpy as np
import pytest

import repack
from repack.formats.layouts.for_raw import KERNEL_LAYOUTS
from repack.formats.types import TYPES
from repack.kernels import discovery
from repack.verification.on_host.weights import is_checkable
from support.devices import Borrowed
from support.gguf_files import STRING, entry, write_gguf
from support.paths import ROOT
from support.products import routed_product
from support.tensors import decoded, weights


def test_a_gguf_opens_as_its_raw_container_does(tmp_path):
    sources = [weights("a", "q4_k", (3, 5, 256)), weights("b", "f16", (7, 33)), weights("c", "f32", (9,))]
    path = write_gguf(tmp_path / "m.gguf", sources, [entry("general.name", STRING, "tide")])
    model, container = repack.open(path), repack.open(repack.convert(path, layouts={"*": "raw"}).output)
    assert model.id is None and model.metadata["general.name"] == "tide" and list(model.tensors) == ["a", "b", "c"]
    for source in sources:
        tensor, stored = model.tensors[source.name], container.tensors[source.name]
        assert (tensor.type, tensor.shape, tensor.layout) == (stored.type, stored.shape, "raw")
        np.testing.assert_array_equal(tensor.planes["raw"], stored.planes["raw"], strict=True)
        assert not tensor.planes["raw"].flags.writeable
        assert np.array_equal(tensor.dequantize(), decoded(source))


def test_a_gguf_is_refused_where_it_cannot_be_what_was_asked_for(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", [weights("a", "q8_0", (64, 64))])
    with pytest.raises(repack.InputError, match="plain GGUF"):
        repack.open(path, verify=True)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(repack.InputError):
        repack.open(path)


@pytest.mark.parametrize("kind", [kind for kind in TYPES.values() if is_checkable(kind)], ids=lambda kind: kind.name)
def test_random_weights_are_the_same_in_every_layout(kind):
    shape = (72, 3 * kind.weights)
    values = repack.random_tensor(kind.name, shape, seed=3).dequantize()
    assert values.shape == shape and np.isfinite(values).all() and values.any(axis=1).all()
    assert not np.array_equal(values, repack.random_tensor(kind.name, shape).dequantize())
    for layout in KERNEL_LAYOUTS.values():
        if layout.type == kind:
            tensor = repack.random_tensor(kind.name, shape, layout=layout.family, seed=3)
            assert tensor.layout == layout.id and np.array_equal(tensor.dequantize(), values)


def test_a_ragged_random_bank_serves_check():
    tensor = repack.random_tensor("q5_k", (3, 67, 768), layout="moe.q5_k")
    values = tensor.dequantize()
    assert repack.check(tensor, lambda x, ids: routed_product(values, x, ids), batches=[1, 3]).ok
    assert not repack.check(tensor, lambda x, ids: routed_product(values[::-1], x, ids), batches=[1, 3]).ok


@pytest.mark.parametrize(
    ("kind", "shape", "layout", "words"),
    [
        ("Q4_K", (4, 256), "raw", "use one of .*q4_k"),
        ("i32", (4, 256), "raw", "no random weights"),
        ("q4_k", (4, 100), "raw", "whole blocks of 256"),
        ("q4_k", (256,), "raw", r"must be \(M, K\)"),
        ("q4_k", 256, "raw", r"must be \(M, K\)"),
        ("q4_k", (0, 256), "raw", r"must be \(M, K\)"),
        ("q4_k", (4, 256), "moe.q8_0", "use one of raw, .*tiled"),
        ("q4_k", (2, 4, 256), "tiled", "cannot hold"),
    ],
)
def test_wrong_random_tensors_are_explained(kind, shape, layout, words):
    with pytest.raises(repack.UsageError, match=words):
        repack.random_tensor(kind, shape, layout=layout)


@pytest.fixture
def small_copies(device_for, monkeypatch):
    """The device that `time_kernel` opens has small buffers, so its copy is soon timed."""
    device = Borrowed(device_for("opencl"), max_buffer=1 << 20)
    monkeypatch.setattr(discovery, "open_device", lambda *_: device)


@pytest.mark.usefixtures("small_copies")
def test_a_function_is_timed_beside_repacks_product():
    tensor, batches = repack.random_tensor("q8_0", (16, 67, 96), layout="moe"), set()
    values = tensor.dequantize()

    def doubles_batches(x, ids):
        batches.add(ids.shape)
        return routed_product(values, x, ids) * min(len(x), 2)

    one, three = repack.time_kernel(tensor, doubles_batches, tokens=[1, 3])
    assert batches == {(1, 8), (3, 8)} and (one.tokens, three.tokens, one.repack_kernel) == (1, 3, "matvec")
    assert one.difference < 0.01 and three.difference == pytest.approx(1, abs=0.01)
    assert one.repack_seconds > 0 and one.copy_gb_per_second > 0
    bytes_read = [1e9 * timing.gb_per_second * timing.seconds for timing in (one, three)]
    assert bytes_read == pytest.approx([8 * 67 * 3 * 34, 16 * 67 * 3 * 34])


@pytest.mark.usefixtures("small_copies")
def test_what_cannot_be_timed_is_explained():
    tensor = repack.random_tensor("q8_0", (67, 96), layout="moe")
    for arguments, words in [
        ((tensor, lambda x: x), r"of the shape \[1, 67\]"),
        ((tensor, lambda x: None), "returned None"),
        ((repack.random_tensor("f16", (4, 32)), abs), "no kernel reads that type"),
        ((abs, tensor), "takes a repack.Tensor"),
    ]:
        with pytest.raises(repack.UsageError, match=words):
            repack.time_kernel(*arguments, tokens=1)


@pytest.mark.slow
def test_the_guides_timing_on_a_queue(queue, capsys):
    (page,) = ROOT.glob("docs/**/checking.md")
    code = page.read_text("utf-8").partition("## Time it")[2].split("```")[1].removeprefix("python")
    names = {"queue": queue}
    exec(code, names)
    assert [timing.tokens for timing in names["timings"]] == [1, 16]
    assert all(timing.difference < 0.01 for timing in names["timings"])
    assert capsys.readouterr().out.count("GB/s") == 2
