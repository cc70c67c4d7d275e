"""`repack run` hands the process over to the user's program, or says why the library would not reach it."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

import repack
from repack.kernels.ggml import preload
from support.commands import cli
from support.llama_cpp import llama_cpp
from support.llama_loader import preloading
from support.tiny_models import Tiny, write_model

RUN = [sys.executable, "-m", "repack", "run"]


@pytest.fixture(autouse=True)
def library():
    return preloading()["LD_PRELOAD"]


def test_a_tiny_container_completes_a_prompt_as_its_gguf_does(tmp_path):
    source = write_model(tmp_path / "model.gguf", Tiny("llama", "smollm"))
    program, options = llama_cpp("bin/llama-completion"), ["-p", "the tide", "-n", "12", "--temp", "0", "-t", "1"]

    def complete(model, *starter):
        """It saves the tokens and the cache, and may exit before it has printed all its text."""
        state = model.with_name(model.name + ".state")
        command = [*starter, program, "-m", model, *options, "--prompt-cache", state, "--prompt-cache-all"]
        return subprocess.run(command, capture_output=True, check=True), state.read_bytes()

    _, expected = complete(source)
    done, state = complete(repack.convert(source).output, *RUN)
    token_count = int.from_bytes(state[8:12], "little")
    assert state == expected and token_count > len("the tide") + 6
    assert done.stderr.count(b"repack: ") == 1


def test_the_program_keeps_its_streams_arguments_and_exit_code():
    script = 'cat; echo "$@" >&2; exit 42'
    done = subprocess.run(
        [*RUN, "sh", "-c", script, "sh", "--help", "--json", "a b"], input=b"\xff\0", capture_output=True
    )
    assert (done.returncode, done.stdout, done.stderr) == (42, b"\xff\0", b"--help --json a b\n")


def test_the_program_has_the_process_and_the_signals_that_it_would_have_had():
    show = ["grep", "-E", "^(Pid|SigIgn|SigBlk)", "/proc/self/status"]
    with subprocess.Popen([*RUN, *show], stdout=subprocess.PIPE, text=True) as process:
        pid, *signals = process.stdout.read().splitlines()
    assert int(pid.split()[1]) == process.pid
    assert signals == subprocess.run(show, capture_output=True, text=True).stdout.splitlines()[1:]
    assert subprocess.run([*RUN, "sh", "-c", "kill -TERM $$"]).returncode == -signal.SIGTERM


def test_the_environment_gains_the_library_and_nothing_else(library):
    given = {"PATH": os.environ["PATH"], "LANG": "C", "LD_PRELOAD": "libm.so.6"}
    shown = subprocess.run([*RUN, "env"], env=given, capture_output=True, text=True).stdout
    assert dict(line.split("=", 1) for line in shown.splitlines()) == given | {"LD_PRELOAD": f"libm.so.6:{library}"}


def test_the_printed_variables_are_only_those_that_are_needed(library):
    run = cli("run", "--print-env", "--require-mapped", env={"LD_PRELOAD": "libm.so.6"})
    assert (run.code, run.out) == (0, f"LD_PRELOAD={library}\nREPACK_REQUIRE_MAPPED=1\n")


def test_a_library_in_a_folder_with_a_space_is_preloaded(library, tmp_path, monkeypatch):
    (tmp_path / "my projects").mkdir()
    copy = shutil.copy(library, tmp_path / "my projects")
    monkeypatch.setattr(preload, "_LIBRARY", tmp_path / "my projects" / os.path.basename(library))
    done = subprocess.run(["cat", "/proc/self/maps"], env=repack.run_environment("cat"), capture_output=True, text=True)
    assert copy in done.stdout and not done.stderr


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("_LIBRARY", "missing.so", "without a C compiler"),
        ("_LIBRARY", "a:b.so", "colon"),
        ("platform", "darwin", "patch"),
    ],
)
def test_an_installation_that_cannot_preload_says_why(name, value, cause, tmp_path, monkeypatch):
    (tmp_path / "a:b.so").touch()
    if name == "platform":
        monkeypatch.setattr(sys, name, value)
    else:
        monkeypatch.setattr(preload, name, tmp_path / value)
    with pytest.raises(repack.NoDeviceError, match=cause):
        repack.run_environment()


def program_like(original, folder, edit):
    program = folder / "llama-cli"
    program.write_bytes(edit(original.read_bytes()))
    program.chmod(0o755)
    return program


def test_a_program_with_ggml_in_it_is_called_static(tmp_path):
    run = cli("run", program_like(llama_cpp("lib/libggml-base.so"), tmp_path, bytes), "-m", "model.rpk")
    assert run.code == 4 and "static build" in run.err and "BUILD_SHARED_LIBS" in run.err


def test_a_program_for_another_processor_is_called_that(tmp_path):
    run = cli(
        "run", program_like(llama_cpp("bin/llama-gguf-hash"), tmp_path, lambda elf: elf[:18] + b"\x08" + elf[19:])
    )
    assert run.code == 4 and "another processor" in run.err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "name the program"),
        (["no-such-program"], "is not on the PATH"),
        (["./gone"], "does not exist"),
        (["model.rpk"], "is no program"),
        (["local"], "write ./local"),
        (["./local"], "cannot be started"),
    ],
)
def test_a_program_that_cannot_be_started_is_a_wrong_usage(arguments, cause, tmp_path):
    (tmp_path / "model.rpk").touch()
    (tmp_path / "local").write_text("#!/no/such/shell\n")
    (tmp_path / "local").chmod(0o755)
    run = cli("run", *arguments, cwd=tmp_path)
    assert run.code == 2 and cause in run.err


def test_the_programs_options_are_never_taken_for_repacks(tmp_path):
    (tmp_path / "results.xml").write_text("the user's")
    run = cli("run", "--no-such-option", "true", "--json", "--junit", "results.xml", cwd=tmp_path)
    assert (run.code, run.out, (tmp_path / "results.xml").read_text()) == (2, "", "the user's")
