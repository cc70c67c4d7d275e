"""Cuts a tensor down for as long as a runtime still fails on it, and saves the rest for a bug report."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from repack.execution.options import DeviceOptions
from repack.formats.arrays import Array
from repack.formats.errors import DriverError
from repack.formats.geometry import Dims
from repack.formats.gguf.encoding import encode_header
from repack.formats.gguf.header import DEFAULT_ALIGNMENT, TensorInfo, align
from repack.formats.messages import for_command_line, invocation
from repack.formats.types import TYPES
from repack.kernels.ggml.calls import TensorSpec, Where
from repack.kernels.ggml.device import DeclinedError, GgmlDevice
from repack.storage.drafts import writing
from repack.verification.on_host.design import OutOfRangeError
from repack.verification.on_host.ggml_examiner import GgmlExaminer, prepare_specimen
from repack.verification.on_host.model_file import Contents, ModelFile
from repack.verification.on_host.routes import Symptom

_SECONDS = 60  # after which the tensor is saved as small as it has become


def _shrunk(spec: TensorSpec, blocks: Array) -> TensorSpec:
    """Return the spec of a part of its tensor, whose blocks are [E, M, blocks of a row, bytes of a block]."""
    experts, rows, row_blocks, _ = blocks.shape
    dims = Dims(experts, rows, row_blocks * spec.type.weights)
    return spec._replace(dims=dims, picks=min(spec.picks, experts), head_padding=min(spec.head_padding, dims.columns))


class _Reproducer(contextlib.ExitStack):
    """Tries parts of a tensor, on a runner that is started again after each crash."""

    def __init__(self, on: DeviceOptions, symptom: Symptom) -> None:
        super().__init__()
        self._on, self._symptom = on, symptom
        self._device: GgmlDevice | None = None

    def _open(self) -> GgmlDevice:
        assert self._on.runtime is not None
        if not self._device:
            self._device = GgmlDevice(self._on.runtime, self._on.device, self._on.timeout)
            self.callback(self._device.close)
        return self._device

    def fails(self, blocks: Array) -> bool:
        spec, route, tokens, is_fatal = self._symptom
        where = Where.ON_HOST if route.where is Where.ON_HOST else Where.ON_DEVICE
        try:
            specimen = prepare_specimen(_shrunk(spec, blocks), Contents(blocks.reshape(-1)))
            if not specimen.design.weights_shown:
                return False
            trials = GgmlExaminer(self._open(), [tokens]).examine(specimen, where).trials
        except (DeclinedError, OutOfRangeError):
            return False
        except DriverError:
            self.close()
            self._device = None
            return is_fatal
        return not is_fatal and any(trial.failures and trial.route == route for trial in trials)


def _cuts(length: int) -> Iterator[int]:
    """Yield powers of two, from the largest. A cut leaves the remainders by smaller ones, on which many faults hang."""
    return (1 << power for power in reversed(range(length.bit_length())))


def _reduce(reproducer: _Reproducer, spec: TensorSpec, blocks: Array) -> Array:
    deadline = time.monotonic() + _SECONDS
    for axis, least in enumerate((2 if spec.is_stack else 1, 1, 1)):
        for cut in _cuts(blocks.shape[axis]):
            while blocks.shape[axis] - cut >= least and time.monotonic() < deadline:
                length = blocks.shape[axis]
                parts = (blocks.take(kept, axis) for kept in (range(length - cut), range(cut, length)))
                smaller = next(filter(reproducer.fails, parts), None)
                if smaller is None:
                    break
                blocks = smaller
    return blocks


def _gguf(model: ModelFile, spec: TensorSpec, blocks: Array) -> bytes:
    """Encode one tensor, with all that decides how it is called."""
    shape = spec.dims if spec.picks or spec.is_stack else spec.dims[1:]
    tensors, data = [TensorInfo(spec.name, spec.type, tuple(shape), 0)], blocks.tobytes()
    if companion := model.calls.companion_of(spec):
        data = data.ljust(align(len(data), DEFAULT_ALIGNMENT), b"\0")
        tensors.append(TensorInfo(companion, TYPES["f32"], (1,), len(data)))
        data += np.float32(1).tobytes()
    header = encode_header([model.header.encoded(key) for key in model.calls.keys], tensors, DEFAULT_ALIGNMENT)
    return header + data.ljust(align(len(data), DEFAULT_ALIGNMENT), b"\0")


def _free_name(folder: Path, stem: str) -> Path:
    paths = (folder / (f"{stem}-{number}.gguf" if number > 1 else f"{stem}.gguf") for number in itertools.count(1))
    return next(path for path in paths if not path.exists() and not path.with_suffix(".txt").exists())


def save_failure(folder: Path, model: ModelFile, on: DeviceOptions, symptom: Symptom, report: str) -> Path | None:
    """Write the GGUF, and beside it the command and the `report`. Return None if the tensor alone does not fail."""
    spec = symptom.spec
    record = next(record for record in model.records if record.name == spec.name)
    blocks = model.read(record).blocks.reshape(spec.dims.experts, spec.dims.rows, -1, spec.type.nbytes)
    with _Reproducer(on, symptom) as reproducer:
        if not reproducer.fails(blocks):
            return None
        blocks = _reduce(reproducer, spec, blocks)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        path = _free_name(folder, f"{spec.type.name}-{spec.operation.name.lower()}")
        path.write_bytes(_gguf(model, _shrunk(spec, blocks), blocks))
        command = invocation("verify", path.name, runtime=on.runtime, device=on.device, tokens=symptom.tokens)
        path.with_suffix(".txt").write_text(f"{for_command_line(command)}\n\n{report}\n", "utf-8", "backslashreplace")
    return path
