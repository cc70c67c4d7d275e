"""Programs on the C library and on llama.cpp, patched and not, and a model for the latter."""

import functools
import subprocess
from pathlib import Path

import pytest

import repack
from support import c_library
from support.llama_loader import (
    LOGITS_SOURCE,
    assert_telling_logits,
    built_folder,
    link_with_llama,
    preloading,
    run_logits,
)
from support.requirements import require_compiler
from support.tiny_models import write_mixed_model

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """Links a program with the C library, which is compiled once, under sanitizers. `tables` replaces its tables."""
    code = "int LLVMFuzzerTestOneInput(void) { return 0; }"
    require_compiler("clang", "-fsanitize=fuzzer", *c_library.SANITIZED, code=code)
    folder = tmp_path_factory.mktemp("c_library")
    compiler = ["clang", "-g", *c_library.SANITIZED, *c_library.INCLUDES]
    library = [*compiler, *c_library.STRICT, "-fsanitize=fuzzer-no-link", "-c", *c_library.SOURCES]
    subprocess.run(library, cwd=folder, check=True)
    # The hash has a test of its own under sanitizers, and would take most of the time here.
    hashing = [c_library.FOLDER / "rpk_xxh3.c", c_library.FOLDER / "rpk_stripes.c"]
    subprocess.run(["clang", "-O2", "-fsanitize=address", "-c", *hashing], cwd=folder, check=True)

    def link(source, *flags, tables=folder / "rpk_declarations.o"):
        program = tmp_path_factory.mktemp("program") / source.stem
        objects = [path for path in folder.glob("*.o") if path.stem != "rpk_declarations"]
        subprocess.run([*compiler, *flags, source, tables, *objects, "-o", program], check=True)
        return program

    return link


@pytest.fixture(scope="session")
def dump(build):
    """Runs dump.c."""
    program = build(HERE / "dump.c")

    def run(container, way=""):
        command = [program, container, container.with_suffix(".blocks"), way]
        return subprocess.run(command, capture_output=True, text=True)

    return run


@pytest.fixture(scope="session")
def loader_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("loader")


@pytest.fixture(scope="session")
def llama(loader_folder):
    """Runs integrations/llama.cpp/logits.c, with these options and variables."""
    program = link_with_llama(LOGITS_SOURCE, loader_folder)

    def run(model, *options, only_loads=False, **variables):
        out = None if only_loads else loader_folder / "logits.bin"
        return run_logits([program, *options], model, out, **variables)

    return run


@pytest.fixture(scope="session")
def link_stock(tmp_path_factory):
    """Compiles a C file against the unpatched llama.cpp, once."""

    @functools.cache
    def link(code, *flags):
        return link_with_llama(code, tmp_path_factory.mktemp("stock"), *flags, build=built_folder("stock"))

    return link


@pytest.fixture(scope="session")
def preloaded(link_stock, loader_folder):
    """As `llama`, but unpatched, and with the library of `repack run`."""

    def run(model, *options, only_loads=False, **variables):
        command = [link_stock(LOGITS_SOURCE), *options]
        out = None if only_loads else loader_folder / "logits.bin"
        return run_logits(command, model, out, **(preloading() | variables))

    return run


@pytest.fixture(scope="session", params=["patched", "preloaded"])
def either(request):
    """`llama` and `preloaded` in turn, for what must hold of both."""
    return request.getfixturevalue("llama" if request.param == "patched" else "preloaded")


@pytest.fixture(scope="session")
def source(loader_folder):
    return write_mixed_model(loader_folder / "model.gguf")


@pytest.fixture(scope="session")
def stock(llama, source, loader_folder):
    run = llama(source, plan=loader_folder / "plan.json")
    assert_telling_logits(run)
    return run


@pytest.fixture(scope="session")
def plan(stock, loader_folder):
    return loader_folder / "plan.json"


@pytest.fixture(scope="session")
def planned(source, plan, loader_folder):
    """The container that this CPU asked for."""
    return repack.convert(source, loader_folder / "planned.rpk", plan=plan).output


@pytest.fixture(scope="session")
def mixed(source, plan, loader_folder):
    """A container in which each of llama.cpp's buffers has tensors of every route."""
    layouts = {"blk.0.*": "soa", "blk.1.*": "raw"}
    return repack.convert(source, loader_folder / "mixed.rpk", plan=plan, layouts=layouts).output
