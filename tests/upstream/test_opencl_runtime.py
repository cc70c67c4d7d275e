"""`verify --runtime` on llama.cpp's OpenCL backend, as an emulated Adreno 830.

See docs/internals/runtime-findings.md.
"""

import os
from pathlib import Path

import pytest
from upstream import builds
from upstream.emulator import ADRENO_830, ADRENO_TARGET, OPENCL_ALONE, TIMEOUT

import repack
from repack.formats.types import TYPES
from repack.verification.on_host.generated import valid_blocks
from repack.verification.on_host.weights import is_checkable
from support.gguf_files import STRING, U32, entry, write_gguf
from support.llama_loader import link
from support.requirements import require
from support.tensors import Weights

pytestmark = pytest.mark.upstream
MATRIX = (512, 512)  # the smallest that the Adreno kernels take
BANK = (4, 64, 512)
KINDS = [kind.name for kind in TYPES.values() if is_checkable(kind)]
DECLINED_AS_MATRICES = {"tq1_0", "tq2_0", "nvfp4"}
TAKEN_AS_BANKS = {"f32", "f16", "bf16", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q4_k", "q5_k", "q6_k", "mxfp4"}


@pytest.fixture
def outcome(emulator, runner, tmp_path):
    """Verifies a model of one tensor, and says whether it was right, wrong or declined."""

    def verify(kind, shape, role="attn_q", runner=runner, **variables):
        tensor = Weights(f"blk.0.{role}.weight", kind, shape, valid_blocks(TYPES[kind], shape))
        entries = [entry("general.architecture", STRING, "llama"), entry("llama.expert_used_count", U32, 2)]
        model = write_gguf(tmp_path / "model.gguf", [tensor], entries)
        try:
            report = repack.verify(model, runtime=emulator.runtime(ADRENO_830, runner, **variables), timeout=TIMEOUT)
        except repack.NoDeviceError as error:
            if "declines" not in str(error):
                raise
            return "declined"
        print(report.tensors[0])  # which pytest shows if the test fails
        return "right" if report.ok else "wrong"

    return verify


@pytest.mark.parametrize("kind", KINDS)
def test_a_matrix_is_right_or_declined(kind, outcome):
    assert outcome(kind, MATRIX) == ("declined" if kind in DECLINED_AS_MATRICES else "right")


@pytest.mark.parametrize("role", ["ffn_up_exps", "ffn_down_exps"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_bank_is_right_or_declined(kind, role, outcome):
    assert outcome(kind, BANK, role) == ("right" if kind in TAKEN_AS_BANKS else "declined")


@pytest.mark.parametrize("kind", ["q5_k", "q6_k"])
def test_codes_that_are_read_as_floats_are_found_wrong(kind, outcome):
    assert outcome(kind, MATRIX, EMULATE_LITERAL="1") == "wrong"


@pytest.mark.parametrize("rows", [513, 514, 516, 544])
def test_q4_0_is_right_with_any_number_of_rows(rows, outcome):
    assert outcome("q4_0", (rows, 512)) == "right"


@pytest.fixture(scope="module")
def older_runner(runner_source, tmp_path_factory):
    chosen = require(os.environ.get("LLAMA_CPP_0C1E57098"), "llama.cpp at that commit, in LLAMA_CPP_0C1E57098")
    checkout, folder = Path(chosen).resolve(), tmp_path_factory.mktemp("older")
    libraries = builds.unpatched(checkout, folder / "build", "ggml", *OPENCL_ALONE)
    return [link(runner_source, folder, [checkout / "ggml" / "include"], libraries, "-O2", "-lggml", "-lggml-base")]


@pytest.mark.parametrize("rows", [513, 514, 516, 544])
def test_q4_0_of_an_older_commit_is_found_wrong_unless_4_divides_its_rows(rows, older_runner, outcome):
    assert outcome("q4_0", (rows, 512), runner=older_runner) == ("wrong" if rows % 4 else "right")


def first_of(container, layout):
    return next(tensor for tensor in repack.inspect(container).tensors if tensor.layout == layout)


def test_planes_go_under_the_kernels_as_they_lie_and_other_layouts_as_blocks(gguf_named, convert, emulator, runner):
    other = "blk.0.attn_k.weight"
    container = convert(gguf_named("own-head"), target=ADRENO_TARGET, layouts={other: "moe"})
    as_stored = [first_of(container, layout).name for layout in ("noshuffle.q4_0", "trans4.q4_0", "soa.mxfp4")]
    runtime = emulator.runtime(ADRENO_830, runner)
    report = repack.verify(container, runtime=runtime, tensors=[*as_stored, other], timeout=TIMEOUT)
    assert report.ok, [verdict for verdict in report.tensors if not verdict.ok]
    took_planes = {verdict.name: verdict.took_planes for verdict in report.tensors}
    assert took_planes == dict.fromkeys(as_stored, True) | {other: False}


def test_a_byte_that_changes_in_the_driver_is_found_at_its_row_and_column(gguf_named, convert, emulator, runner):
    container = convert(gguf_named("own-head"), target=ADRENO_TARGET)
    tensor, row, column = first_of(container, "noshuffle.q4_0"), 301, 202
    rows, columns = tensor.shape
    byte = 2 * (column // 4 * rows + row) + column % 4 // 2  # in u16 [K/4, M]
    runtime = emulator.runtime(ADRENO_830, runner, EMULATE_DAMAGE=f"{rows * columns // 2}:{byte}")
    (verdict,) = repack.verify(container, runtime=runtime, tensors=tensor.name, timeout=TIMEOUT).tensors
    assert verdict.took_planes
    assert {(failure.row, failure.column) for failure in verdict.failures} == {(row, column)}
