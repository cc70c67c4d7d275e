"""The manual's commands for Android, with a stand-in for the NDK. tests/upstream has those that need llama.cpp."""

import pytest

import repack
from support.commands import command
from support.ndk import PAGE_BYTES, Ndk, alignments, emulating, recipe
from support.paths import ROOT


def test_the_agent_fits_large_pages_and_looks_for_androids_drivers(tmp_path):
    (tmp_path / "agent.c").write_text(command("agent").out)
    Ndk(tmp_path / "ndk").run(recipe("--target=aarch64-linux-android24") + " -D__ANDROID__", tmp_path)
    assert alignments(tmp_path / "repack-agent") == {PAGE_BYTES}
    with pytest.raises(repack.NoDeviceError, match=r"no OpenCL driver.*\nLast words: .*libGLES_mali"):
        repack.devices(via=f"{emulating()} {tmp_path / 'repack-agent'}")


@pytest.mark.slow
def test_the_preloaded_library_fits_large_pages(tmp_path):
    for folder in "integrations", "formats", "kernels":
        (tmp_path / folder).symlink_to(ROOT / folder)
    Ndk(tmp_path / "ndk").run(recipe("CC=aarch64-linux-android28-clang") + " -O0 -Wl,--no-undefined", tmp_path)
    assert alignments(tmp_path / "librepack-preload.so") == {PAGE_BYTES}
