"""Plants mechanical faults in the kernels, and counts those that give wrong numbers and still pass verify.

The exit status is 1 if any does.
"""

# ruff: noqa: E402, T201
import argparse
import math
import sys
from fnmatch import fnmatchcase
from pathlib import Path

# Run as `python tools/mutation`, this package is not on the path yet; nor is repack, unless it is installed.
_TOOLS = Path(__file__).resolve().parents[1]
sys.path[:1] = [str(_TOOLS), str(_TOOLS.parent)]

from mutation import campaign, report, results
from repack.formats.layouts.for_raw import KERNEL_LAYOUTS


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python tools/mutation", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    run = commands.add_parser("run", help="judge mutants, and add them to the results; those already there are skipped")
    run.add_argument("results", type=Path, help="a JSON-lines file")
    run.add_argument("--seed", type=int, default=0, help="of the mutants, the containers and the workload")
    run.add_argument("--count", type=int, default=1000, help="mutants in all; about half give wrong numbers")
    run.add_argument("--seconds", type=float, default=math.inf, help="take about this long at most")
    run.add_argument("--jobs", type=int, default=1, help="workers at once")
    run.add_argument("--api", choices=["opencl", "vulkan"], help="by default both")
    run.add_argument("--layouts", nargs="+", default=["*"], metavar="GLOB", help="such as 'moe.*'")
    run.add_argument("--kernels", nargs="+", default=["*"], metavar="GLOB", help="such as 'matvec*'")
    run.add_argument("--files", nargs="+", default=["*"], metavar="GLOB", help="of sources, such as '*/readers/*'")
    run.add_argument("--device", help="an index or a part of a name, as for `repack verify`")
    run.add_argument("--as-gpu", action="store_true", help="give a CPU driver the code and the launches of a GPU")
    run.add_argument("--emulate-tensor-cores", action="store_true", help="so that any OpenCL device runs their kernels")
    run.add_argument("--verify", choices=["full", "quick", "checksums-only"], default="full")
    run.add_argument("--verify-all", action="store_true", help="also verify the mutants that pass the workload")

    rerun = commands.add_parser("rerun", help="judge some of the results' mutants again, and add the new results")
    rerun.add_argument("results", type=Path)
    rerun.add_argument("ids", nargs="*", help="by default the survivors")

    summary = commands.add_parser("report", help="sum up one or more files of results")
    summary.add_argument("results", type=Path, nargs="+")
    return parser


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    files = options.results if options.command == "report" else [options.results]
    if options.command != "run" and (missing := [file for file in files if not file.exists()]):
        parser.error(f"there is no file {missing[0]}")
    known = results.read(files)

    def record(result: results.Result) -> None:
        results.append(options.results, result)
        print(report.headline(result), file=sys.stderr, flush=True)

    if options.command == "run":
        of_api = [layout.id for layout in KERNEL_LAYOUTS.values() if options.api in (None, layout.api)]
        layouts = [layout for layout in of_api if any(fnmatchcase(layout, glob) for glob in options.layouts)]
        if not layouts:
            parser.error("no layout matches --api and --layouts")
        setup = results.Setup(
            seed=options.seed,
            device=options.device,
            as_gpu=options.as_gpu,
            emulates_tensor_cores=options.emulate_tensor_cores,
            verify=options.verify,
        )
        campaign.run(
            setup,
            layouts,
            options.count,
            record,
            kernels=options.kernels,
            files=options.files,
            done=list(known.values()),
            seconds=options.seconds,
            jobs=options.jobs,
            verify_all=options.verify_all,
        )
    elif options.command == "rerun":
        if unknown := [each for each in options.ids if each not in known]:
            parser.error(f"{options.results} has no mutant {unknown[0]}")
        survivors = [result for result in known.values() if result.survived]
        campaign.rerun([known[each] for each in options.ids] or survivors, record)

    found = list(results.read(files).values())
    print(*report.lines(found), sep="\n")
    return int(any(result.survived for result in found))


if __name__ == "__main__":
    sys.exit(main())
