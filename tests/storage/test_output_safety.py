"""Output appears whole or not at all, and nothing that was there is lost."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import repack
from support.commands import at_startup, command
from support.containers import names_in, small_model, small_tensors, write_shards
from support.gguf_files import write_gguf
from support.requirements import posix_only
from support.tensors import weights

OLD = b"last week's file"
# Stops a run in the middle, says so, and waits.
PAUSE = """
import os, time
from repack.execution.progress import Meter
advance = Meter.advance
def pausing(meter, nbytes):
    if nbytes and meter._stage == os.environ["STAGE"]:
        os.write(2, b"paused\\n")
        time.sleep(100)
    advance(meter, nbytes)
Meter.advance = pausing
"""


@pytest.fixture(params=["converting", "compressing", "restoring"])
def job(request, tmp_path):
    """The stage, a command that reaches it, and the command's output, which exists already."""
    source, output = small_model(tmp_path), tmp_path / "out" / "result"
    output.parent.mkdir()
    output.write_bytes(OLD)
    arguments = {
        "converting": ["convert", source],
        "compressing": ["convert", source, "--compress"],
        "restoring": ["restore", repack.convert(source).output],
    }[request.param]
    return request.param, [*arguments, "-o", output], output


def assert_untouched(output):
    assert (names_in(output.parent), output.read_bytes()) == ([output.name], OLD)


def failing(number):
    def fail(*arguments, **options):
        raise OSError(number, os.strerror(number))

    return fail


def test_only_force_replaces_a_file(job):
    _, arguments, output = job
    run = command(*arguments)
    assert (run.code, "--force" in run.err) == (5, True)
    assert_untouched(output)
    assert command(*arguments, "--force").code == 0
    assert (names_in(output.parent), output.read_bytes() != OLD) == ([output.name], True)


@posix_only
def test_the_input_is_never_replaced(tmp_path):
    shards = write_shards(tmp_path, [small_tensors()[:2], small_tensors()[2:]])
    container = repack.convert(shards[0]).output
    (tmp_path / "soft").symlink_to(shards[1])
    os.link(shards[1], tmp_path / "hard")
    whole = repack.convert(small_model(tmp_path, "whole.gguf")).output
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    attempts = [("convert", shards[0], output) for output in (*shards, tmp_path / "soft", tmp_path / "hard")]
    for verb, path, output in [*attempts, ("restore", whole, whole)]:
        run = command(verb, path, "-o", output, "--force")
        assert (run.code, "never replaced" in run.err) == (5, True)
    shards[0].unlink()
    del before[shards[0]]
    assert command("restore", container).code == 5, "one shard in the way stops all"
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@posix_only
@pytest.mark.parametrize("name", ["absent/model.rpk", "model.gguf/model.rpk", "x" * 300, "pipe"])
def test_an_impossible_output(name, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert command("convert", small_model(tmp_path), "-o", tmp_path / name, "--force").code == 5
    assert (names_in(tmp_path), (tmp_path / "pipe").is_fifo()) == (["model.gguf", "pipe"], True)


def test_too_little_disk_is_noticed_before_the_work(job, monkeypatch):
    _, arguments, output = job
    usage = shutil.disk_usage(output.parent)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    run = command(*arguments, "--force")
    assert (run.code, "1,000 are free" in run.err) == (5, True)
    assert_untouched(output)


@posix_only
@pytest.mark.parametrize("call", ["pwrite", "fsync", "replace"])
def test_a_disk_that_fills_up(call, job, monkeypatch):
    _, arguments, output = job
    monkeypatch.setattr(os, call, failing(errno.ENOSPC))
    run = command(*arguments, "--force")
    assert (run.code, "free some space" in run.err) == (5, True)
    assert_untouched(output)


def test_the_file_is_synced_before_it_has_its_name(job, monkeypatch):
    _, arguments, output = job
    synced, fsync = set(), os.fsync

    def watch(descriptor):
        if output.read_bytes() == OLD:
            synced.add((os.fstat(descriptor).st_ino, os.fstat(descriptor).st_size))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", watch)
    assert command(*arguments, "--force").code == 0
    assert (output.stat().st_ino, output.stat().st_size) in synced


@posix_only
@pytest.mark.parametrize(
    ("job", "name"),
    [
        *[("converting", name) for name in ("SIGINT", "SIGHUP", "SIGKILL")],
        *[(stage, name) for stage in ("compressing", "restoring") for name in ("SIGTERM", "SIGKILL")],
    ],
    indirect=["job"],
)
def test_a_signal(job, name, tmp_path):
    (stage, arguments, output), number = job, getattr(signal, name)
    # A shell that runs the tests in the background has SIGINT ignored, and children inherit that.
    heed = "import signal; [signal.signal(n, signal.SIG_DFL) for n in (signal.SIGINT, signal.SIGHUP)]"
    env = os.environ | at_startup(tmp_path / "site", heed + PAUSE) | {"STAGE": stage}
    line = [sys.executable, "-m", "repack", *arguments, "--force"]
    with subprocess.Popen(line, env=env, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr.readline() == "paused\n"
        process.send_signal(number)
        said = process.stderr.read()
    if name == "SIGKILL":
        debris = list(output.parent.glob(".repack-*.part"))
        assert debris
        if stage != "compressing":  # its first draft is the whole plain container
            assert not debris[0].read_bytes().startswith(b"GGUF")
        list(map(Path.unlink, debris))
    else:
        assert (process.returncode, said) == (128 + number, f"error: stopped by {name}\n")
    assert_untouched(output)


@pytest.mark.parametrize("hard_links", ["work", "fail", "are unknown to Python, as in Termux"])
@pytest.mark.parametrize("force", [False, True])
def test_two_runs_to_one_output_do_not_mix(force, hard_links, tmp_path, monkeypatch):
    if hard_links == "fail":
        monkeypatch.setattr(os, "link", failing(errno.EPERM))
    elif hard_links != "work":
        monkeypatch.delattr(os, "link")
    source, results = small_model(tmp_path), []

    def overtake(stage, done, total):
        if done and not results:
            results.append(repack.convert(source, target="opencl-full"))

    if force:
        results.append(repack.convert(source, force=True, progress=overtake))
    else:
        with pytest.raises(repack.OutputError, match="exists"):
            repack.convert(source, progress=overtake)
    assert repack.verify(tmp_path / "model.rpk", checksums_only=True, expect=results[-1].container.id).ok
    assert (len(results), names_in(tmp_path)) == (1 + force, ["model.gguf", "model.rpk"])


def rewrite(path):
    path.write_bytes(path.read_bytes()[:-40] + bytes(40))


CHANGES = {
    "shrinks": lambda path: os.truncate(path, 600),
    "grows": lambda path: os.truncate(path, 1 << 20),
    "is rewritten": rewrite,
    "is replaced": lambda path: shutil.copy2(path, path.with_name("new")).replace(path),
    "is deleted": Path.unlink,
}


@pytest.mark.parametrize("when", ["first", "last"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_source_that_changes_during_the_run(change, when, tmp_path):
    source = small_model(tmp_path)
    os.utime(source, (0, 0))

    def meddle(stage, done, total):
        if done == (0 if when == "first" else total):
            CHANGES[change](source)

    with pytest.raises(repack.InputError, match=r"changed or shrank|cannot be read"):
        repack.convert(source, progress=meddle)
    assert set(names_in(tmp_path)) <= {"model.gguf"}


def test_a_container_that_shrinks_during_the_run(tmp_path):
    path = repack.convert(small_model(tmp_path)).output
    with pytest.raises(repack.InputError, match="shrank"):
        repack.restore(path, tmp_path / "back.gguf", progress=lambda *_: os.truncate(path, 20_000))
    assert names_in(tmp_path) == ["model.gguf", "model.rpk"]


def test_nothing_inside_a_file_chooses_where_output_goes(tmp_path):
    folder = tmp_path / "inner"
    folder.mkdir()
    source = write_gguf(folder / "model.gguf", [weights("../escaped", "q4_0", [1, 32])])
    repack.restore(repack.convert(source).output.rename(folder / "renamed.rpk"))
    assert (names_in(tmp_path), names_in(folder)) == (["inner"], ["model.gguf", "renamed.gguf", "renamed.rpk"])
