"""Advice names arguments and functions to a Python caller, and flags and commands on the command line."""

import re
import shlex
import shutil
from collections.abc import Callable
from typing import NamedTuple

import pytest

import repack
from repack.planning.targets import TARGETS
from support.commands import command
from support.containers import small_model
from support.gguf_files import write_gguf
from support.tensors import weights

FLAG_OR_COMMAND = re.compile(r"(?<![\w-])(--[a-z]|-o\b(?! NEW))|`repack [a-z]")  # -o NEW is zstd's


class Case(NamedTuple):
    call: Callable
    python_words: str
    line: str  # the same on the command line
    command_line_words: str


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = small_model(tmp_path)
    repack.convert(source)
    repack.convert(source, compress=True)
    repack.convert(source, "raw.rpk", layouts={"*": "raw"})
    write_gguf(tmp_path / "grows.gguf", [weights("blk.0.exps", "mxfp4", [2, 64, 32])])
    bad = weights("t", "q4_0", [1, 32])
    bad.data[0, 1] = 0x7B
    write_gguf(tmp_path / "huge.gguf", [bad])
    bad.data[0, 1] = 0x7E
    write_gguf(tmp_path / "nan.gguf", [bad])


def assert_worded_for_python(text, case):
    assert case.python_words in text
    assert not FLAG_OR_COMMAND.search(text), text


def assert_error_in_both_wordings(case):
    with pytest.raises(repack.RepackError) as raised:
        case.call()
    assert_worded_for_python(str(raised.value), case)
    run = command(*shlex.split(case.line), "--json")
    assert run.code == raised.value.exit_code
    assert case.command_line_words in run.err
    assert case.command_line_words in run.json["error"]["message"]


ERRORS = [
    Case(
        lambda: repack.convert("model.gguf"),
        "pass force=True to replace it, or choose another name",
        "convert model.gguf",
        "pass --force to replace it, or choose another name with -o",
    ),
    Case(lambda: repack.convert("model.gguf", ""), "or drop `output`", "convert model.gguf -o ''", "or drop -o"),
    Case(
        lambda: repack.convert("model.gguf", "model.gguf"),
        "choose another name",
        "convert model.gguf -o model.gguf",
        "choose another name with -o",
    ),
    Case(
        lambda: repack.convert("model.gguf", "no/such"),
        "or choose another",
        "convert model.gguf -o no/such",
        "or choose another with -o",
    ),
    Case(
        lambda: repack.convert("model.gguf", plan=""),
        "or drop `plan`",
        "convert model.gguf --plan ''",
        "or drop --plan",
    ),
    Case(
        lambda: repack.convert("model.gguf", plan="p", target="vulkan"),
        "give `plan` or `target`, not both",
        "convert model.gguf --plan p --target vulkan",
        "give --plan or --target, not both",
    ),
    Case(
        lambda: repack.convert("model.gguf", device=0),
        "`device` and `via` choose where `verify` runs; add verify=True,",
        "convert model.gguf --device 0",
        "--device and --via choose where --verify runs; add --verify,",
    ),
    Case(
        lambda: repack.convert("grows.gguf", max_device_bytes=3000),
        "fit with target='opencl-full' (2,176)",
        "convert grows.gguf --max-device-bytes 3000",
        "fit with --target opencl-full (2,176)",
    ),
    Case(
        lambda: repack.convert("huge.gguf"),
        "as it is with layouts={'t': 'raw'}",
        "convert huge.gguf",
        "as it is with --layout t=raw",
    ),
    Case(lambda: repack.convert("nan.gguf"), "allow_damaged=True", "convert nan.gguf", "--allow-damaged"),
    Case(
        lambda: repack.restore("model.gguf"), "with `repack.convert()`", "restore model.gguf", "with `repack convert`"
    ),
    Case(
        lambda: repack.export_kernels("raw.rpk", "out"),
        "`repack.inspect()` shows why",
        "kernels raw.rpk -o out",
        "`repack inspect` shows why",
    ),
    Case(
        lambda: repack.verify("model.rpk", checksums_only=True, quick=True),
        "checksums_only=True runs no kernel, and quick=True is",
        "verify model.rpk --checksums-only --quick",
        "--checksums-only runs no kernel, and --quick is",
    ),
    Case(
        lambda: repack.verify("model.rpk", expect="0"),
        "`repack.inspect()` returns",
        "verify model.rpk --expect 0",
        "`repack inspect` prints",
    ),
    Case(
        lambda: repack.verify("model.rpk", checksums_only=True, tensors="x"),
        "tensors='x' matches no tensor; `repack.inspect()` lists",
        "verify model.rpk --checksums-only --tensor x",
        "--tensor 'x' matches no tensor; `repack inspect` lists",
    ),
    # This one is raised in the driver's process.
    Case(
        lambda: repack.verify("raw.rpk", require_gpu=True),
        "and require_gpu=True fails",
        "verify raw.rpk --require-gpu",
        "and --require-gpu fails",
    ),
]

REMARKS = [
    Case(
        lambda: repack.convert("grows.gguf", dry_run=True).notes,
        "with target='opencl-full' they",
        "convert grows.gguf --dry-run",
        "with --target opencl-full they",
    ),
    Case(
        lambda: repack.convert("grows.gguf", dry_run=True, layouts={"*": "raw"}).notes,
        "reason: chosen with `layouts`",
        "convert grows.gguf --dry-run --layout *=raw",
        "reason: chosen with --layout",
    ),
    Case(
        lambda: repack.convert("grows.gguf", dry_run=True, layouts={"x": "moe"}).warnings,
        "layouts={'x': 'moe'} changes no",
        "convert grows.gguf --dry-run --layout x=moe",
        "--layout x=moe changes no",
    ),
    Case(
        lambda: repack.convert("grows.gguf", "a.zst", dry_run=True).warnings,
        "without compress=True",
        "convert grows.gguf -o a.zst --dry-run",
        "without --compress",
    ),
]


@pytest.mark.parametrize("case", ERRORS, ids=lambda case: case.line)
def test_errors(case):
    assert_error_in_both_wordings(case)


def test_a_full_disk(monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    case = Case(
        lambda: repack.convert("grows.gguf"), "choose another folder", "convert grows.gguf", "another folder with -o"
    )
    assert_error_in_both_wordings(case)


@pytest.mark.parametrize("case", REMARKS, ids=lambda case: case.line)
def test_notes_and_warnings(case):
    (remark,) = case.call()
    assert_worded_for_python(remark, case)
    run = command(*shlex.split(case.line))
    assert case.command_line_words in run.out + run.err
    report = command(*shlex.split(case.line), "--json").json
    assert any(case.command_line_words in text for text in report["notes"] + report["warnings"])


def test_convert_says_what_reads_its_result():
    own = command("convert", "grows.gguf", "--dry-run").out
    assert re.search(r"^read by: repack's own OpenCL kernels; .* llama.cpp .* --runtime", own, re.M)
    for target in TARGETS:
        said = repack.convert("grows.gguf", target=target, dry_run=True).read_by
        assert said.startswith("llama.cpp") == target.startswith("llama.cpp")


@pytest.mark.parametrize("line", ["convert model.gguf --target vulkan --target=opencl", "verify --device 0 --device 1"])
def test_a_second_value_does_not_replace_the_first(line):
    run = command(*line.split())
    assert (run.code, "is given more than once" in run.err) == (2, True)


def test_bench_refuses_any_glob_that_matches_nothing():
    run = command("bench", "--layout", "tiled.q4_k", "--layout", "tield.*")
    assert (run.code, "'tield.*' matches no layout" in run.err) == (2, True)
