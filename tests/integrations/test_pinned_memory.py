"""llama.cpp prefers a GPU's pinned memory to the CPU's layouts, and the line about rebuilt tensors says what helps."""

from pathlib import Path

import pytest

import repack
from support.llama_loader import built_folder, link_with_llama

GPU_SOURCE = Path(__file__).with_name("pinning_gpu.c")
NO_LAYER = ("-g", "0")


@pytest.fixture
def load(either, tmp_path):
    """Loads a model beside the GPU, which is built with these flags, and returns the line about rebuilt tensors."""

    def load(model, *options, gpu_flags=()):
        internals = built_folder() / "llama.cpp" / "ggml" / "src"
        gpu = link_with_llama(GPU_SOURCE, tmp_path, "-shared", "-fPIC", f"-I{internals}", *gpu_flags)
        run = either(model, *NO_LAYER, *options, only_loads=True, GGML_BACKEND_PATH=str(gpu))
        assert run.logits is not None and "GPU0" in run.log, run.log[-2000:]
        return "".join(line for line in run.said if "rebuilding" in line)

    return load


def test_the_line_names_the_option_that_mends_it(load, planned):
    line = load(planned)
    assert "GPU0" in line and "--no-host" in line and "--device none" in line
    assert not load(planned, "-H")


def test_a_gpu_without_pinned_memory_leaves_the_cpu_its_layouts(load, planned):
    assert not load(planned, gpu_flags=["-DLIKE_METAL"])
    line = load(planned, "-n", gpu_flags=["-DLIKE_METAL"])
    assert line and "--no-host" not in line


def test_the_option_is_not_named_where_the_cpu_would_not_take_the_layouts(load, source, tmp_path):
    line = load(repack.convert(source, tmp_path / "model.rpk", target="opencl").output)
    assert line and "--no-host" not in line
