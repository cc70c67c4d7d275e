"""The C library never hands out damage, and says what happened to a file that it refuses."""

import runpy
import struct
import subprocess
from pathlib import Path

import pytest

import repack
from repack.formats.container.versions import ALIGNMENT
from repack.formats.layouts import LAYOUTS
from support import c_library
from support.c_library import FROZEN, REFUSED, new_metadata, plane_of, resealed, set_metadata, thawed
from support.containers import change_format, flip
from support.gguf_files import ARRAY, STRING, U32, entry, string, write_gguf
from support.paths import ROOT
from support.requirements import require_compiler
from support.tensors import reshaped, weights

FLIP_BITS = Path(__file__).with_name("flip_bits.c")


def most_pieces(flip_bits, container):
    """Run flip_bits.c, require that it missed no bit, and give the most pieces that a tensor has."""
    done = subprocess.run([flip_bits, container], capture_output=True, text=True, check=True)
    *missed, count = done.stdout.splitlines()
    assert missed == []
    return int(count)


def refusal(dump, container, way=""):
    done = dump(container, way)
    assert (done.returncode, done.stdout) == (REFUSED, ""), done.stderr
    return done.stderr


@pytest.fixture(scope="module")
def flip_bits(build):
    return build(FLIP_BITS)


@pytest.fixture
def container(tmp_path):
    nested = string("nested") + struct.pack("<IIQ", ARRAY, ARRAY, 2) + struct.pack("<IQI", U32, 1, 7) * 2
    entries = [
        entry("general.architecture", STRING, "llama"),
        nested,  # a container leaves it out, which is no edit
        entry("general.name", STRING, "tiny"),
        *(entry(f"llama.{key}", U32, 256) for key in ("context_length", "a", "b", "c")),
    ]
    tensors = [weights("norm", "f32", [3]), weights("bb", "q4_0", [8, 32]), weights("cc", "q8_0", [8, 32])]
    source = write_gguf(tmp_path / "model.gguf", tensors, entries)
    return repack.convert(source, layouts={"bb": "cpu8x8", "cc": "raw"}).output


def test_every_layout_is_cut_as_the_writer_cuts_it(build, tmp_path, monkeypatch):
    """Both sides get small pieces, so that small tensors have many, by experts and by rows."""
    change_format(monkeypatch, piece_bytes=6000, expert_bytes=6000)
    tables = tmp_path / "tables.c"
    tables.write_text(runpy.run_path(str(c_library.FOLDER / "declare.py"))["tables"]())

    tensors = [weights("bytes", "f32", [5000]), weights("empty", "f32", [0]), reshaped("spanning", "q4_0", [900, 16])]
    tensors += [weights("raw bank", "q4_0", [3, 200, 256]), weights("four axes", "q4_0", [2, 2, 64, 256])]
    families = {"*": "raw"}
    for layout in LAYOUTS.values():
        shapes = {"rows": [layout.rows_from(200), 256]}
        if layout.takes_banks:
            shapes = {"rows": [2, *shapes["rows"]], "experts": [7, layout.rows_from(9), layout.type.weights]}
        tensors += [weights(f"{layout.id}.{cut}", layout.type.name, shape) for cut, shape in shapes.items()]
        families[f"{layout.id}.*"] = layout.family
    result = repack.convert(write_gguf(tmp_path / "model.gguf", tensors), layouts=families, threads=1)
    assert {tensor.layout for tensor in result.container.tensors} == {"raw", *LAYOUTS}
    assert most_pieces(build(FLIP_BITS, tables=tables), result.output) >= 8


def test_a_large_expert_is_checked_in_many_runs(flip_bits, tmp_path):
    source = write_gguf(tmp_path / "model.gguf", [weights("large", "q8_0", [4000, 4096])])
    container = repack.convert(source, layouts={"*": "noshuffle"}).output
    assert repack.inspect(container).tensors[0].layout == "noshuffle.q8_0"
    assert most_pieces(flip_bits, container) == 2


@pytest.mark.parametrize("frozen", FROZEN)
def test_a_frozen_container_is_sound_until_a_bit_flips(frozen, flip_bits, tmp_path):
    container = thawed(frozen, tmp_path)
    assert most_pieces(flip_bits, container)
    container.unlink()


@pytest.mark.parametrize(("name", "plane"), [("norm", "raw"), ("bb", "w"), ("cc", "raw")])
def test_rpk_open_refuses_a_flipped_bit_and_rpk_open_unchecked_does_not(name, plane, dump, container):
    place = plane_of(container, name, plane)
    flip(container, place.offset + 1)
    message = refusal(dump, container)
    assert f"tensor '{name}'" in message and f"{place.offset} to {place.offset + place.nbytes - 1}" in message
    assert dump(container, "unchecked").returncode == 0


def test_the_program_of_the_manual_stops_at_damage(container, tmp_path):
    """It reads the file directly, and is compiled with nothing but the library's two folders."""
    require_compiler("cc")
    snippet = (ROOT / "docs" / "reference" / "c-library.md").read_text().split("```c\n")[1].split("```")[0]
    (tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#include <string.h>\n#include "rpk.h"\nstatic char file[1 << 20], blocks[1 << 10];\n'
        'int main(void) {\nconst char *path = "stdin";\nconst size_t file_size = fread(file, 1, sizeof file, stdin);\n'
        + snippet.replace("blk.0.attn_q.weight", "norm")
        + "}\n"
    )
    subprocess.run(["cc", *c_library.INCLUDES, *c_library.SOURCES, "main.c", "-o", "main"], cwd=tmp_path, check=True)
    subprocess.run([tmp_path / "main"], input=container.read_bytes(), check=True)
    flip(container, plane_of(container, "norm", "raw").offset)
    done = subprocess.run([tmp_path / "main"], input=container.read_bytes(), capture_output=True)
    assert done.returncode == 1 and b"tensor 'norm'" in done.stderr


def test_rpk_open_refuses_to_skip_what_it_was_not_given(dump, container):
    assert "use rpk_open_header" in refusal(dump, container, "half")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"cpu8x8.q4_0", b"cpu4x8.q4_0"),
        (b"cpu8x8.q4_0", b"cpu9x8.q4_0"),
        (entry("repack.format_version", U32, 2), entry("repack.format_version", U32, 3)),
        (b"repack.format_version", b"repack.format_versiom"),
        (bytes(100), bytes(99) + b"\1"),
    ],
    ids=["a layout of the same size", "no layout", "the version", "the version's key", "the padding"],
)
def test_a_changed_header_is_called_damaged(old, new, dump, container):
    container.write_bytes(container.read_bytes().replace(old, new, 1))
    assert "its header does not match its digest" in refusal(dump, container)


def test_a_hole_at_the_end_is_called_an_unfinished_download(dump, container):
    data = container.read_bytes()
    container.write_bytes(data[: -2 * ALIGNMENT].ljust(len(data), b"\0"))
    assert "unfinished download" in refusal(dump, container)


def test_a_flipped_digest_is_not_blamed_on_a_tensor(dump, container):
    flip(container, container.stat().st_size - ALIGNMENT + 20)
    assert "its list of digests" in refusal(dump, container)


def test_a_list_that_is_too_short_for_the_tensors_is_refused(dump, container):
    data = container.read_bytes()
    size_at = data.index(b"repack.digests") + len(b"repack.digests") + 4
    container.write_bytes(resealed(data[:size_at] + struct.pack("<Q", 48) + data[size_at + 8 :]))
    assert "its digests are not those of its tensors" in refusal(dump, container)


def test_gguf_set_metadata_has_its_key_named(dump, container):
    message = refusal(dump, set_metadata(container, "llama.context_length", 512))
    assert "the key 'llama.context_length' was changed. " in message and message.count("the key") == 1
    assert "--override-kv" in message and "repack restore" in message


def test_gguf_new_metadata_has_its_keys_named(dump, container, tmp_path):
    template = "x" * 2 * ALIGNMENT  # it moves every plane
    options = ["--general-name", "other", "--chat-template", template, "--remove-metadata", "llama.a"]
    message = refusal(dump, new_metadata(container, tmp_path / "new.rpk", *options))
    for edit in "'general.name' was changed", "'tokenizer.chat_template' was added", "'llama.a' was removed":
        assert edit in message


def test_many_keys_are_cut_short_and_stay_text(dump, container):
    container.write_bytes(container.read_bytes().replace(b"llama.", b"\x1b[2J%s", 4))
    message = refusal(dump, container)
    assert "'?[2J%sa' was added" in message and "and more" in message and "repack convert" in message


def test_no_key_is_blamed_for_damage_to_the_source(dump, container):
    data = container.read_bytes().replace(b"cpu8x8.q4_0", b"cpu4x8.q4_0", 1)
    container.write_bytes(data[:ALIGNMENT] + data[ALIGNMENT:].replace(b"tiny", b"tinz"))
    assert "the key" not in refusal(dump, container)


def test_the_pieces_of_llama_gguf_split_are_called_that(dump, container, tmp_path):
    first, plane, raw, rest, digests = c_library.split(container, tmp_path, most_tensors=1)
    for piece in first, plane, rest, digests:
        message = refusal(dump, piece)
        assert "llama-gguf-split" in message and "repack restore" in message
    assert "is a GGUF, but no container" in refusal(dump, raw)  # nothing in it is a container's
