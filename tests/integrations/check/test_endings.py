"""However the program ends, the verdict is given: by `repack run --check`, and by the library alone."""

import json
import os
import pty
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest

import repack
from support.commands import cli
from support.llama_loader import environment_with, preloading

WRONG_PRODUCT = {"FAULT_IN": "MUL_MAT", "FAULT": "tile", "ONLY_TYPE": "q8_0"}
CHECK = [sys.executable, "-m", "repack", "run", "--check"]


@pytest.fixture(autouse=True)
def library():
    preloading()


@pytest.fixture
def command(prompt, dense, tmp_path):
    return [prompt, dense, tmp_path / "logits", "tokens=3", "more=0"]


@pytest.fixture(params=["repack", "library alone"])
def start(request, command, faulty_backend):
    def started(*settings, faulty=False):
        environment = environment_with(WRONG_PRODUCT | {"LD_PRELOAD": faulty_backend} if faulty else {})
        if request.param != "repack":
            environment = repack.run_environment(check=True, base=environment)
        words = [*(CHECK if request.param == "repack" else []), *command, *settings]
        return subprocess.Popen(words, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    return started


def verdicts_in(text):
    return [
        line.split(":")[1].strip() for line in text.splitlines() if line.startswith(("repack: OK:", "repack: FAILED:"))
    ]


@pytest.mark.parametrize("end", [[], ["end=_exit"]], ids=["return", "_exit"])
@pytest.mark.parametrize(("faulty", "own_code", "code"), [(False, 0, 0), (False, 7, 7), (True, 0, 1), (True, 7, 1)])
def test_a_fault_makes_the_exit_code_1(end, faulty, own_code, code, start):
    with start(*end, f"exit={own_code}", faulty=faulty) as program:
        out, err = program.communicate()
    assert (program.returncode, out) == (code, "done\n" if end else "")
    assert verdicts_in(err) == ["FAILED" if faulty else "OK"]


@pytest.mark.parametrize("faulty", [False, True])
def test_a_program_that_is_stopped_gets_its_verdict(faulty, start):
    with start("end=wait", faulty=faulty) as program:
        assert program.stdout.readline() == "done\n"
        program.terminate()
        err = program.communicate()[1]
    assert program.returncode in ([1] if faulty else [-signal.SIGTERM, 128 + signal.SIGTERM])
    assert verdicts_in(err) == ["FAILED" if faulty else "OK"]


def outcomes_in(junit):
    return {case.get("name"): [part.tag for part in case] for case in ElementTree.parse(junit).iter("testcase")}


def test_reports_for_machines(command, faulty_backend, tmp_path):
    files = ["--report", tmp_path / "report.json", "--junit", tmp_path / "junit.xml"]
    run = cli("run", "--check", *files, *command, env=WRONG_PRODUCT | {"LD_PRELOAD": faulty_backend})
    report = json.loads((tmp_path / "report.json").read_text())
    assert (run.code, report["ok"], report["program_exit_code"]) == (1, False, 0)
    assert [fault["cause"] for fault in report["faults"]] == ["product"]
    assert run.err.splitlines()[1:] == [f"repack: {line}" for line in report["verdict"]]
    outcomes = outcomes_in(tmp_path / "junit.xml")
    assert (outcomes["verdict"], outcomes["MUL_MAT on CPU"]) == (["failure"], ["failure"])
    assert (outcomes["GET_ROWS on CPU"], outcomes["ROPE on CPU"]) == ([], ["skipped"])

    assert cli("run", "--check", *files, *command).code == 0
    assert (
        json.loads((tmp_path / "report.json").read_text())["ok"] and not outcomes_in(tmp_path / "junit.xml")["verdict"]
    )


def test_a_fault_in_any_process_counts_whatever_a_script_makes_of_it(command, faulty_backend):
    faulty = " ".join(f"{name}={value}" for name, value in WRONG_PRODUCT.items())
    script = f'{faulty} LD_PRELOAD={faulty_backend}:$LD_PRELOAD "$@"; "$@"; exit 0'
    run = cli("run", "--check", "sh", "-c", script, "sh", *command)
    assert (run.code, verdicts_in(run.err)) == (1, ["OK", "FAILED"])


@pytest.mark.parametrize(("script", "code"), [("exit 0", 4), ("exit 9", 9), ("kill -KILL $$", 137)])
def test_a_run_that_computes_nothing_does_not_pass(script, code, tmp_path):
    run = cli("run", "--check", "--junit", tmp_path / "junit.xml", "sh", "-c", script)
    assert run.code == code and "nothing was checked" in run.err and not verdicts_in(run.err)
    assert outcomes_in(tmp_path / "junit.xml") == {"verdict": ["error"]}


def test_a_crash_after_sound_graphs_does_not_pass(command, tmp_path):
    script = '"$@"; kill -SEGV $$'
    run = cli("run", "--check", "--report", tmp_path / "report.json", "sh", "-c", script, "sh", *command)
    assert run.code == 128 + signal.SIGSEGV and "SIGSEGV" in run.err.splitlines()[-1]
    assert not json.loads((tmp_path / "report.json").read_text())["ok"]


def test_the_program_has_the_signals_that_it_would_have_had():
    show = ["grep", "-E", "^(SigIgn|SigBlk)", "/proc/self/status"]
    assert (
        subprocess.run([*CHECK, *show], capture_output=True).stdout == subprocess.run(show, capture_output=True).stdout
    )


@pytest.mark.parametrize("option", ["--report", "--junit"])
def test_a_report_does_not_replace_another_file(option, command, dense):
    before = dense.read_bytes()
    run = cli("run", "--check", option, dense, *command)
    assert run.code == 5 and dense.read_bytes() == before and not command[2].exists()


@pytest.mark.parametrize("option", ["--report=a", "--junit=a", "--save-failure=a", "--check-every=2"])
def test_options_of_the_check_need_it(option, tmp_path):
    run = cli("run", option, "true", cwd=tmp_path)
    assert run.code == 2 and "--check" in run.err and not list(tmp_path.iterdir())


def test_a_terminals_hang_up_reaches_the_program(command):
    pid, terminal = pty.fork()
    if not pid:
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the suite may run under nohup
        os.execv(sys.executable, [*CHECK, *map(str, command), "end=wait"])
    printed = b""
    while b"done" not in printed:
        printed += os.read(terminal, 4096)
    os.close(terminal)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 128 + signal.SIGHUP
