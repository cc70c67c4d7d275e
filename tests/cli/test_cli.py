"""The command line's manners: exit codes, JSON, terminals and pipes."""

import contextlib
import os
import subprocess
import sys

import pytest

import repack
from repack.cli.main import commands
from support.commands import Run, cli, command
from support.containers import names_in, small_model
from support.gguf_files import write_gguf
from support.requirements import posix_only
from support.tensors import weights

REPACK = [sys.executable, "-m", "repack"]


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return small_model(tmp_path)


@pytest.mark.parametrize(
    "arguments",
    [
        ["frobnicate"],
        ["convert"],
        *(
            ["convert", "model.gguf", *options]
            for options in [
                ("--frobnicate",),
                ("--target", "cuda"),
                ("--target", ""),
                ("--plan", ""),
                ("-o", ""),
                ("--target", "opencl", "--plan", "plan.json"),
                ("--layout", "moe"),
                ("--layout", "*=fast"),
                ("--threads", "0"),
                ("--max-device-bytes", "12,5G"),
                ("--device", "0"),
                ("--verify", "--timeout", "nan"),
                ("--verify", "--timeout", "1e300"),
            ]
        ),
        ["verify", "model.rpk", "--quick", "--checksums-only"],
    ],
    ids=" ".join,
)
def test_wrong_usage(arguments, tmp_path):
    run = command(*arguments, "--json")
    assert (run.code, run.json["ok"], run.json["error"]["exit_code"], run.err.count("\n")) == (2, False, 2, 1)
    assert command(*arguments).out == ""
    assert names_in(tmp_path) == ["model.gguf"]


def test_an_unexpected_error_is_no_verdict(monkeypatch):
    monkeypatch.setattr(repack, "inspect", lambda path: 1 / 0)
    run = command("inspect", "model.gguf", "--json")
    assert (run.code, run.json["ok"], "ZeroDivisionError" in run.json["error"]["log"]) == (70, False, True)


def test_version():
    assert command("--version").out.startswith(f"repack {repack.__version__} ")


def test_a_bare_verify_takes_the_one_container(tmp_path):
    assert command("verify", "--checksums-only").code == 3
    command("convert", "model.gguf")
    (tmp_path / "._model.rpk").write_bytes(b"a resource fork")
    assert command("verify", "--checksums-only").code == 0
    command("convert", "model.gguf", "--compress")
    assert command("verify", "--checksums-only").code == 2


def test_a_dry_run_foretells_the_container_from_the_header_alone(source, tmp_path):
    real = command("convert", "model.gguf", "--json").json
    size, inspected = (tmp_path / "model.rpk").stat().st_size, command("inspect", "model.rpk", "--json").json
    assert inspected["tensors"] == real["tensors"]
    assert inspected["tensors"][1] | {"source_digest": None} == {
        "name": "blk.0.attn_q.weight",
        "type": "q4_k",
        "shape": [64, 256],
        "layout": "tiled.q4_k",
        "reason": "a matrix of q4_k",
        "source_bytes": 9216,
        "source_digest": None,
        "planes": [
            {"name": name, "offset": 16384 * page, "nbytes": nbytes}
            for page, (name, nbytes) in enumerate({"q": 8192, "s": 768, "d": 128, "dm": 128}.items(), 2)
        ],
    }
    (tmp_path / "model.rpk").unlink()
    source.write_bytes(source.read_bytes()[:-10_000] + b"\xff" * 10_000)  # NaN scales, which a real run would refuse
    for arguments in (["convert", "--dry-run"], ["inspect"]):
        foretold = command(*arguments, "model.gguf", "--json").json
        assert (foretold["container_bytes"], foretold["id"]) == (size, None)
        assert foretold["tensors"] == [tensor | {"source_digest": None} for tensor in real["tensors"]]
    assert f"{size} bytes" in command("convert", "model.gguf", "--dry-run", "--compress").out
    assert names_in(tmp_path) == ["model.gguf"]


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        (["--layout", "absent.*=moe"], "changes no tensor"),
        (["--layout", "*attn_q*=tiled"], "changes no tensor"),
        (["--layout", "*_exps*=tiled"], "changes no tensor"),
        (["-o", "model.rpk.zst"], "without --compress"),
    ],
)
def test_an_option_that_does_nothing_is_a_warning(options, warning):
    run = command("convert", "model.gguf", *options, "--json")
    assert (run.code, run.err) == (0, f"warning: {run.json['warnings'][0]}\n")
    assert warning in run.err


def test_control_characters_never_reach_the_terminal(tmp_path):
    name = "\x1b]0;title\x07\r\n\x9b2J\u202e\udcff[red]"
    bad = weights(name, "q4_0", [1, 32])
    good = write_gguf(tmp_path / "good.gguf", [bad])
    bad.data[0, 1] = 0x7E
    runs = [
        command("inspect", good),
        command("convert", good, "--layout", f"x{name}=moe", "--dry-run"),
        command("convert", write_gguf(tmp_path / "bad.gguf", [bad])),
        command("convert", name),
        command("inspect", good, "--json"),
    ]
    for run in runs:
        assert "title" in run.out + run.err
        assert (run.out + run.err).replace("\n", "").isprintable()
    assert runs[2].err.count("\n") == 1
    assert runs[-1].json["tensors"][0]["name"] == name


@posix_only
def test_any_name_in_an_ascii_locale(tmp_path):
    write_gguf(tmp_path / "modèle.gguf", [weights("模型", "q4_0", [1, 32])])
    env = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    run = cli("convert", "modèle.gguf", "--dry-run", env=env)
    assert (run.code, "\\u6a21\\u578b" in run.out) == (0, True)


def on_a_terminal(*arguments, columns, **env):
    import fcntl
    import struct
    import termios

    ours, theirs = os.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    done = subprocess.run([*REPACK, *arguments], stdout=subprocess.PIPE, stderr=theirs, text=True, env=os.environ | env)
    os.set_blocking(ours, False)
    shown = b""
    with contextlib.suppress(BlockingIOError):
        shown = os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)
    return Run(done.returncode, done.stdout, shown.decode())


@posix_only
def test_progress_is_drawn_only_on_a_terminal_and_is_wiped():
    arguments = "convert", "model.gguf", "--force", "--json"
    run = on_a_terminal(*arguments, columns=40, TERM="xterm", NO_COLOR="1")
    *bars, wipe, rest = run.err.split("\r")
    assert (run.json["ok"], bars[1][:10], "\x1b" in run.err) == (True, "converting", False)
    assert (wipe.strip(), rest) == ("", "")
    assert max(map(len, bars)) <= len(wipe) < 40
    assert on_a_terminal(*arguments, columns=80, TERM="dumb").err == cli(*arguments).err == ""


@posix_only
def test_a_closed_pipe_is_quiet_and_keeps_the_verdict():
    command("convert", "model.gguf")
    for line, code in [("inspect model.rpk", 0), (f"verify --checksums-only --json --expect {'0' * 32}", 1)]:
        reader, writer = os.pipe()
        os.close(reader)
        done = subprocess.run([*REPACK, *line.split()], stdout=writer, stderr=subprocess.PIPE)
        os.close(writer)
        assert (done.returncode, done.stderr) == (code, b"")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_report_that_cannot_be_written_is_no_pass():
    with open("/dev/full", "w") as full:
        done = subprocess.run([*REPACK, "inspect", "model.gguf", "--json"], stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr.count(b"\n")) == (5, 1)


def test_the_help_lists_every_command_under_a_job():
    jobs = command("--help").out.split("\nTo ")[1:]
    assert {line.split()[0] for job in jobs for line in job.splitlines()[1:] if line} == set(commands.commands)
