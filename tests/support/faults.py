"""Faults in the sources of kernels. A driver's process imports this at its start, so it imports little."""

import dataclasses
import os
from typing import NamedTuple


def kernel_name(label):
    return label.partition("[")[0]


class Fault(NamedTuple):
    """A statement to put into a kernel, after the line that is marked `// @place`."""

    kernel: str
    place: str
    statement: str

    def planted_in(self, program):
        marker = f"// @{self.place}\n"
        assert program.source.count(marker) == 1, f"{program.label} has no single place {self.place!r}"
        return dataclasses.replace(program, source=program.source.replace(marker, f"{marker}{self.statement}\n"))


class Edit(NamedTuple):
    """A fault that replaces some text of a kernel."""

    kernel: str
    old: str
    new: str

    def planted_in(self, program):
        assert program.source.count(self.old) == 1, f"{program.label} has no single {self.old!r}"
        return dataclasses.replace(program, source=program.source.replace(self.old, self.new))


def plant_in_every_driver(*faults, device=""):
    """For `at_startup`: the local OpenCL devices whose names have that text compile these faults into their kernels."""
    from repack.kernels.opencl.device import OpenCLDriver

    compile_unchanged = OpenCLDriver.compile

    def compile_with_faults(driver, program):
        for fault in faults:
            if kernel_name(program.label) == fault.kernel and device in driver.info.name:
                program = fault.planted_in(program)
        return compile_unchanged(driver, program)

    OpenCLDriver.compile = compile_with_faults
    if os.name == "posix":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
