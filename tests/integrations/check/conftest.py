"""A program on the stock llama.cpp, tiny models for it, and a second device with faults."""

import contextlib
import functools

import pytest

from support.checked_runs import (
    FAULTY_BACKEND,
    PROMPT_LIBRARIES,
    PROMPT_SOURCE,
    link_preloadable,
    run_checked,
    write_loud_model,
)
from support.llama_cpp import llama_cpp
from support.llama_loader import built_folder, link_with_llama, link_with_unpatched_llama
from support.rpc import rpc_server
from support.tiny_models import Tiny, write_model


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("check")


@pytest.fixture(scope="session")
def prompt(folder):
    return link_with_llama(PROMPT_SOURCE, folder, *PROMPT_LIBRARIES, build=built_folder("stock"))


@pytest.fixture(scope="session")
def conda_prompt(tmp_path_factory):
    """It has Vulkan and BLAS. Unlike the stock build it is optimised, and so does not abort on NaN."""
    llama_cpp("lib/libggml-vulkan.so")
    return link_with_unpatched_llama(PROMPT_SOURCE, tmp_path_factory.mktemp("conda"), *PROMPT_LIBRARIES)


@pytest.fixture(scope="session")
def faulty_backend(folder):
    return str(link_preloadable(FAULTY_BACKEND, folder))


@pytest.fixture(scope="session")
def dense(folder):
    return write_model(folder / "dense.gguf", Tiny("llama", "smollm"))


@pytest.fixture(scope="session")
def experts(folder):
    return write_model(folder / "experts.gguf", Tiny("granitemoe", "smollm"))


@pytest.fixture(scope="session")
def loud(folder):
    return write_loud_model(folder / "loud.gguf")


@pytest.fixture
def checked(prompt):
    return functools.partial(run_checked, prompt)


@pytest.fixture
def device(faulty_backend):
    """Starts an RPC server with the settings of faulty_backend.c, and gives prompt.c's setting for it."""
    with contextlib.ExitStack() as servers:
        yield lambda **faults: "rpc=" + servers.enter_context(rpc_server(LD_PRELOAD=faulty_backend, **faults))
