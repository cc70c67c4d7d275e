import pytest

from repack.verification.on_host import extent


@pytest.fixture
def brief_extents(monkeypatch):
    """For the tests that fail a kernel and do not ask how far its fault reaches."""
    monkeypatch.setattr(extent, "SECONDS", 0.0)
