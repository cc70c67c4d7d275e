"""Drafts on macOS, Windows, Android and buckets, with stand-ins for what only they do."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import pytest

from repack.storage.drafts import Draft
from support.commands import at_startup, cli
from support.containers import names_in, small_model, write_shards
from support.requirements import require
from support.tensors import weights

TERMUX = """
import os, sys, sysconfig
del os.link, os.preadv, os.pwritev, os.memfd_create
sysconfig.get_config_vars()  # whose module is named after the platform
sys.platform = {platform!r}
"""


@pytest.mark.parametrize("supported", [True, False])
def test_macos_flushes_the_drive_s_cache_where_the_file_system_can(supported, tmp_path, monkeypatch):
    calls = []

    def fcntl(descriptor, request):
        calls.append(request)
        if not supported:
            raise OSError

    with Draft(tmp_path / "out") as draft, monkeypatch.context() as patch:
        draft.create(10)
        patch.setitem(sys.modules, "fcntl", SimpleNamespace(fcntl=fcntl, F_FULLFSYNC="full"))
        patch.setattr(os, "fsync", lambda descriptor: calls.append("plain"))
        patch.setattr(sys, "platform", "darwin")
        draft.finish()
    assert calls == (["full"] if supported else ["full", "plain"])


def test_windows_sets_the_end_of_the_file_without_writing_it(tmp_path, monkeypatch):
    ends = []

    def set_end_of_file(handle):
        ends.append(os.lseek(handle.value, 0, os.SEEK_CUR))
        return True

    with Draft(tmp_path / "out") as draft, monkeypatch.context() as patch:
        patch.setitem(sys.modules, "msvcrt", SimpleNamespace(get_osfhandle=lambda descriptor: descriptor))
        windll = SimpleNamespace(kernel32=SimpleNamespace(SetEndOfFile=set_end_of_file))
        patch.setattr(ctypes, "windll", windll, raising=False)
        patch.setattr(sys, "platform", "win32")
        draft.create(1 << 33)
        assert (ends, draft.path.stat().st_size) == ([1 << 33], 0)


@pytest.mark.parametrize("platform", ["linux", "android"])  # the second from Python 3.13
def test_termux_converts_and_restores_without_hard_links(platform, tmp_path):
    termux = at_startup(tmp_path / "site", TERMUX.format(platform=platform))
    folder = tmp_path / "home"
    folder.mkdir()
    source, container = small_model(folder), folder / "model.rpk"
    lines = [
        ["convert", source],
        ["verify", container, "--checksums-only"],
        ["restore", container, "-o", folder / "back.gguf"],
    ]
    for line in lines:
        run = cli(*line, env=termux)
        assert run.code == 0, run.err
    assert names_in(folder) == ["back.gguf", "model.gguf", "model.rpk"]
    assert (folder / "back.gguf").read_bytes() == source.read_bytes()


def uploads_to_a_bucket(folder, *arguments):
    """Run a command, and count for each draft the syncs and closes that come after a write."""
    require(shutil.which("strace"), "strace")
    log = folder / "calls.txt"
    tracer = ["strace", "--follow-forks", "--decode-fds=path", "--trace=pwrite64,fsync,fdatasync,close", "-o", log]
    subprocess.run([*tracer, sys.executable, "-m", "repack", *arguments], check=True, capture_output=True)
    uploads, changed = Counter(), set()
    for call, draft in re.findall(r"^\d+ +(\w+)\(\d+<([^>]*\.part)>", log.read_text(), re.MULTILINE):
        if call == "pwrite64":
            changed.add(draft)
        elif draft in changed:
            changed.remove(draft)
            uploads[draft] += 1
    return list(uploads.values())


@pytest.mark.skipif(sys.platform != "linux", reason="strace is Linux's")
def test_a_bucket_uploads_each_output_once(tmp_path):
    groups = [[weights(f"blk.{shard}.{name}.weight", "q8_0", [256, 512]) for name in "abc"] for shard in range(3)]
    shards = write_shards(tmp_path, groups)
    container = tmp_path / "out.rpk"
    assert uploads_to_a_bucket(tmp_path, "convert", shards[0], "-o", container) == [1]
    assert uploads_to_a_bucket(tmp_path, "restore", container) == [1] * len(shards)
    # The plain container is a draft too, which is read back.
    assert uploads_to_a_bucket(tmp_path, "convert", shards[0], "--compress") == [1, 1]


def test_a_draft_that_is_given_up_is_emptied_before_it_is_closed(tmp_path):
    with Draft(tmp_path / "out") as draft:
        draft.create(1 << 20)
        draft.write(0, bytes(1 << 20))
        os.link(draft.path, tmp_path / "what a bucket would upload")
    assert [path.stat().st_size for path in tmp_path.iterdir()] == [0]
