"""The reference in C agrees with the gguf package, and both it and the one in NumPy with sums in f64."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import repack
from repack.formats.decoding import dequantize
from repack.formats.geometry import Dims
from repack.formats.types import TYPES
from repack.verification.on_host import c_reference, reference
from repack.verification.on_host.weights import Weights, is_checkable
from repack.verification.synthetic import random_blocks
from support.black_boxes import kernel, like_a_model, place
from support.commands import python
from support.requirements import require, require_compiler

CHECKABLE = [name for name, kind in TYPES.items() if is_checkable(kind)]
IN_C = [name for name in CHECKABLE if c_reference.knows(TYPES[name])]
LEAST = reference.LeastStep(share=0.006, absolute=3e-7, scale_underflow=2.0)
needs_c = pytest.mark.skipif(not c_reference.extension, reason="the reference in C was not built")


@pytest.fixture(params=[pytest.param("c", marks=needs_c), "numpy"])
def either_reference(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(c_reference, "extension", None)
    monkeypatch.setattr(reference, "_C_SLAB", 2000)  # several slabs, on several threads
    monkeypatch.setattr(reference, "_NUMPY_SLAB", 2000)


def awkward_columns(kind):
    """More than one run of 256, and where the type allows it not a whole number of them."""
    return 512 + kind.weights * (1 if kind.weights > 1 else 37)


@needs_c
def test_c_knows_the_types_of_common_models():
    assert {"f16", "bf16", "q4_0", "q8_0", "q4_k", "q6_k", "iq4_xs", "mxfp4"} <= set(IN_C)


@pytest.mark.parametrize("name", IN_C)
def test_c_decodes_any_bytes_as_the_gguf_package_does(name):
    kind = TYPES[name]
    dims = Dims(1, 700, awkward_columns(kind))
    blocks = np.random.default_rng(0).integers(0, 256, kind.tensor_bytes(dims), np.uint8)
    decoded = Weights(kind, dims, blocks).decode(slice(None), range(dims.columns))
    right = dequantize(kind, blocks).reshape(decoded.shape)
    is_finite = np.isfinite(right)
    assert np.array_equal(np.isfinite(decoded), is_finite)
    assert np.array_equal(decoded[is_finite], right[is_finite])


@pytest.mark.parametrize("name", CHECKABLE)
def test_the_survey_and_the_sums_are_right(name, either_reference):
    kind, rng = TYPES[name], np.random.default_rng(0)
    dims = Dims(3, 11, awkward_columns(kind))
    blocks = random_blocks(kind, dims, rng)
    blocks[1, 4] = 0
    weights = Weights(kind, dims, blocks)
    right = dequantize(kind, blocks).reshape(dims).astype(np.float64)
    of_runs = weights.magnitudes(slice(None), range(dims.columns))
    sizes, steps, losses = (array.repeat(weights.weights_per_scale, axis=1).reshape(dims) for array in of_runs)
    shows = steps > LEAST.share * sizes + LEAST.absolute + LEAST.scale_underflow * losses

    survey = reference.survey(weights, LEAST)
    assert survey == (pytest.approx(sizes.max()), np.abs(right).max(), 1, np.count_nonzero(~shows & (steps > 0)))

    vectors = rng.standard_normal((2, dims.columns), np.float32)
    windows = [(0, 0, dims.columns), (1, 0, dims.columns), (1, 256, 288), (0, 300, 301), (1, 5, dims.columns - 3)]
    experts = np.array([0, 0, 0, 2, 2])
    sums = reference.multiply(weights, LEAST, vectors, np.array(windows, np.int32), experts)
    for index, (expert, (vector, start, stop)) in enumerate(zip(experts, windows, strict=True)):
        x, window = vectors[vector, start:stop], np.s_[expert, :, start:stop]
        assert sums.sizes[index] == pytest.approx(sizes[window] @ np.abs(x), rel=1e-5)
        assert (np.abs(sums.expected[index] - right[window] @ x) <= 1e-6 * sums.sizes[index]).all()
        assert np.array_equal(sums.steps[index], np.where(shows, steps, np.inf)[window].min(axis=1))


@pytest.mark.parametrize("name", ["f16", "q8_0", "q4_k"])
@pytest.mark.parametrize("half", [0x7C00, 0x7E00], ids=["infinity", "NaN"])
def test_a_number_that_is_not_finite_shows_in_the_survey(name, half, either_reference):
    kind, dims = TYPES[name], Dims(1, 20, 512)
    blocks = random_blocks(kind, dims, np.random.default_rng(0))
    blocks[0, 13, kind.row_bytes(256) :].view("<u2")[0] = half
    assert not np.isfinite(reference.survey(Weights(kind, dims, blocks), LEAST).largest_size)


def test_check_passes_and_fails_with_either_reference(either_reference):
    tensor, values = like_a_model((3, 9, 320))
    assert repack.check(tensor, kernel(values), batches=[1, 33]).ok
    assert not repack.check(tensor, lambda *call: kernel(values)(*call) * np.nan, batches=1).ok
    values[2, 8, 300] += np.abs(values[2, 8, 288:]).max() / 127
    assert place(repack.check(tensor, kernel(values), batches=[1, 33]).failures[0]) == (2, 8, 300)


@needs_c
def test_c_refuses_buffers_that_do_not_fit():
    row_format, blocks = c_reference.RowFormat("q8_0", 64), np.zeros((2, 68), np.uint8)
    vectors, sums = np.zeros((1, 64), np.float32), tuple(np.zeros((3, 1, 2), np.float32))
    for window, first_row in ((1, 0, 64), 0), ((0, 0, 65), 0), ((0, -1, 5), 0), ((0, 0, 64), 1):
        with pytest.raises(ValueError, match="do not fit"):
            c_reference.multiply(row_format, blocks, vectors, np.array([window], np.int32), sums, first_row)
    with pytest.raises(ValueError, match="do not fit"):
        c_reference.survey(row_format, blocks.reshape(-1)[:-1])
    with pytest.raises(ValueError, match="do not fit"):
        c_reference.worst_errors(*sums, position=np.array([1]), pair=np.array([0]))


UNDER_SANITIZERS = """
import importlib.util, sys, pytest
from repack.verification.on_host import c_reference
spec = importlib.util.spec_from_file_location("_reference", sys.argv[1])
c_reference.extension = importlib.util.module_from_spec(spec)
sys.exit(pytest.main([sys.argv[2], "-q", "-p", "no:cacheprovider", "-k", "not sanitizers and not numpy"]))
"""


@pytest.mark.slow
def test_c_is_clean_under_the_sanitizers(tmp_path):
    require(sys.platform == "linux", "Linux")
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover", "-isystem", sysconfig.get_paths()["include"]]
    require_compiler("gcc", *flags, headers=["Python.h"])
    sources, library = sorted(Path(c_reference.__file__).parent.rglob("*.c")), tmp_path / "_reference.so"
    require(sources, "the reference's sources")
    subprocess.run(
        ["gcc", *flags, "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", *sources, "-o", library], check=True
    )
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    run = python(UNDER_SANITIZERS, library, __file__, env={"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"})
    assert run.returncode == 0, run
