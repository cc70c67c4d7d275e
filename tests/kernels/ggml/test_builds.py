"""What --runtime may name, and what it says when that cannot serve."""

import os
import shutil
import subprocess

import pytest

import repack
from repack.kernels.ggml import session
from support.agent import build
from support.commands import command
from support.llama_cpp import llama_cpp, llama_cpp_prefix
from support.requirements import require_compiler
from support.runner import RUNNER_SOURCE, link_flags, plain_libraries, repacking_libraries, runtime


def cpu_of(name):
    return next(info for info in repack.devices(runtime=name).devices if info.name == "CPU")


def refusal(name):
    run = command("devices", "--runtime", name)
    assert run.code == 4, run
    return run.err


def compile_c(output, code, *flags):
    require_compiler("cc")
    output.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["cc", "-xc", "-", "-o", output, *flags], input=code.encode(), check=True)
    return output


def test_a_build_is_found_from_its_prefix_its_programs_and_a_link_on_the_path(tmp_path, monkeypatch):
    expected, program = cpu_of(runtime()), llama_cpp("bin/llama-server")
    assert (expected.api, expected.type) == ("ggml", "cpu") and expected.platform.startswith("CPU backend of ggml ")
    (tmp_path / "my-server").symlink_to(program)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    for name in llama_cpp_prefix(), program.parent, program, "my-server":
        assert cpu_of(str(name)).platform == expected.platform


@pytest.mark.parametrize(("place", "named"), [("my llama/build/bin", "my llama"), ("llama_cpp/lib", "llama_cpp")])
def test_a_build_that_was_moved_is_found_under_a_checkout_or_a_python_package(place, named, tmp_path):
    (tmp_path / place).mkdir(parents=True)
    for library in repacking_libraries().glob("libggml*"):
        shutil.copy(library, tmp_path / place, follow_symlinks=False)
    assert cpu_of(str(tmp_path / named)).type == "cpu"

    for library in (tmp_path / place).glob("libggml-cpu*"):  # its own is loaded, and not the one that it was made with
        library.unlink()
        library.write_text("no library")
    assert "libggml-cpu" in refusal(tmp_path / named)


def test_what_is_no_build_is_refused_with_its_cause(tmp_path):
    assert "no such folder or file" in refusal(tmp_path / "nowhere")
    assert "no program on the PATH" in refusal("llama-nowhere")
    assert "holds no ggml library; name the folder" in refusal(tmp_path)
    (tmp_path / "CMakeLists.txt").touch()
    assert "build it first" in refusal(tmp_path)
    for name in "build-cpu", "build-cuda":
        compile_c(tmp_path / name / "bin" / "libggml.so", "int unrelated;", "-shared")
    assert "several builds" in refusal(tmp_path)
    assert "lacks the function ggml_init" in refusal(runtime(libraries=tmp_path / "build-cpu"))


def test_a_static_build_is_refused_and_its_program_is_not_started(tmp_path):
    code = '#include <stdio.h>\nint main(void) { return !fopen("started", "w") + puts("GGML_ASSERT(%s) failed"); }'
    program = compile_c(tmp_path / "bin" / "llama-cli", code.replace("started", str(tmp_path / "started")))
    for name in program, tmp_path:
        assert all(words in refusal(name) for words in ("static build", "BUILD_SHARED_LIBS", "repack agent --ggml"))
    assert not (tmp_path / "started").exists()


def test_an_installation_without_a_compiler_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(session, "SHIPPED_RUNNER", tmp_path / "repack-runner")
    assert "installed without a C compiler" in refusal(plain_libraries())


def test_a_ggml_whose_structs_differ_is_refused():
    runner = build("cc", RUNNER_SOURCE, "-DGGML_MAX_NAME=128", *link_flags(plain_libraries()))
    assert "struct ggml_tensor differs" in refusal(runner)


def test_a_runner_of_an_older_release_is_refused():
    message = refusal("sh -c 'echo repack-runner protocol 1; cat'")
    assert "too old" in message and "the folder of your ggml's libraries" in message


def test_the_printed_source_builds_alone_and_with_ggml_s_headers_on_the_path(tmp_path):
    flags = f"-I{llama_cpp_prefix() / 'include'}", "-Wl,--as-needed", *link_flags(plain_libraries())
    runner = compile_c(tmp_path / "runner", command("agent", "--ggml").out, *flags)
    assert cpu_of(f"{runner} --backends {llama_cpp_prefix() / 'bin'}").platform == cpu_of(runtime()).platform
    assert "usage: runner" in subprocess.run([runner, "--fast"], capture_output=True, text=True).stderr
