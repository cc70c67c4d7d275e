"""A device of the user's own ggml build, behind the runner."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import NamedTuple

from repack.formats.arrays import Array
from repack.kernels.device import DeviceInfo
from repack.kernels.ggml.calls import TensorSpec, Where, trial_call
from repack.kernels.ggml.info import choose
from repack.kernels.ggml.matrix import GgmlMatrix, Home, Memory, requests_about
from repack.kernels.ggml.session import Session
from repack.kernels.remote.failures import LinkError
from repack.kernels.remote.protocol import RunnerKind

_WHY_DECLINED = {
    1: "this ggml does not know {type}",
    2: "the backend declines this product of {type}",
    3: "the backend cannot allocate it",
}


class DeclinedError(Exception):
    """The backend does not take a tensor. The session goes on."""


class StoredPlanes(NamedTuple):
    """A tensor as a container holds it."""

    family: str
    planes: Mapping[str, Array]  # those that kernels read


def list_devices(runtime: str, timeout: float) -> list[DeviceInfo]:
    with Session(runtime, timeout) as session:
        try:
            return session.devices()
        except LinkError as error:
            raise session.no_device(error) from None


class GgmlDevice:
    """Holds one tensor at a time. A crash or a hang is a DriverError that names the tensor, its type and N."""

    def __init__(self, runtime: str, wanted: int | str | None, timeout: float, for_timing: bool = False) -> None:
        self._session = session = Session(runtime, timeout, for_timing)
        try:
            infos = session.devices()
            index = choose(infos, wanted)
            session.link.ask(RunnerKind.OPEN, [index])
            self.info = session.describe(index)  # some backends name their driver only now
            self.others = infos[:index] + infos[index + 1 :]
        except LinkError as error:
            self.close()
            raise session.no_device(error) from None
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._session.close()

    def _place(self, spec: TensorSpec, where: Where, copies: int) -> Home:
        names = f"{spec.type.name}\0{spec.name}".encode(errors="surrogateescape")
        fields = [spec.dims.columns, spec.dims.rows, spec.dims.experts, where]
        payload = trial_call(spec) + struct.pack("<Q", copies) + names
        declined, answer = self._session.link.ask(RunnerKind.PLACE, fields, payload)
        if declined:
            raise DeclinedError(_WHY_DECLINED[declined].format(type=spec.type.name))
        device, buffer_type, memory, family = answer.decode(errors="replace").split("\0")[:4]
        return Home(device, buffer_type, Memory(memory), family or None)

    def home_of(self, spec: TensorSpec, where: Where = Where.ON_DEVICE) -> Home:
        """Ask where llama.cpp would put a tensor. Nothing is allocated, and the last matrix is no longer valid."""
        with requests_about(self._session, spec, "placing"):
            return self._place(spec, where, copies=0)

    def load(
        self,
        spec: TensorSpec,
        blocks: Array,
        copies: int = 1,
        stored: StoredPlanes | None = None,
        where: Where = Where.ON_DEVICE,
    ) -> GgmlMatrix:
        """Upload a tensor, as the `stored` planes if the backend asks for those. It is valid until the next load."""
        link, staging = self._session.link, self._session.staging
        with requests_about(self._session, spec, "loading"):
            home = self._place(spec, where, copies)
            planes = stored.planes if stored and stored.family == home.family else None
            if planes:
                staging.put(list(planes.values()))
                listing = (struct.pack("<Q", plane.nbytes) + name.encode() + b"\0" for name, plane in planes.items())
                link.ask(RunnerKind.UPLOAD_PLANES, payload=b"".join(listing))
            else:
                staging.put([blocks])
                link.ask(RunnerKind.UPLOAD)
        return GgmlMatrix(self._session, spec, where, home, took_planes=planes is not None)
