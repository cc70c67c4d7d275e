"""The kernels that `export_kernels` writes, as docs/reference/kernels.md promises them."""

import re

import numpy as np
import pytest

import repack
from repack.kernels.spec import ceil_div
from support.commands import command
from support.containers import container_of
from support.paths import ROOT
from support.products import activations, routed_product
from support.tensors import decoded, relative_error

BANK = (3, 70, 352)


def documented_arguments():
    """For each kernel, the argument names in its code block."""
    page = re.sub(r"\[.*?\]", "", (ROOT / "docs" / "reference" / "kernels.md").read_text("utf-8"))
    return {name: re.findall(r"(\w+)[,)]", rest) for name, rest in re.findall(r"^    (\w+)(\([^)]*\))", page, re.M)}


@pytest.fixture
def exported(tmp_path, cl, queue):
    """A bank, its reference weights, and the kernels that `repack kernels` wrote for it."""
    path, (source,) = container_of(tmp_path, "moe.q5_0", BANK)
    run = command("kernels", path, "-o", tmp_path / "cl", "--json")
    assert run.code == 0 and sorted(run.json["files"]) == sorted(map(str, (tmp_path / "cl").iterdir()))
    has_mma = "mma" in repack.open_device(queue=queue).info.features
    kernels = {}
    for file in (tmp_path / "cl").iterdir():
        name = file.name.split(".")[0]
        assert name.removesuffix("_image") in documented_arguments()
        if name != "matmul_mma" or has_mma:
            program = cl.Program(queue.context, file.read_text("utf-8")).build("-cl-kernel-arg-info", cache_dir=False)
            kernels[name] = cl.Kernel(program, name.removesuffix("_image"))
    return repack.open(path).tensors["t0"], decoded(source), kernels


@pytest.mark.filterwarnings("ignore:Non-empty compiler output")
def test_the_exported_kernels_are_as_their_page_says(exported, cl, queue):
    tensor, reference, kernels = exported
    for kernel in kernels.values():
        names = [kernel.get_arg_info(index, cl.kernel_arg_info.NAME) for index in range(kernel.num_args)]
        documented = " ".join(documented_arguments()[kernel.function_name])
        assert names == documented.replace("PLANES", " ".join(f"{name}_plane" for name in tensor.planes)).split()

    def launch(name, width, height, **arguments):
        """The arguments go in the order in which they are written; PLANES is a list."""
        assert list(arguments) == documented_arguments()[name]
        planes = arguments.pop("PLANES", [])
        values = [*planes, *arguments.values()]
        values = [np.uint32(value) if isinstance(value, int) else value.data for value in values]
        kernels[name](queue, (64 * width, height), (64, 1), *values)

    def empty(nbytes):
        return cl.array.empty(queue, nbytes, np.uint8)

    # The routed batch, step by step as the page has it.
    experts, rows, columns = BANK
    tokens, picks = 40, 2
    x = activations(tokens, columns)
    ids = np.random.default_rng(0).choice(np.uint32([0, 2]), (tokens, picks))
    blocks, tiles = x.size // 32, ids.size // 32 + experts

    codes, scales = empty(x.size), empty(8 * blocks)
    launch(
        "quantize",
        width=ceil_div(blocks, 64),
        height=1,
        x=cl.array.to_device(queue, x),
        codes=codes,
        scales=scales,
        blocks=blocks,
    )

    slots, owners, count = empty(128 * tiles), empty(2 * tiles), empty(4)
    launch(
        "route",
        width=1,
        height=1,
        ids=cl.array.to_device(queue, ids),
        slots=slots,
        experts=owners,
        count=count,
        positions=ids.size,
        first_expert=0,
        E=experts,
    )

    slot_codes, slot_scales = empty(32 * tiles * columns), empty(8 * tiles * columns)
    launch(
        "gather",
        width=32 * tiles,
        height=1,
        codes=codes,
        scales=scales,
        slots=slots,
        count=count,
        slot_codes=slot_codes,
        slot_scales=slot_scales,
        K=columns,
        picks=picks,
    )

    y = empty(4 * ids.size * rows)
    launch(
        "matmul_dp4a",
        width=tiles,
        height=ceil_div(rows, 64),
        PLANES=[cl.array.to_device(queue, plane) for plane in tensor.planes.values()],
        x_codes=slot_codes,
        x_scales=slot_scales,
        slots=slots,
        experts=owners,
        count=count,
        y=y,
        M=rows,
        K=columns,
        y_stride=rows,
        y_first=0,
        N=ids.size,
        routed=1,
    )
    assert relative_error(y.get().view(np.float32).reshape(-1, rows), routed_product(reference, x, ids)) < 0.01


def test_exporting_keeps_edited_files_unless_forced(tmp_path):
    path, _ = container_of(tmp_path, "tiled.q4_k")
    files = repack.export_kernels(path, tmp_path / "a" / "b")
    original = files[0].read_text()
    assert repack.export_kernels(path, files[0].parent) == files
    files[0].write_text("mine")
    with pytest.raises(repack.OutputError):
        repack.export_kernels(path, files[0].parent)
    assert files[0].read_text() == "mine"
    repack.export_kernels(path, files[0].parent, force=True)
    assert files[0].read_text() == original
    with pytest.raises(repack.OutputError):
        repack.export_kernels(path, path)
    for_vulkan, _ = container_of(tmp_path, "vulkan.q8_0")
    with pytest.raises(repack.InputError, match="no OpenCL layout"):
        repack.export_kernels(for_vulkan, tmp_path / "none")
