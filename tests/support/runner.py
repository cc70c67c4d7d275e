"""Gives what --runtime takes: the llama.cpp of the tests as it is, or a runner in which faults are planted."""

import shlex

from repack.kernels.ggml.session import SHIPPED_RUNNER
from support.agent import STRICT, TESTS, build
from support.llama_cpp import llama_cpp, llama_cpp_prefix
from support.llama_loader import built_folder
from support.requirements import require

RUNNER_SOURCE = TESTS.parent / "kernels" / "ggml" / "runner" / "main.c"
_WRAPPED = (
    "ggml_backend_tensor_set",
    "ggml_backend_graph_compute",
    "ggml_backend_dev_supports_op",
    "ggml_backend_dev_offload_op",
    "ggml_backend_dev_type",
    "ggml_backend_buft_is_host",
    "ggml_backend_reg_get_proc_address",
)
_ONE_THREAD = ("--threads", "1")  # ggml's threads spin while they wait, and other tests need the cores


def plain_libraries():
    """conda-forge's, which repack nothing on x86, and have BLAS."""
    return llama_cpp("lib/libggml.*").parent


def repacking_libraries():
    """The patched build, which is compiled for this CPU."""
    return built_folder() / "build" / "bin"


def link_flags(libraries):
    # The libraries may need newer ones than the system has, which lie beside them.
    return f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lggml", "-lggml-base", "-pthread"


def runtime(*options, libraries=None):
    require(SHIPPED_RUNNER.exists(), "the runner, which is compiled when repack is installed")
    return shlex.join([str(libraries or plain_libraries()), *_ONE_THREAD, *options])


def faulty_runtime(*options, repacking=False, **faults):
    """See faulty_ggml.c for the faults. This runner is linked with its ggml, and sends its data in frames."""
    if repacking:
        libraries = backends = repacking_libraries()
        include = built_folder() / "llama.cpp" / "ggml" / "include"
    else:
        libraries, include = plain_libraries(), llama_cpp("include/ggml-backend.h").parent
        backends = next(llama_cpp_prefix().glob("*/libggml-cpu*")).parent
    planted = build("cc", TESTS / "support" / "faulty_ggml.c", "-c", "-isystem", str(include))
    wraps = [f"-Wl,--wrap={function}" for function in _WRAPPED]
    program = build("cc", RUNNER_SOURCE, *STRICT, str(planted), *wraps, *link_flags(libraries))
    variables = [f"{name}={value}" for name, value in faults.items()]
    return shlex.join(["env", *variables, str(program), *_ONE_THREAD, "--backends", str(backends), *options])
