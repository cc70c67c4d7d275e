"""Devices for tests."""

import contextlib
import dataclasses
import functools
import os
from typing import NamedTuple
from unittest import mock

from repack.kernels.device import Buffer, CompiledKernel
from support.commands import at_startup
from support.faults import Fault as Fault
from support.faults import kernel_name
from support.paths import ROOT
from support.requirements import require

# Limits with which a device stands in for one of another kind.
GPU = {"type": "gpu", "local_memory": 48 << 10, "max_work_items": 1024, "max_buffer": 1 << 32}
LARGE_GPU = {**GPU, "compute_units": 132, "features": ("dot_ptx", "mma")}
PHONE = {**GPU, "compute_units": 6, "features": ("dot_khr",)}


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
    """A device that the verifier may close, with faults planted in its kernels, or with other limits."""

    def __init__(self, device, faults=(), **limits):
        self._device, self._faults, self.applied = device, faults, set()
        self.info = dataclasses.replace(device.info, **limits)

    def __getattr__(self, name):
        return getattr(self._device, name)

    def compile(self, program):
        for fault in self._faults:
            if kernel_name(program.label) == fault.kernel:
                program = fault.planted_in(program)
                self.applied.add(fault)
        return self._device.compile(program)

    def bind(self, launches):
        """Bound launches would pass by the `launch` of a subclass."""
        return None if hasattr(type(self), "launch") else self._device.bind(launches)

    def close(self):
        pass


class Idle:
    """A driver that runs nothing."""

    uploads_in_place = True

    def __init__(self):
        self.info = dataclasses.replace(local_device("opencl").info, shares_host_memory=False, memory=1 << 40)

    def compile(self, program):
        return CompiledKernel(None, program.label)

    def allocate(self, nbytes):
        return Buffer(None, nbytes)

    def image(self, buffer):
        return buffer

    def write(self, *arguments):
        pass

    launch = bind = read_into = finish = flush = write

    def upload(self, data):
        return Buffer(None, data.nbytes)

    def interop(self, x):
        return None


class Launch(NamedTuple):
    label: str
    groups: tuple
    items: int
    numbers: list  # among its arguments
    first_group: tuple


class Recording(Borrowed):
    """Notes each launch."""

    def __init__(self, device, **limits):
        super().__init__(device, **limits)
        self.launches = []

    def launch(self, kernel, groups, items, args, first_group):
        self.launches.append(Launch(kernel.label, groups, items, [a for a in args if isinstance(a, int)], first_group))
        self._device.launch(kernel, groups, items, args, first_group)

    def take_products(self):
        """For each product since the last call, matvec or matmul."""
        launches, self.launches = self.launches, []
        return [launch.label[:6] for launch in launches if launch.label.startswith("mat")]

    def opened(self):
        import repack
        from repack.kernels import discovery

        return repack.Device(discovery.suite_for(self))


def offering_only(names):
    """Every device offers only these products, or all if that is None."""
    from repack.kernels.suite import Suite

    def usable(suite, products, routed, usable=Suite.usable):
        return [product for product in usable(suite, products, routed) if names is None or product.name in names]

    return mock.patch.object(Suite, "usable", usable)


@contextlib.contextmanager
def in_this_process(device, only=None):
    """Commands run their jobs here, on a given device. `only` names the products to offer."""
    from repack.execution import workers
    from repack.kernels import discovery

    borrowed = device if isinstance(device, Borrowed) else Borrowed(device)
    with (
        mock.patch.object(workers, "needs_a_child", lambda options: False),
        mock.patch.object(discovery, "open_device", lambda *_: borrowed),
        offering_only(only),
    ):
        yield


def verify_on(device, path, only=None, **options):
    import repack

    with in_this_process(device, only):
        return repack.verify(path, **options)


def verify_briefly(device, path, only=("matvec",), **options):
    """With the few batch sizes that a simulator gets: for a test that is not about them."""
    return verify_on(Borrowed(device, simulated=True), path, only, **options)


def lend_local_devices(monkeypatch):
    """Work that would get a process of its own runs in this one, briefly, on the device of `local_device`."""
    from repack.execution import workers
    from repack.kernels import discovery
    from repack.verification.on_device import loaded

    lent, find = local_device("opencl"), discovery._find

    def find_lent(api):
        return [(info, (lambda: Borrowed(lent)) if info == lent.info else opener) for info, opener in find(api) or ()]

    monkeypatch.setattr(discovery, "_find", find_lent)
    monkeypatch.setattr(workers, "needs_a_child", lambda options: False)
    monkeypatch.setattr(loaded, "is_brief", lambda info: True)


def with_faults(folder, *faults, device=""):
    """The environment in which the command line's driver has these faults."""
    code = (
        f"import sys; sys.path.append({str(ROOT / 'tests')!r})\n"
        "from support.faults import Fault, plant_in_every_driver\n"
        f"plant_in_every_driver(*{list(faults)!r}, device={device!r})\n"
    )
    return at_startup(folder / "site", code)
