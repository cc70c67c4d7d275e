"""Under qemu, llama.cpp, patched or preloaded, maps the containers of both Arm targets, and gives the GGUF's logits."""

import shutil

import pytest
from upstream import builds
from upstream.cpus import DOTPROD, I8MM

import repack
from support.containers import flip
from support.llama_loader import (
    LOGITS_SOURCE,
    SKIP_CHECKS,
    assert_refused,
    assert_same_logits,
    assert_telling_logits,
    run_logits,
)
from support.tiny_models import Mixed, write_mixed_model

pytestmark = pytest.mark.upstream
LEAST_SAVING = 0.9  # of the planes' bytes


@pytest.fixture(scope="module", params=[DOTPROD, I8MM], ids=lambda cpu: cpu.name)
def cpu(request):
    return request.param


@pytest.fixture(scope="module", params=["patched", "preloaded"])
def llama(request, cpu, tmp_path_factory):
    """Runs logits.c. Only the CPU backend depends on the instructions, so both kinds share the other libraries."""
    folder = tmp_path_factory.mktemp(cpu.name)
    make = builds.patched if request.param == "patched" else builds.stock
    command = cpu.command(LOGITS_SOURCE, folder, DOTPROD.build("llama", make))
    backend = cpu.build("ggml-cpu", make) / "build" / "bin"
    if request.param == "preloaded":
        command[1:1] = ["-E", f"LD_PRELOAD={cpu.preload(folder)}"]  # for the emulated program, and not for qemu

    def run(model, out=folder / "logits.bin", **variables):
        return run_logits(command, model, out, LD_LIBRARY_PATH=str(backend), **variables)

    return run


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_mixed_model(tmp_path_factory.mktemp("arm") / "model.gguf")


@pytest.fixture(scope="module")
def stock(llama, source):
    run = llama(source)
    assert_telling_logits(run)
    return run


@pytest.fixture(scope="module")
def container(cpu, source):
    return repack.convert(source, source.with_name(f"{cpu.name}.rpk"), target=cpu.target).output


def laid_out(container):
    return {tensor.name: tensor for tensor in repack.inspect(container).tensors if tensor.layout != "raw"}


def test_the_target_has_the_layouts_that_llama_cpp_makes(stock, container):
    assert stock.repacked
    assert {name: tensor.layout for name, tensor in laid_out(container).items()} == stock.repacked


def test_the_container_gives_the_logits_of_the_gguf(llama, stock, container):
    run = llama(container, REPACK_REQUIRE_MAPPED="1")
    assert_same_logits(run, stock)
    assert not run.repacked


def test_the_planes_are_mapped(cpu, llama, tmp_path):
    """The figures include the megabytes in which qemu keeps translated code, so the head is large and not hashed."""
    source = write_mixed_model(tmp_path / "model.gguf", Mixed(vocabulary=1 << 18))
    container = repack.convert(source, target=cpu.target).output
    usual, mapped = (llama(model, out=None, **SKIP_CHECKS).figures["anonymous_bytes"] for model in (source, container))
    assert usual - mapped > LEAST_SAVING * sum(tensor.planes[-1].nbytes for tensor in laid_out(container).values())


def test_a_flipped_bit_is_refused_and_would_change_the_logits(llama, stock, container, tmp_path):
    damaged = tmp_path / "damaged.rpk"
    shutil.copy(container, damaged)
    interleaved = laid_out(container)["token_embd.weight"].planes[-1]
    flip(damaged, interleaved.offset + interleaved.nbytes - 1)
    assert_refused(llama(damaged), "does not match its digest")
    unchecked = llama(damaged, **SKIP_CHECKS)
    differs = unchecked.logits != stock.logits
    assert unchecked.logits and differs


def test_a_container_for_the_other_cpu_is_rebuilt(cpu, llama, source, stock, tmp_path):
    other = I8MM if cpu == DOTPROD else DOTPROD
    run = llama(repack.convert(source, tmp_path / "model.rpk", target=other.target).output)
    assert_same_logits(run, stock)
    assert run.count("rebuilding N")
