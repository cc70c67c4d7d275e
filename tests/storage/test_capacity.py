"""The limit on digests allows as large a model as docs/reference/inputs.md says."""

import pytest

import repack
from repack.formats import limits
from repack.formats.container.manifest import Manifest
from repack.formats.container.records import Record
from repack.formats.container.versions import FORMAT_1
from repack.formats.layouts import LAYOUTS


def worst_manifest(nbytes):
    """The layout with the most planes, in experts that are just too large for two to share a piece."""
    layout = max(LAYOUTS.values(), key=lambda layout: len(layout.planes))
    tile_bytes = layout.type.tensor_bytes((64, 256))
    expert = (64 * (2 * limits.MIB // tile_bytes + 1), 256)
    experts = nbytes // layout.type.tensor_bytes(expert) + 1
    record = Record("bank", layout.type, (experts, *expert), shard=0, source_offset=0, layout=layout, keeps_raw=False)
    return Manifest(FORMAT_1, "opencl", [record.nbytes], [record])


def test_a_terabyte_always_has_enough_digests():
    manifest = worst_manifest(10**12)
    for_last_pieces = limits.SOURCE.tensors * manifest.records[0].digests_per_piece
    assert manifest.rest.first_digest + for_last_pieces < limits.DIGESTS
    with pytest.raises(repack.InputError, match="digests, past the limit"):
        worst_manifest(12 * 10**11)
