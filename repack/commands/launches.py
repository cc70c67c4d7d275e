"""The launches.json of `export_kernels`: what the library would launch for a container's tensors on one device."""

from __future__ import annotations

import contextlib
import functools
import json
from pathlib import Path

from repack.benchmark.choices import chosen_tokens
from repack.execution.options import DeviceOptions
from repack.execution.workers import start_worker
from repack.execution.workplace import Workplace
from repack.formats.container.records import Record
from repack.formats.release import VERSION
from repack.kernels.opencl.exported import Description, Shape
from repack.model import flat_planes, map_tensors
from repack.planning.calls import ModelCalls
from repack.storage.container import Container

_FORMAT = 1


def _shape(record: Record, calls: ModelCalls) -> Shape | None:
    """A stack of matrices that no router picks from, as attention may have, is given one id for each token."""
    if not record.layout or record.layout.api != "opencl":
        return None
    experts_per_token = (calls.spec(record).picks or 1) if record.dims.experts > 1 else 0
    return Shape(record.layout, record.dims, experts_per_token)


def _describe(path: Path, most_tokens: int, tune: bool, place: Workplace) -> dict[str, str]:
    suite = place.suite("opencl")
    suite.tunes = tune
    with Container(path) as container:
        records, tensors = container.manifest.records, map_tensors(container, trusted=False)
    calls = ModelCalls(container.header, records)
    shapes = {record.name: shape for record in records if (shape := _shape(record, calls))}
    examples = {shape: tensors[name] for name, shape in shapes.items()}
    sources: dict[str, str] = {}
    products = []
    for shape, tensor in examples.items():
        planes = flat_planes(tensor.layout, tensor.shape, tensor.planes, for_kernels=True)[2] if tune else None
        products.append(Description(suite, shape, sources, planes).as_json(most_tokens))
    info, distinct = suite.driver.info, list(examples)
    described = {
        "format": _FORMAT,
        "repack_version": VERSION,
        "device": {"name": info.name, "platform": info.platform, "driver": info.driver},
        "tensors": {name: distinct.index(shape) for name, shape in shapes.items()},
        "products": products,
    }
    return sources | {"launches.json": json.dumps(described, ensure_ascii=False) + "\n"}


def describe_launches(path: Path, options: DeviceOptions, tokens: int, tune: bool) -> dict[str, str]:
    """Return the texts of launches.json and of the sources that it names, by file name."""
    most_tokens = max(chosen_tokens([tokens]))
    with contextlib.closing(start_worker(options)) as worker:
        return worker.call(functools.partial(_describe, path, most_tokens, tune))
