"""A device with tensor cores, which are emulated unless it has its own."""

from emulation import emulated

from support.devices import Borrowed, local_device


class WithTensorCores(Borrowed):
    def __init__(self, device, faults=(), **limits):
        self._has_its_own = "mma" in device.info.features
        super().__init__(device, faults, features=tuple({*device.info.features, "mma"}), **limits)

    def compile(self, program):
        return super().compile(program if self._has_its_own else emulated(program))


def emulating(*faults):
    """The local device with tensor cores, and with so many compute units that K is split."""
    return WithTensorCores(local_device("opencl"), faults, compute_units=132)
