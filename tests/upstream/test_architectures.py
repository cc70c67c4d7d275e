"""Every architecture that llama.cpp 1.0 can save a tiny model of runs from a container, and passes `run --check`."""

import subprocess

import pytest
from upstream import builds

import repack
from support.checked_runs import PROMPT_LIBRARIES, PROMPT_SOURCE, plain_logits, run_checked
from support.llama_loader import link_with_llama, preloading
from support.paths import ROOT
from support.rpc import rpc_server

pytestmark = pytest.mark.upstream
LEAST_MODELS = 145


@pytest.fixture(scope="module")
def build():
    options = ["-DGGML_AVX2=ON", "-DGGML_RPC=ON", "-DLLAMA_BUILD_COMMON=ON", "-DLLAMA_BUILD_TESTS=ON"]
    return builds.stock("tests", "test-llama-archs", *options)


@pytest.fixture(scope="module")
def models(build, tmp_path_factory):
    """In Q4_0."""
    originals, folder = tmp_path_factory.mktemp("f32"), tmp_path_factory.mktemp("q4_0")
    maker = build / "build" / "bin" / "test-llama-archs"
    subprocess.run([maker, "-s", "1", "-o", originals], capture_output=True, check=True)
    quantize = link_with_llama(ROOT / "tests" / "integrations" / "quantize.c", folder, build=build)
    for original in originals.iterdir():
        subprocess.run([quantize, original, folder / original.name], capture_output=True, check=True)
        original.unlink()
    return sorted(folder.glob("*.gguf"))


@pytest.fixture(scope="module")
def prompt(build, tmp_path_factory):
    return link_with_llama(PROMPT_SOURCE, tmp_path_factory.mktemp("prompt"), *PROMPT_LIBRARIES, build=build)


def test_every_architecture_gives_the_logits_of_its_gguf(build, prompt, models, tmp_path):
    container = tmp_path / "model.rpk"

    def logits(model, **variables):
        return plain_logits(prompt, model, "tokens=5", "more=1", **variables)

    compared, different = [], []
    for source in models:
        if not (expected := logits(source)):
            print(f"{source.stem} does not run as a GGUF")
            continue
        compared.append(source.stem)
        for choice in {"runtime": str(build / "build" / "bin")}, {"target": "opencl-full"}:
            repack.convert(source, container, force=True, **choice)
            if logits(container, **preloading()) != expected:
                different.append((source.stem, choice))
    print(f"{len(compared)} models were compared")
    assert not different
    assert len(compared) >= LEAST_MODELS


@pytest.mark.parametrize("over_rpc", [False, True], ids=["cpu", "rpc"])
def test_the_check_raises_only_a_true_alarm(over_rpc, prompt, models):
    """docs/internals/runtime-findings.md traces that one."""
    checked, alarms = [], {}
    with rpc_server() as endpoint:
        settings = ["tokens=5", "more=1", *([f"rpc={endpoint}"] if over_rpc else [])]
        for model in models:
            if not (expected := plain_logits(prompt, model, *settings)):
                continue
            run = run_checked(prompt, model, *settings)
            checked.append(model.stem)
            assert run.logits == expected, model.stem
            if not run.check.ok:
                alarms[model.stem] = {(fault.weights, fault.remedy) for fault in run.check.faults}
                assert run_checked(prompt, model, *settings, "repack=0").check.ok
    print(f"{len(checked)} models were checked, with alarms in {', '.join(alarms)}")
    assert set().union(*alarms.values()) == {("blk.0.attn_k_b.weight", "--no-repack")}
    assert len(checked) >= LEAST_MODELS
