"""Unpatched builds of llama.cpp 1.0 and of older versions, under `repack run`."""

import os
import subprocess
import sys

import pytest
from upstream import builds
from upstream.gpu_models import real_model

import repack
from repack.planning.targets import TARGETS
from support.llama_loader import (
    assert_same_logits,
    assert_telling_logits,
    link_with_llama,
    link_with_unpatched_llama,
    preloading,
)
from support.steps import STEPS_SOURCE, run_steps
from support.tiny_models import Mixed, write_mixed_model

pytestmark = pytest.mark.upstream
_OLD_TYPES = tuple(kind for kind in Mixed().types if kind not in ("q1_0", "q2_0"))
_OPTIMISED = ("-DGGML_AVX2=ON", "-DCMAKE_C_FLAGS=-O1")  # for the real model
_COMPLETE = """
import sys, llama_cpp
print(llama_cpp.Llama(sys.argv[1], verbose=False)("The capital of France is", max_tokens=6, temperature=0)["choices"])
"""


def build_of(version):
    return builds.stock("avx2", "llama", *_OPTIMISED, version=version)


@pytest.fixture(scope="module", params=[*builds.RELEASES, "conda-forge"])
def version(request):
    return request.param


@pytest.fixture(scope="module")
def steps(version, tmp_path_factory):
    folder = tmp_path_factory.mktemp(version)
    if version == "conda-forge":
        program = link_with_unpatched_llama(STEPS_SOURCE, folder)
    else:
        program = link_with_llama(STEPS_SOURCE, folder, build=build_of(version))
    return lambda *steps, **variables: run_steps([program], folder / "logits.bin", *steps, **variables)


@pytest.fixture(scope="module", params=["generated", "granite-Q4_K_M"])
def source(request, tmp_path_factory):
    if request.param != "generated":
        return real_model(request.param)
    return write_mixed_model(tmp_path_factory.mktemp("stock") / "model.gguf", Mixed(_OLD_TYPES))


@pytest.fixture(scope="module")
def expected(steps, source):
    run = steps(f"load={source}", "run=0")
    assert_telling_logits(run)
    return run


@pytest.mark.parametrize("target", TARGETS)
def test_every_target_gives_the_logits_of_the_gguf(target, steps, source, expected, convert):
    container = convert(source, target=target)
    assert_same_logits(steps(f"cancel={container}", f"load={container}", "run=0", **preloading()), expected)


def test_a_checked_run_passes_with_the_same_logits(steps, source, expected):
    run = steps(f"load={source}", "run=0", **repack.run_environment(check=True, base={}))
    assert_same_logits(run, expected)
    assert run.said[-1].startswith("repack: OK")


def test_the_container_that_a_build_asks_for_is_mapped(version, steps, source, expected, convert):
    if version == "conda-forge":
        pytest.skip("it repacks nothing")
    container = convert(source, runtime=str(build_of(version) / "build" / "bin"))
    run = steps(f"load={container}", "run=0", REPACK_REQUIRE_MAPPED="1", **preloading())
    assert_same_logits(run, expected)
    assert expected.repacked and not run.repacked


@pytest.mark.parametrize("version", builds.RELEASES)
def test_llama_cpp_python_runs_a_container(version, convert, tmp_path):
    build, source = build_of(version), real_model("smol-Q4_K_M")
    needs = ["diskcache", "jinja2", "typing-extensions"]
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--target", tmp_path, *needs], check=True)
    variables = {"PYTHONPATH": f"{build}:{tmp_path}", "LLAMA_CPP_LIB_PATH": str(build / "build" / "bin")}

    def completion(model, *starter):
        command = [*starter, sys.executable, "-c", _COMPLETE, model]
        return subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, check=True).stdout

    container = convert(source, runtime=variables["LLAMA_CPP_LIB_PATH"])
    expected = completion(source)
    assert b"Paris" in expected
    assert completion(container, sys.executable, "-m", "repack", "run", "--require-mapped") == expected
    assert completion(container, sys.executable, "-m", "repack", "run", "--check") == expected
