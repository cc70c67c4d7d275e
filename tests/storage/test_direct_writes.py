"""A draft holds the same bytes whether the file system takes direct writes or refuses them."""

import errno
import mmap
import os
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import NamedTuple

import pytest

import repack
from repack.formats.limits import MIB
from repack.storage.drafts import Draft
from support.gguf_files import write_gguf
from support.tensors import weights

pytestmark = pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="this system has no direct I/O")
PAGE = mmap.PAGESIZE
DATA = random.Random(0).randbytes(12 * MIB + 77)
CUTS = [0, 1, PAGE - 1, 20 * PAGE, 40 * PAGE, 60 * PAGE + 32, 2 * MIB + 5, 7 * MIB - 1, len(DATA)]


class Write(NamedTuple):
    is_direct: bool
    where: range


def is_direct(descriptor):
    import fcntl

    return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT)


@pytest.fixture
def writes(tmp_path, monkeypatch):
    """Every write that succeeds."""
    try:
        os.close(os.open(tmp_path / "probe", os.O_CREAT | os.O_WRONLY | os.O_DIRECT))
    except OSError:
        pytest.skip("the temporary folder has no direct I/O")
    seen, pwrite = [], os.pwrite

    def watch(descriptor, data, offset):
        done = pwrite(descriptor, data, offset)
        seen.append(Write(is_direct(descriptor), range(offset, offset + done)))
        return done

    monkeypatch.setattr(os, "pwrite", watch)
    return seen


def share_written_directly(writes):
    return sum(len(write.where) for write in writes if write.is_direct) / sum(len(write.where) for write in writes)


def pages_of(writes):
    return {page for _, where in writes for page in range(where.start // PAGE, where[-1] // PAGE + 1)}


def written_in_pieces(folder, memory=DATA, threads=4):
    """`memory` holds DATA."""
    view = memoryview(memory)
    with Draft(folder / "out") as draft, ThreadPoolExecutor(threads) as pool:
        draft.create(len(view))
        list(pool.map(lambda cut: draft.write(cut[0], view[slice(*cut)]), pairwise(CUTS)))
        return draft.path.read_bytes()


@pytest.mark.parametrize("memory", ["aligned", "shifted", "read-only"])
def test_whole_pages_go_past_the_cache_and_no_page_goes_both_ways(memory, writes, tmp_path):
    view = memoryview(mmap.mmap(-1, len(DATA) + 1))
    view = view[1:] if memory == "shifted" else view[:-1]
    view[:] = DATA
    assert written_in_pieces(tmp_path, view.toreadonly() if memory == "read-only" else view) == DATA
    assert share_written_directly(writes) > 0.95
    direct = [write for write in writes if write.is_direct]
    cached = [write for write in writes if not write.is_direct]
    assert not pages_of(direct) & pages_of(cached)


def test_a_file_system_that_refuses_to_open_is_asked_once(tmp_path, monkeypatch):
    refused, open_file = [], os.open

    def refuse(path, flags, *arguments, **options):
        if flags & os.O_DIRECT:
            refused.append(path)
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return open_file(path, flags, *arguments, **options)

    monkeypatch.setattr(os, "open", refuse)
    assert written_in_pieces(tmp_path, threads=1) == DATA
    assert len(refused) == 1


@pytest.mark.parametrize("number", [errno.EINVAL, errno.EOPNOTSUPP])
def test_direct_writes_that_fail_halfway_are_made_again(number, writes, tmp_path, monkeypatch):
    pwrite = os.pwrite

    def stop_at_a_limit(descriptor, data, offset):
        if not is_direct(descriptor):
            return pwrite(descriptor, data, offset)
        if offset >= MIB:
            raise OSError(number, os.strerror(number))
        return pwrite(descriptor, data[: MIB - offset], offset)

    monkeypatch.setattr(os, "pwrite", stop_at_a_limit)
    assert written_in_pieces(tmp_path, threads=1) == DATA
    assert 0 < share_written_directly(writes) < 0.1


def test_convert_and_restore_write_directly(writes, tmp_path):
    source = write_gguf(tmp_path / "model.gguf", [weights("blk.0.attn_q.weight", "q8_0", [4096, 1024])])
    restored = repack.restore(repack.convert(source).output, tmp_path / "restored.gguf")
    assert restored.outputs[0].read_bytes() == source.read_bytes()
    assert share_written_directly(writes) > 0.9


def test_a_draft_that_is_read_next_stays_in_the_cache(writes, tmp_path):
    with Draft(tmp_path / "out", read_next=True) as draft:
        draft.create(len(DATA))
        draft.write(0, DATA)
    assert share_written_directly(writes) == 0


def test_the_blocks_are_reserved_before_the_first_write(writes, tmp_path):
    with Draft(tmp_path / "out") as draft:
        draft.create(len(DATA))
        status = draft.path.stat()
    reserved_bytes = 512 * status.st_blocks
    assert status.st_size == len(DATA)
    assert reserved_bytes >= len(DATA)
    assert not writes
