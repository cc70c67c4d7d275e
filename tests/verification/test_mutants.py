"""A small seeded sample of tools/mutation, and the tool's own parts."""

import dataclasses
import os

import pytest
from mutation import campaign, mutants, report, results
from mutation.edits import possible_edits
from mutation.judging import Judge
from mutation.results import Setup, Status

from repack.formats.layouts.for_raw import KERNEL_LAYOUTS
from repack.kernels.opencl import catalogue, programs
from support.devices import local_device
from support.requirements import posix_only
from support.thoroughness import thorough

PROGRAM = """
#define WIDE 1
#define UNUSED 11
uint unused(void) { return 12; }
uint used(uint n) { return n + 13; }  // 14
kernel void entry(global uint *out) {
#if WIDE && !defined(NARROW)
    out[0] = used(15);
#else
    out[0] = unused() + 16;
#endif
    barrier(CLK_LOCAL_MEM_FENCE);
}
"""


def test_only_live_code_is_edited():
    edits = list(possible_edits(PROGRAM, "entry", "opencl"))

    def edited(kind):
        return {PROGRAM[edit.start : edit.end] for edit in edits if edit.kind == kind}

    assert edited("constant") == {"1", "13", "0", "15"}
    assert edited("operator") == {"+"}
    assert edited("statement") == {"out[0] = used(15)", "barrier(CLK_LOCAL_MEM_FENCE)"}


def test_mutants_follow_the_seed_and_each_changes_its_program():
    program = programs.program(catalogue.MATVEC, KERNEL_LAYOUTS["moe.q4_k"], (), on_cpu=True, small_buffers=True)
    drawn = mutants.draw("moe.q4_k", [program], seed=1, count=100)
    assert drawn[:10] == mutants.draw("moe.q4_k", [program], seed=1, count=10)
    assert drawn[:10] != mutants.draw("moe.q4_k", [program], seed=2, count=10)
    assert {mutant.kind for mutant in drawn} == {"operator", "constant", "bound", "statement", "narrowing"}
    for mutant in drawn:
        mutated = mutant.applied_to(program.source)
        assert mutant.after in mutated and program.source not in mutated
    in_one_file = mutants.draw("moe.q4_k", [program], seed=1, count=10, globs=["*/dot.cl"])
    assert {mutant.file for mutant in in_one_file} == {"kernels/opencl/cl/products/dot.cl"}


@pytest.mark.parametrize("product", [*catalogue.FEW_TOKENS, *catalogue.MATMUL_BF16], ids=lambda product: product.name)
def test_the_kernels_that_only_nvidia_runs_can_be_mutated(product):
    files = set()
    for layout in KERNEL_LAYOUTS["trans4.iq4_xs"], KERNEL_LAYOUTS["trans4.q4_0"]:  # one for each way to decode
        program = programs.program(product, layout, ("dot_ptx", "mma"), on_cpu=False, small_buffers=True)
        files |= {mutant.file for mutant in mutants.all_mutants(layout.id, program)}
    with_code = set(product.sources) - {"products/dot"}  # of which they take only a type
    assert files >= {f"kernels/opencl/cl/{source}.cl" for source in with_code}


def setup_for(layout, **options):
    api = KERNEL_LAYOUTS[layout].api
    local_device(api)
    return Setup(device=os.environ.get(f"REPACK_TEST_{api.upper()}"), **options)


@thorough  # the tool compiles every kernel anew, into a cache of its own
@posix_only
@pytest.mark.parametrize(("layout", "tensor"), [("noshuffle.q8_0", "tame"), ("vulkan.q8_0", "many")])
def test_verify_fails_every_mutant_that_gives_wrong_numbers(layout, tensor):
    found = []
    campaign.run(setup_for(layout, only_tensor=tensor), [layout], 4, found.append)
    assert len(found) == 4
    assert any(result.workload.status is Status.WRONG for result in found)
    assert not any(result.survived for result in found), "\n".join(report.lines(found))


@thorough
@posix_only
def test_a_verify_that_runs_no_kernel_leaves_a_survivor(tmp_path):
    layout = "vulkan.q8_0"
    with Judge(setup_for(layout, only_tensor="many", verify="checksums-only"), layout, tmp_path, tmp_path) as judge:
        candidates = mutants.all_mutants(layout, judge.programs[f"dequantize[{layout}]"])
        without_its_store = next(each for each in candidates if each.kind == "statement" and "out[" in each.before)
        result = judge.judge(without_its_store)
    assert result.survived
    text = "\n".join(report.lines([result]))
    mutant = result.mutant
    for part in "Survivors", result.id, f"{mutant.file}:{mutant.line}", mutant.after.strip(), result.workload.detail:
        assert part in text
    assert text.endswith("1 silently gave wrong numbers; verify failed 0 of them.")

    path, later = tmp_path / "results.jsonl", dataclasses.replace(result, seconds=0.0)
    results.append(path, result)
    results.append(path, later)
    assert results.read([path]) == {result.id: later}
