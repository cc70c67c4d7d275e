"""Every architecture that llama.cpp 1.0 can save a tiny model of gives the same logits from a container."""

import subprocess

import pytest
from upstream import builds

import repack
from support.llama_loader import link_with_llama, preloading
from support.paths import ROOT
from support.steps import STEPS_SOURCE, run_steps

pytestmark = pytest.mark.upstream
LEAST_MODELS = 145


@pytest.fixture(scope="module")
def build():
    return builds.stock(
        "tests", "test-llama-archs", "-DGGML_AVX2=ON", "-DLLAMA_BUILD_COMMON=ON", "-DLLAMA_BUILD_TESTS=ON"
    )


def test_every_architecture_gives_the_logits_of_its_gguf(build, tmp_path):
    programs = build / "build" / "bin"
    (tmp_path / "f32").mkdir()
    subprocess.run([programs / "test-llama-archs", "-s", "1", "-o", tmp_path / "f32"], capture_output=True, check=True)
    quantize = link_with_llama(ROOT / "tests" / "integrations" / "quantize.c", tmp_path, build=build)
    steps = link_with_llama(STEPS_SOURCE, tmp_path, build=build)
    source, container = tmp_path / "model.gguf", tmp_path / "model.rpk"

    def logits(model, **variables):
        return run_steps([steps], tmp_path / "logits.bin", f"load={model}", "run=0", **variables).logits

    compared, different = [], []
    for original in sorted((tmp_path / "f32").iterdir()):
        is_quantized = subprocess.run([quantize, original, source], capture_output=True).returncode == 0
        original.unlink()
        expected = logits(source) if is_quantized else None
        if not expected:
            print(f"{original.stem} does not run as a GGUF")
            continue
        compared.append(original.stem)
        for choice in {"runtime": str(programs)}, {"target": "opencl-full"}:
            repack.convert(source, container, force=True, **choice)
            if logits(container, **preloading()) != expected:
                different.append((original.stem, choice))
    print(f"{len(compared)} models were compared")
    assert not different
    assert len(compared) >= LEAST_MODELS
