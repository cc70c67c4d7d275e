"""examples/load.c follows launches.json, and must give the library's results to the bit."""

import json
import shlex
import subprocess

import numpy as np
import pytest

import repack
from repack.kernels import launch_limits
from support import agent, c_library
from support.containers import container_of
from support.devices import Recording, in_this_process
from support.gguf_files import STRING, U32, entry, write_gguf
from support.paths import ROOT
from support.products import activations
from support.requirements import require_compiler
from support.tensors import weights

EXPERTS_PER_TOKEN = 2


@pytest.fixture(scope="module")
def load_c(tmp_path_factory):
    """Runs the example, on pyopencl's driver."""
    require_compiler("cc", headers=["CL/cl.h"])
    program = tmp_path_factory.mktemp("load") / "load"
    sources = [ROOT / "examples" / "load.c", *c_library.SOURCES]
    subprocess.run(["cc", *c_library.STRICT, *c_library.INCLUDES, *sources, "-o", program, agent.loader()], check=True)

    def run(path, *arguments, x=(), flags=(), settings=()):
        command = shlex.split(agent.command(*settings, program, *flags, path, path.parent / "kernels", *arguments))
        numbers = " ".join(f"{value:.9g}" for value in np.ravel(x))
        return subprocess.run(command, input=numbers, capture_output=True, text=True)

    return run


def container(folder, *tensors, **options):
    entries = [entry("general.architecture", STRING, "llama"), entry("llama.expert_used_count", U32, EXPERTS_PER_TOKEN)]
    return repack.convert(write_gguf(folder / "m.gguf", tensors, entries), **options).output


def exported(path, device, tokens, only=None):
    with in_this_process(device, only):
        repack.export_kernels(path, path.parent / "kernels", launches=True, tokens=tokens)
    return json.loads((path.parent / "kernels" / "launches.json").read_text("utf-8"))


def assert_same_bits(load_c, path, name, device, tokens, row_per_pick=False, kernel=None):
    tensor = repack.open(path).tensors[name]
    ids = None
    if len(tensor.shape) == 3:
        ids = np.random.default_rng(0).integers(0, tensor.shape[0], (tokens, EXPERTS_PER_TOKEN))
    x = activations(ids.size if row_per_pick else tokens, tensor.shape[-1])
    done = load_c(path, name, *([] if ids is None else ids.flat), x=x)
    assert done.returncode == 0, done.stderr
    expected = device.opened().load(tensor).multiply(x, ids, kernel=kernel)
    assert np.array_equal(np.array(done.stdout.split(), np.float32), expected.reshape(-1))


def test_both_ends_of_each_products_range(load_c, tmp_path, device_for):
    bank = weights("blk.0.ffn_up_exps.weight", "q8_0", (3, 70, 1056))
    path = container(tmp_path, weights("blk.0.attn_q.weight", "q8_0", (70, 1056)), bank, layouts={"*": "moe"})
    device = Recording(device_for("opencl"))
    description = exported(path, device, tokens=200)
    for name, index in description["tensors"].items():
        ranges = {each["product"]: each["tokens"] for each in description["products"][index]["ranges"]}
        assert len(ranges) > 1
        for first, last in ranges.values():
            assert_same_bits(load_c, path, name, device, first)
            assert_same_bits(load_c, path, name, device, last, row_per_pick=name == bank.name)


@pytest.mark.slow
def test_planes_among_others(load_c, tmp_path, device_for):
    long_name = "a" * 50 + "_exps.weight"  # its planes cannot be named after it
    bank, head = weights(long_name, "q5_k", (3, 70, 2304)), weights("token_embd.weight", "q4_0", (512, 512))
    # This target stores a tied head raw too, before its planes; moe.q5_k has planes that no kernel reads.
    path = container(tmp_path, head, bank, target="llama.cpp-1.0-adreno8", layouts={long_name: "moe"})
    assert {"raw", "q"} <= set(repack.open(path).tensors[head.name].planes)
    device = Recording(device_for("opencl"))
    exported(path, device, tokens=1)
    for name in long_name, head.name:
        assert_same_bits(load_c, path, name, device, tokens=1)


@pytest.mark.parametrize(
    ("family", "kernel", "is_strided"), [("moe", "matmul_dp4a+image", False), ("noshuffle", "matmul_dp4a", True)]
)
def test_a_tensor_in_parts_and_short_launches(family, kernel, is_strided, load_c, tmp_path, device_for, monkeypatch):
    monkeypatch.setattr(launch_limits, "launch_budget", lambda info: 3 * 64 * 32 * 352)
    path = container(tmp_path, weights("t", "q8_0", (700, 352)), layouts={"*": family})
    device = Recording(device_for("opencl"), max_buffer=128 << 10)
    (product,) = exported(path, device, tokens=40, only=[kernel])["products"]
    assert any(plane["offset"] for plane in product["planes"]) and (product["planes"][0]["runs"] > 1) == is_strided
    assert 3 in (launch["most_groups"] for launch in product["ranges"][-1]["launches"])
    assert_same_bits(load_c, path, "t", device, tokens=40, kernel=kernel)


def test_a_raw_tensor_experts_for_a_matrix_and_a_missing_driver_are_named(load_c, tmp_path, device_for):
    path = container(tmp_path, weights("t.weight", "q8_0", (70, 352)), weights("norm.weight", "f32", (352,)))
    exported(path, Recording(device_for("opencl")), tokens=1)
    x = np.ones(352)
    assert "norm.weight is raw" in load_c(path, "norm.weight", x=x).stderr
    assert "is no bank" in load_c(path, "t.weight", 0, x=x).stderr
    no_drivers = [f"OCL_ICD_VENDORS={tmp_path}", f"PYOPENCL_HOME={tmp_path}"]
    assert "no OpenCL device" in load_c(path, "t.weight", x=x, settings=no_drivers).stderr


def test_wrong_input_is_refused(load_c, tmp_path, device_for):
    path = container(tmp_path, weights("t_exps.weight", "q8_0", (3, 70, 352)), layouts={"*": "moe"})
    description, x = exported(path, Recording(device_for("opencl")), tokens=1), np.ones(352)
    assert float(load_c(path, "t_exps.weight", 0, 1, x=x, flags=["--time"]).stdout) > 0

    def assert_refused(words, *arguments, x=x):
        done = load_c(*arguments, x=x)
        assert (done.returncode, done.stdout) == (1, "") and words in done.stderr

    assert_refused("m.gguf is a GGUF, but no container", tmp_path / "m.gguf", "t")
    assert_refused("no tensor t1", path, "t1")
    assert_refused("experts 0 to 2", path, "t_exps.weight", 0, 3)
    assert_refused("name 2 experts", path, "t_exps.weight", 0)
    assert_refused("give 352 numbers", path, "t_exps.weight", 0, 1, x=x[1:])
    assert_refused("a row for each token", path, "t_exps.weight", 0, 1, x=[x] * 3)
    assert_refused("ends at N=1, and this is N=2", path, "t_exps.weight", 0, 1, 0, 1, x=[x] * 2)

    other, _ = container_of(tmp_path, "moe.q8_0")
    assert_refused("no product for t0, in moe.q8_0", other, "t0")
    (product,) = description["products"]
    for text, words in [
        (json.dumps(description)[:-20], "malformed"),
        (json.dumps(description | {"format": 2}), "newer format"),
        (json.dumps(description | {"device": {"name": 'a "phone"'}}), 'device "a "phone"", which is not here'),
        (json.dumps(description | {"products": [product | {"shape": [3, 64, 352]}]}), "export the kernels again"),
    ]:
        (tmp_path / "kernels" / "launches.json").write_text(text, "utf-8")
        assert_refused(words, path, "t_exps.weight", 0, 1)
