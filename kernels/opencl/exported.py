"""Describes the launches that the library makes, for a runtime that makes them itself.

docs/reference/kernels.md has the format.

Nothing here knows a kernel. The library's own code runs for each number of tokens, and its launches are written down.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from repack.formats.arrays import Array
from repack.formats.container.pieces import plane_runs
from repack.formats.geometry import Dims
from repack.formats.layouts import Layout
from repack.kernels import launch_limits
from repack.kernels.device import Buffer
from repack.kernels.formulas import Traced, formula_of
from repack.kernels.matrix import default_that_builds, offered_for_shape
from repack.kernels.opencl import programs
from repack.kernels.parts import load_part, split
from repack.kernels.prepared import Call, launches_of, stand_ins
from repack.kernels.scratch import Role
from repack.kernels.spec import PLANES, Part
from repack.kernels.suite import Launch, Suite

Json = dict[str, Any]


class Shape(NamedTuple):
    """Tensors that agree in these have the same launches."""

    layout: Layout
    dims: Dims
    experts_per_token: int  # 0 for a plain matrix


class _Plane(NamedTuple):
    """The handle of a buffer that stands in for a part's plane."""

    argument: Json


class Description:
    """That of one shape's product. `sources` collects the files that it names."""

    def __init__(self, suite: Suite, shape: Shape, sources: dict[str, str], planes: Mapping[str, Array] | None) -> None:
        """A suite that tunes needs real `planes` to time."""
        self._suite, self._shape, self._sources = suite, shape, sources
        self._planes: list[Json] = []
        layout, dims = shape.layout, shape.dims
        regions = list(split(layout, dims, suite.driver.info.max_buffer))
        self._parts = [self._with_stand_ins(Part(layout, region, region.dims(dims), planes=[])) for region in regions]
        self._to_choose_by = load_part(suite, layout, dims, planes, regions[0]) if planes else self._parts[0]
        self._offered = offered_for_shape(suite, layout, dims)

    def _with_stand_ins(self, part: Part) -> Part:
        first = len(self._planes)
        for index, plane in enumerate(part.layout.kernel_planes):
            starts, length = runs = plane_runs(part.layout, plane, self._shape.dims, part.region)
            part.planes.append(Buffer(_Plane({"plane": first + index}), runs.nbytes))
            stride = starts.step if len(starts) > 1 else length
            where = {"offset": starts.start, "bytes": length, "runs": len(starts), "stride": stride}
            self._planes.append({"name": plane.name, **where})
        part.code_image = Buffer(_Plane({"image": first}), part.planes[0].nbytes)
        return part

    def _arguments(self, launch: Launch) -> Iterator[Json]:
        plane_names = [f"{plane.name}_plane" for plane in self._shape.layout.kernel_planes]
        names = (plane_names if name == PLANES else [name] for name in launch.kernel.arguments)
        for name, value in zip(itertools.chain(*names), launch.values, strict=True):
            if not isinstance(value, Buffer):
                yield {"name": name, "number": formula_of(value)}
            elif isinstance(value.handle, _Plane):
                yield {"name": name, **value.handle.argument}
            else:
                yield {"name": name, "buffer": value.handle.name}

    def _launch(self, launch: Launch) -> Json:
        suite, kernel, grid = self._suite, launch.kernel, launch.grid
        file = programs.file_name(kernel, launch.layout)
        if file not in self._sources:
            self._sources[file] = programs.source(kernel, launch.layout)
        on_cpu = suite.driver.info.type == "cpu"
        return {
            "file": file,
            "kernel": kernel.entry,
            "options": programs.exported_options(kernel, suite.features, on_cpu, launch.small_buffers),
            "groups": [formula_of(grid.width), formula_of(grid.height)],
            "items": launch.items,
            "most_groups": launch_limits.most_groups(grid, suite.launch_budget) if len(launch.slices) > 1 else 0,
            "arguments": list(self._arguments(launch)),
        }

    def _range_of_one(self, tokens: int) -> Json:
        """A bank is described with a row of x for each position, which needs the most scratch."""
        suite, (_, dims, experts_per_token) = self._suite, self._shape
        routed = experts_per_token > 0
        positions = Traced(tokens, "N") * max(1, experts_per_token)
        product = default_that_builds(suite, self._offered, self._to_choose_by, int(positions), routed)
        call = Call(product, positions, Traced(1, "picks") if routed else 1, routed)
        launches = launches_of(suite, self._parts, dims, call)
        scratch = [
            {"name": buffer.name, "bytes": int(nbytes), "zeros": buffer.role is Role.COUNTERS}
            for buffer, nbytes in stand_ins(launches).items()
            if buffer.role is not Role.OPERAND
        ]
        described = list(map(self._launch, launches))
        return {"tokens": [tokens, tokens], "product": product.name, "scratch": scratch, "launches": described}

    def as_json(self, most_tokens: int) -> Json:
        layout, dims, experts_per_token = self._shape
        most_positions = launch_limits.most_positions(self._suite.driver.info, dims)
        fitting = max(1, most_positions // max(1, experts_per_token))
        singles = map(self._range_of_one, range(1, min(most_tokens, fitting) + 1))
        alike = itertools.groupby(singles, key=lambda single: single["launches"])
        return {
            "layout": layout.id,
            "shape": list(dims),
            "experts_per_token": experts_per_token,
            "planes": self._planes,
            "ranges": [_joined(list(group)) for _, group in alike],
        }


def _joined(singles: list[Json]) -> Json:
    """Join ranges of one number of tokens each, which have the same launches and so the same scratch buffers."""
    first, last = singles[0], singles[-1]
    by_buffer = zip(*(single["scratch"] for single in singles), strict=True)
    largest = [max(sizes, key=lambda buffer: buffer["bytes"]) for sizes in by_buffer]
    return first | {"tokens": [first["tokens"][0], last["tokens"][1]], "scratch": largest}
