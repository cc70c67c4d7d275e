"""The commands and their arguments. Each is one call of the library, and one way to show its result."""

from __future__ import annotations

import re
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar

import click

import repack
from repack.cli import checked_run, console, exits, handover, junit, views
from repack.cli.progress_bar import progress_bar
from repack.formats.messages import joined

F = TypeVar("F", bound=Callable[..., Any])
_SIZE = re.compile(r"(?P<number>\d+(\.\d+)?) *((?P<prefix>[kmgt])(?P<binary>i)?)?b?", re.I)
_SHAPE = re.compile(r"\d{1,12}(x\d{1,12}){1,2}", re.I)
_POWERS = {"k": 1, "m": 2, "g": 3, "t": 4}
_USES = {
    "To ship a model": {
        "convert": "Once, to make a container; for llama.cpp, with --runtime.",
        "verify": "Before a release, to prove this model on this device.",
        "run": "To start your unpatched llama.cpp on a container.",
        "inspect": "To see a file's tensors, layouts and size on a device.",
        "restore": "To get the GGUF back from a container.",
    },
    "To find out what is wrong": {
        "run --check": "When a model writes garbage, in front of that command.",
        "replay": "To try a failure that it saved, without the model.",
        "selftest": "To try a device and its driver when you have no model.",
        "devices": "To see which devices there are, and their names.",
    },
    "To use the kernels in a program of your own": {
        "kernels": "To get the OpenCL sources that a container needs.",
        "bench": "To time them, also beside your llama.cpp's.",
    },
    "To reach a device that has no Python": {
        "agent": "To get the agent for --via, or with --ggml the runner.",
    },
}


def _options(*options: Callable[[F], F]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object, on failure too.")
_force = click.option("--force", is_flag=True, help="Replace an existing output.")
_portable = click.option("--portable", is_flag=True, help="Use plain dot products and buffers, to bisect a fault.")
_tune = click.option("--tune", is_flag=True, help="Choose kernels by timing them on the device, not by rule alone.")
_require_gpu = click.option("--require-gpu", is_flag=True, help="Exit 4 unless kernels run on a GPU.")
_junit = click.option("--junit", "junit_file", metavar="FILE", help="Also write the result as JUnit XML.")
_link = _options(
    click.option("--via", metavar="COMMAND", help="Reach the device through the agent that COMMAND starts."),
    click.option(
        "--timeout", type=float, default=120, metavar="SECONDS", help="How long a driver may be silent [120]."
    ),
)
_runtime = click.option(
    "--runtime", metavar="BUILD", help="Use your llama.cpp: its folder, one of its programs, or a runner's command."
)
_device = _options(
    click.option("--device", metavar="D", help="An index from `repack devices`, or a part of a name [the best GPU]."),
    _link,
)


def _size(context: click.Context, parameter: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    if not (match := _SIZE.fullmatch(text.strip())):
        raise click.BadParameter(f"{text!r} is no size; write it like 12G, 512MiB or 8000000000")
    base = 1024 if match["binary"] else 1000
    power = _POWERS[match["prefix"].lower()] if match["prefix"] else 0
    return int(Decimal(match["number"]) * base**power)


def _overrides(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> list[tuple[str, str]]:
    overrides = []
    for text in texts:
        pattern, equals, family = text.rpartition("=")
        if not equals:
            raise click.BadParameter(f"{text!r} is not GLOB=FAMILY, such as 'blk.*.ffn_*=moe'")
        overrides.append((pattern, family.lower()))
    return overrides


def _shapes(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> list[list[int]]:
    for text in texts:
        if not _SHAPE.fullmatch(text):
            raise click.BadParameter(f"{text!r} is no shape; write it like 4096x4096, or 128x768x2048 for a bank")
    return [[int(size) for size in text.lower().split("x")] for text in texts]


def _numbers(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> list[int]:
    try:
        return [int(number) for text in texts for number in text.split(",")]
    except ValueError:
        raise click.BadParameter("write whole numbers with commas between them, like 1,16,512") from None


def _version(context: click.Context, parameter: click.Parameter, wanted: bool) -> None:
    if wanted:
        packer = {"c": "C extension", "numpy": "NumPy fallback"}[repack.packer()]
        console.say([f"repack {repack.__version__} (packer: {packer})"])
        context.exit()


def _only_container() -> Path:
    found = sorted(path for path in Path().iterdir() if path.name.lower().endswith((".rpk", ".rpk.zst")))
    found = [path for path in found if not path.name.startswith("._")]  # macOS leaves these on other systems' disks
    if not found:
        raise repack.InputError(
            "there is no .rpk container in this folder; name one, or make one with `repack convert`"
        )
    if len(found) > 1:
        raise repack.UsageError(f"there are {len(found)} containers in this folder; name one, such as {found[0]}")
    return found[0]


class _Command(click.Command):
    """Refuses an option that takes one value and is given twice. Click would silently keep the last."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option in given:
            if isinstance(option, click.Option) and not (option.multiple or option.is_flag) and given.count(option) > 1:
                raise click.UsageError(f"{option.opts[-1]} is given more than once, and takes one value", ctx)
        return super().parse_args(ctx, args)


class _Commands(click.Group):
    command_class = _Command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for job, uses in _USES.items():
            with formatter.section(job):
                formatter.write_dl(list(uses.items()))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.option("--version", is_flag=True, is_eager=True, expose_value=False, callback=_version, help="Show the version.")
def commands() -> None:
    """Rewrite a GGUF model into the layouts that kernels read, and prove them right on the device.

    Exit codes: 0 done, 1 verification failed, 2 wrong usage, 3 bad input, 4 no usable device, 5 cannot write,
    6 the driver failed.
    """


@commands.command()
@click.argument("source", metavar="MODEL.gguf")
@click.option("-o", "--output", metavar="OUT", help="A file or a folder [MODEL.rpk beside the source].")
@click.option(
    "--target",
    metavar="T",
    help="opencl, opencl-full, vulkan, llama.cpp-avx2, llama.cpp-dotprod, llama.cpp-i8mm or llama.cpp-1.0-adreno8"
    " [opencl].",
)
@click.option("--runtime", metavar="BUILD", help="Ask your llama.cpp, by its folder or a program, for its layouts.")
@click.option("--plan", metavar="PLAN.json", help="Follow a plan that llama.cpp wrote, not a target.")
@click.option(
    "--layout",
    "layouts",
    metavar="GLOB=FAMILY",
    multiple=True,
    callback=_overrides,
    help="Give the matching tensors that can take it this family: tiled, moe, trans4, noshuffle, soa, vulkan, cpu4x4,"
    " cpu4x8, cpu8x4, cpu8x8 or raw.",
)
@click.option("--max-device-bytes", metavar="SIZE", callback=_size, help="Refuse a model that needs more, such as 12G.")
@click.option("--compress", is_flag=True, help="Write MODEL.rpk.zst, in zstd's seekable format.")
@_force
@click.option("--allow-damaged", is_flag=True, help="Convert a model that has holes, NaNs or infinities.")
@click.option("--verify", is_flag=True, help="Verify the container before it gets its name.")
@_device
@click.option("--dry-run", is_flag=True, help="Show the plan and the size, and write nothing.")
@click.option("--threads", type=click.IntRange(min=1), metavar="N", help="The most workers to use [all cores].")
@_json
def convert(as_json: bool, **arguments: Any) -> int:
    """Convert a GGUF model, given any of its shards, to a container.

    Given a container, it lays out the model in that anew.
    """
    with progress_bar() as progress:
        result = repack.convert(**arguments, progress=progress)
    console.warn(result.warnings)
    if result.verification:
        console.warn(result.verification.warnings)
    fields = console.fields(result.container) | console.fields(result)
    del fields["container"]  # in JSON its fields stand beside the result's own
    return console.show(fields, views.conversion(result), as_json)


@commands.command()
@click.argument("path", metavar="[FILE]", required=False)
@_device
@_runtime
@_require_gpu
@click.option(
    "--min-coverage", type=float, metavar="PERCENT", help="Fail unless the device proves this share of the weights."
)
@click.option("--source", metavar="MODEL.gguf", help="Also prove that the container was made from this model.")
@click.option("--expect", metavar="ID", help="Fail on any container but the one with this id.")
@click.option("--tensor", "tensors", metavar="GLOB", multiple=True, help="Check only the matching tensors.")
@click.option("--quick", is_flag=True, help="Check one tensor of each layout and shape.")
@click.option(
    "--tokens", metavar="N,...", multiple=True, callback=_numbers, help="With --runtime: the batch sizes to try."
)
@click.option("--save-failure", metavar="DIR", help="With --runtime: write the smallest GGUF that still fails.")
@click.option("--checksums-only", is_flag=True, help="Check the bytes on the host, with no device.")
@_portable
@_junit
@_json
def verify(path: str | None, junit_file: str | None, as_json: bool, **arguments: Any) -> int:
    """Prove a container's bytes, weights and kernels on a device.

    With --runtime the kernels are those of your own ggml build, and FILE may be a plain GGUF.
    Without FILE, it takes the one container in the current folder.
    """
    with junit.reporting(junit_file, "verify") as write_junit, progress_bar() as progress:
        report = repack.verify(_only_container() if path is None else path, **arguments, progress=progress)
        write_junit(junit.verification(report))
    console.warn(report.warnings)
    return console.show(console.fields(report), views.verification(report, arguments["portable"]), as_json)


@commands.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", metavar="PROGRAM [ARGS]...", nargs=-1)
@click.option(
    "--require-mapped", is_flag=True, help="Stop the program, with exit code 1, unless its weights are mapped."
)
@click.option("--check", is_flag=True, help="Check what the program computes, and say why its output is wrong.")
@click.option("--check-every", type=int, metavar="N", help="After the first 64 graphs, check one in N. [default: 32]")
@click.option("--save-failure", metavar="DIR", help="With --check: keep the nodes that fail, for `repack replay`.")
@click.option("--report", metavar="FILE", help="With --check: also write the verdict as JSON.")
@click.option("--junit", "junit_file", metavar="FILE", help="With --check: also write the verdict as JUnit XML.")
@click.option("--print-env", is_flag=True, help="Print the variables that do the same without Python, and run nothing.")
def run(command: tuple[str, ...], report: str | None, junit_file: str | None, print_env: bool, **arguments: Any) -> int:
    """Start an unpatched llama.cpp, so that it runs containers or is checked.

    PROGRAM is one of llama.cpp's, or one that uses its library, as Python does with llama-cpp-python. It keeps its
    streams, signals and exit code. For example: repack run llama-server -m model.rpk

    With --check, the verdict goes to stderr when the program ends, and a fault makes the exit code 1.
    """
    if not command and not print_env:
        raise click.UsageError("name the program to start, as in: repack run llama-server -m model.rpk")
    if (report is not None or junit_file is not None) and (print_env or not arguments["check"]):
        raise click.UsageError("--report and --junit need --check, and cannot go with --print-env")

    def environment_for(results: str | None = None) -> dict[str, str]:
        program = command[0] if command else None
        return repack.run_environment(program, results=results, base=handover.environment_at_start(), **arguments)

    if print_env:
        environment_for()
        console.say(f"{name}={value}" for name, value in repack.run_environment(base={}, **arguments).items())
        return 0
    if not arguments["check"]:
        handover.become(command, environment_for())
    return checked_run.run_checked(command, environment_for, report, junit_file)


@commands.command()
@click.argument("path", metavar="FILE")
@click.option("--runtime", metavar="FOLDER", required=True, help="Your llama.cpp build, or one of its programs.")
@click.option("--device", metavar="NAME", help="ggml's name for the device. [default: the one that failed]")
@_json
def replay(path: str, as_json: bool, **arguments: Any) -> int:
    """Check the nodes that `run --check --save-failure` kept, without the model."""
    check = repack.replay(path, **arguments)
    if not check.ok and not check.faults:
        raise repack.NoDeviceError(f"{path}: nothing could be checked on that device; choose another --device")
    return console.show(console.fields(check), check.verdict, as_json)


@commands.command()
@click.option("--layout", "layouts", metavar="GLOB", multiple=True, help="Try only these layouts, such as '*.q4_k'.")
@_device
@_runtime
@_require_gpu
@_portable
@_junit
@_json
def selftest(junit_file: str | None, as_json: bool, **arguments: Any) -> int:
    """Try every layout and kernel on a device, without a model.

    It goes on after a failure, and ends with a table of what is safe to use there.
    """
    with junit.reporting(junit_file, "selftest") as write_junit, progress_bar() as progress:
        report = repack.selftest(**arguments, progress=progress)
        write_junit(junit.selftest(report))
    console.warn(report.warnings)
    console.show(console.fields(report), views.selftest(report), as_json)
    return report.exit_code


@commands.command()
@click.argument("path", metavar="FILE")
@_json
def inspect(path: str, as_json: bool) -> int:
    """Describe a container, or a GGUF with the plan it would get."""
    result = repack.inspect(path)
    return console.show(console.fields(result), views.inspection(result), as_json)


@commands.command()
@click.argument("path", metavar="FILE")
@click.option("-o", "--output", metavar="OUT", help="A file or a folder [MODEL.gguf beside the container].")
@_force
@_json
def restore(as_json: bool, **arguments: Any) -> int:
    """Rebuild the source from a container, identical to the byte."""
    with progress_bar() as progress:
        result = repack.restore(**arguments, progress=progress)
    console.warn(result.warnings)
    return console.show(console.fields(result), views.restoration(result), as_json)


@commands.command()
@_link
@_runtime
@_json
def devices(as_json: bool, **arguments: Any) -> int:
    """List the OpenCL and Vulkan devices, or those of a ggml build."""
    found = repack.devices(**arguments)
    if not found.devices:
        raise repack.NoDeviceError("there is no device: " + joined("; or ", found.hints))
    console.warn(found.hints)
    listed = [{"index": index} | console.fields(info) for index, info in enumerate(found.devices)]
    return console.show({"devices": listed, "hints": found.hints}, views.device_list(found), as_json)


@commands.command()
@click.argument("path", metavar="[FILE]", required=False)
@click.option("--layout", "layouts", metavar="GLOB", multiple=True, help="Time only these layouts, such as 'moe.*'.")
@click.option("--shape", "shapes", metavar="[Ex]MxK", multiple=True, callback=_shapes, help="Time this shape.")
@click.option(
    "--tokens", metavar="N,...", multiple=True, callback=_numbers, help="Time these batches [1,16,512; on a CPU 1,16]."
)
@_device
@_runtime
@click.option("--own-device", metavar="D", help="With --runtime, whose device --device then names: the one for repack.")
@_require_gpu
@_portable
@_tune
@_json
def bench(as_json: bool, **arguments: Any) -> int:
    """Time the kernels, on a container's shapes or on standard ones.

    With --runtime, your own ggml build is timed on the same products.
    """
    with progress_bar() as progress:
        result = repack.bench(**arguments, progress=progress)
    return console.show(console.fields(result), views.benchmark(result), as_json)


@commands.command()
@click.argument("path", metavar="FILE")
@click.option("-o", "--output", "folder", metavar="DIR", required=True, help="The folder to write to.")
@click.option("--launches", is_flag=True, help="Also write all that the library would launch on the device, and how.")
@click.option("--tokens", type=int, metavar="N", help="The largest batch that launches.json covers [512].")
@_device
@_portable
@_tune
@_force
@_json
def kernels(as_json: bool, **arguments: Any) -> int:
    """Write the OpenCL sources that a container needs.

    --tokens, --device, --via, --portable and --tune each imply --launches.
    """
    files = repack.export_kernels(**arguments)
    return console.show({"files": files}, map(str, files), as_json)


@commands.command()
@click.option("--ggml", is_flag=True, help="Print the runner that --runtime talks to instead.")
def agent(ggml: bool) -> int:
    """Print the C source of the agent that --via talks to."""
    console.say(repack.agent_source(ggml=ggml).splitlines())
    return 0


def main(arguments: list[str] | None = None) -> None:
    exits.run(commands, arguments)
