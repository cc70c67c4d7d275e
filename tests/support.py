"""What the tests share. The GGUF writer here uses none of repack's code, so it can judge repack's reader."""

import dataclasses
import functools
import hashlib
import json
import os
import struct
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import pytest

from repack.formats.blocks import TYPES
from repack.formats.layouts import LAYOUTS

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
_VALUE_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}


def require(present, what):
    """Skip on a developer's machine that lacks something; in CI, fail."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
    return present


class Weights(NamedTuple):
    name: str
    type: str
    shape: tuple  # outermost axis first
    data: np.ndarray  # uint8


def golden_blocks(kind, shape, seed=""):
    """uint8 [..., row bytes]: any bytes at all, but finite scales. Without a seed, the golden digests' input."""
    kind = TYPES[kind]
    stream = hashlib.shake_128((kind.name + seed).encode()).digest(kind.tensor_bytes(shape))
    blocks = np.frombuffer(stream, np.uint8).reshape(-1, kind.nbytes).copy()
    for name, field in kind.fields.items():
        if name in ("d", "m", "dm"):
            blocks[:, field.offset + 1] &= 0xBF
        elif name == "e":
            blocks[:, field.offset] = 116 + (blocks[:, field.offset] & 15)
    return blocks.reshape(*shape[:-1], kind.row_bytes((1, *shape)[-1]))


def weights(name, kind, shape):
    return Weights(name, kind, tuple(shape), golden_blocks(kind, shape, name.encode(errors="replace").hex()))


def decoded(tensor):
    """The reference decoder's weights."""
    return gguf.dequantize(tensor.data, gguf.GGMLQuantizationType[tensor.type.upper()])


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def string(text):
    data = text.encode("utf-8", "surrogateescape")
    return struct.pack("<Q", len(data)) + data


def entry(key, kind, value):
    """A metadata entry of GGUF's value type `kind`. A list becomes an array."""
    values = value if isinstance(value, list) else [value]
    head = struct.pack("<IIQ", 9, kind, len(values)) if isinstance(value, list) else struct.pack("<I", kind)
    body = b"".join(map(string, values)) if kind == 8 else struct.pack(f"<{len(values)}{_VALUE_CODES[kind]}", *values)
    return string(key) + head + body


def gguf_bytes(tensors, entries=None, version=3, alignment=32):
    entries = [entry("general.architecture", 8, "llama")] if entries is None else list(entries)
    if alignment != 32:
        entries.append(entry("general.alignment", 4, alignment))
    table, data = [], bytearray()
    for name, kind, shape, content in tensors:
        table.append(
            string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], TYPES[kind].id, len(data))
        )
        data += content.tobytes()
        data += bytes(-len(data) % alignment)
    head = struct.pack("<4sIQQ", b"GGUF", version, len(table), len(entries)) + b"".join(entries + table)
    return head + bytes(-len(head) % alignment) + data


def write_gguf(path, tensors, *arguments, **options):
    path.write_bytes(gguf_bytes(tensors, *arguments, **options))
    return path


def ragged_shape(layout_id):
    """Small, with rows that fill no tile, and where the type allows a width that is no multiple of 256."""
    layout = LAYOUTS[layout_id]
    matrix = (70, 512 if layout.type.weights == 256 else 352)
    return (3, *matrix) if layout.takes_banks else matrix


def container_of(folder, layout_id, *shapes, **options):
    """Convert a model with tensors t0, t1, ... of those shapes, all in one layout."""
    import repack

    family, kind = layout_id.split(".")
    tensors = [weights(f"t{index}", kind, shape) for index, shape in enumerate(shapes or [ragged_shape(layout_id)])]
    result = repack.convert(write_gguf(folder / "model.gguf", tensors), layouts={"*": family}, force=True, **options)
    assert {tensor.layout for tensor in result.container.tensors} == {layout_id}
    return result.output, tensors


@functools.cache
def local_device(api):
    """One for the whole test process, so that each kernel is built once."""
    from repack.formats.errors import NoDeviceError
    from repack.kernels import discovery

    try:
        device = discovery.open_device(api, os.environ.get(f"REPACK_TEST_{api.upper()}"), None, 120)
    except NoDeviceError as error:
        return require(False, f"a device ({error})")
    device.compile = functools.cache(device.compile)
    return device


class Borrowed:
    """A device that the verifier may close. `edits` plant faults: (kernel, old, new) replaces text in its source."""

    def __init__(self, device, edits=(), **limits):
        self._device, self._edits, self.applied = device, edits, set()
        self.info = dataclasses.replace(device.info, **limits)

    def __getattr__(self, name):
        return getattr(self._device, name)

    def compile(self, source, entry, label):
        for edit in self._edits:
            if label.partition("[")[0] == edit[0]:
                assert edit[1] in source, f"{label} has no {edit[1]!r}"
                source = source.replace(edit[1], edit[2])
                self.applied.add(edit)
        return self._device.compile(source, entry, label)

    def close(self):
        pass


class Recording(Borrowed):
    """Notes each launch's kernel."""

    def __init__(self, device, **limits):
        super().__init__(device, **limits)
        self._labels = []

    def launch(self, kernel, *arguments):
        self._labels.append(kernel.label)
        self._device.launch(kernel, *arguments)

    def take_products(self):
        """For each product since the last call, matvec or matmul."""
        labels, self._labels = self._labels, []
        return [label[:6] for label in labels if label.startswith("mat")]

    def opened(self):
        import repack
        from repack.kernels import discovery

        return repack.Device(discovery.suite_for(self))


def verify_on(device, path, **options):
    """Verify in this process, on a given device."""
    from repack import verifier
    from repack.verifying import Request

    borrowed = device if isinstance(device, Borrowed) else Borrowed(device)
    return verifier.run(Request(Path(path), **options), opener=lambda *_: borrowed)


class Run(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def cli(*arguments, cwd=None, env=None):
    """Run the command line in a process of its own."""
    command = [sys.executable, "-m", "repack", *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=os.environ | (env or {}), capture_output=True, text=True, timeout=280)
    assert "Traceback" not in done.stderr, done.stderr
    return Run(done.returncode, done.stdout, done.stderr)
