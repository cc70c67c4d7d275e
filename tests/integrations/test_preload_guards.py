"""Under `repack run`, no program takes planes for blocks: it gets the true weights, or it is stopped with the cause."""

import shutil
import subprocess
from pathlib import Path

import pytest

from support.llama_cpp import llama_cpp
from support.llama_loader import assert_refused, environment_with, preloading

HERE = Path(__file__).parent
UNKNOWN_WAY = "in a way that repack does not know"


def start(*command, **variables):
    environment = environment_with(preloading() | variables)
    return subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")


def compiled(code, folder):
    """A library to preload beside repack's."""
    library = folder / "planted.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=code.encode(), check=True)
    return library


@pytest.fixture(scope="module")
def later_loader(link_stock):
    return link_stock(HERE / "later_loader.c", "-rdynamic", "-lggml-cpu", "-lggml-base")


@pytest.mark.parametrize(
    ("way", "buffer"),
    [("usual", "host"), ("usual", "repack"), ("in-parts", "host"), ("unseen", "host"), ("pinned", "host")],
)
def test_a_loader_whose_way_can_be_followed_gets_the_true_weights(way, buffer, later_loader, source, planned):
    expected = start(later_loader, source, way, buffer).stdout
    assert len(set(expected.split())) > 100
    assert start(later_loader, planned, way, buffer).stdout == expected


def test_a_loader_that_keeps_the_header_gets_the_true_weights(later_loader, source, planned):
    way = ("unseen-and-header-kept", "host")
    assert start(later_loader, planned, *way).stdout == start(later_loader, source, *way).stdout != ""


@pytest.mark.parametrize(
    ("way", "buffer", "cause"),
    [
        ("changed", "host", UNKNOWN_WAY),
        ("changed", "repack", UNKNOWN_WAY),
        ("unseen", "repack", UNKNOWN_WAY),
        ("unseen-and-changed", "host", UNKNOWN_WAY),
        ("renamed", "host", UNKNOWN_WAY),
        ("pointed-at", "host", UNKNOWN_WAY),
        ("lazy", "host", "frees a model's header"),
        ("header-freed-early", "host", "frees a model's header"),
    ],
)
def test_any_other_loader_is_stopped_before_it_computes(way, buffer, cause, later_loader, source, planned):
    assert start(later_loader, source, way, buffer).stdout
    done = start(later_loader, planned, way, buffer)
    assert (done.returncode, done.stdout) == (1, "")
    assert cause in done.stderr and "repack restore" in done.stderr


def test_llama_quantize_is_refused(link_stock, planned, tmp_path):
    done = start(link_stock(HERE / "quantize.c"), planned, tmp_path / "out.gguf")
    assert done.returncode == 1 and "can only be run as a model" in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("program", ["llama-gguf-split", "llama-gguf-hash"])
def test_a_tool_that_reads_tensors_is_refused(program, planned, tmp_path):
    output = [tmp_path / "piece"] if program == "llama-gguf-split" else []
    done = start(llama_cpp(f"bin/{program}"), planned, *output)
    assert done.returncode != 0 and "can only be run as a model" in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_program_may_list_the_tensors_and_is_stopped_when_it_asks_where_one_lies(link_stock, planned, tmp_path):
    code = tmp_path / "lister.c"
    code.write_text(
        """#include <gguf.h>
        int main(int count, char **words) {
            struct gguf_context *header = gguf_init_from_file(words[1], (struct gguf_init_params){true, NULL});
            puts(gguf_get_tensor_name(header, gguf_find_tensor(header, "blk.0.attn_q.weight")));
            printf("%zu", gguf_get_tensor_offset(header, 0));
        }"""
    )
    done = start(link_stock(code, "-lggml-base"), planned)
    assert (done.returncode, done.stdout) == (1, "blk.0.attn_q.weight\n")
    assert "can only be run as a model" in done.stderr


@pytest.mark.parametrize(
    "code",
    ["unsigned long ggml_tensor_overhead(void) { return 384; }", "char *ggml_get_name(char *t) { return t + 264; }"],
    ids=["size", "a field"],
)
def test_a_ggml_whose_structs_differ_is_refused(code, preloaded, planned, tmp_path):
    libraries = f"{preloading()['LD_PRELOAD']}:{compiled(code, tmp_path)}"
    assert_refused(preloaded(planned, LD_PRELOAD=libraries), "libggml-base", "structs", "b5649 to 1.0")


_REPLACE_ON_OPEN = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
FILE *ggml_fopen(const char *path, const char *mode) {
    if (path[1] != 'p') rename(getenv("OTHER"), path); /* not for the header, in /proc */
    return fopen(path, mode);
}
"""


def test_a_container_that_is_replaced_during_the_load_is_refused(preloaded, planned, mixed, tmp_path):
    """llama.cpp opens the path again, and would read the other file at the first one's offsets."""
    container, other = shutil.copy(planned, tmp_path / "a.rpk"), shutil.copy(mixed, tmp_path / "b.rpk")
    libraries = f"{preloading()['LD_PRELOAD']}:{compiled(_REPLACE_ON_OPEN, tmp_path)}"
    assert_refused(preloaded(container, LD_PRELOAD=libraries, OTHER=str(other)), "was replaced")


@pytest.mark.parametrize("order", [1, -1], ids=["first", "second"])
def test_a_container_cannot_be_one_of_several_files(order, link_stock, source, planned, tmp_path):
    code = tmp_path / "several.c"
    code.write_text(
        """#include <llama.h>
        int main(int count, const char **words) {
            return !llama_model_load_from_splits(words + 1, 2, llama_model_default_params());
        }"""
    )
    done = start(link_stock(code), *[planned, source][::order])
    assert done.returncode == 1 and "cannot be given with other files" in done.stderr
