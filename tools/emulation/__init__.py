"""Tensor cores for a device that has none, so that all of their kernels but the PTX instructions can run."""

import dataclasses
import re
from pathlib import Path

from repack.kernels.device import Program

_FUNCTION = re.compile(r"^[a-zA-Z][\w ]* \*?([a-z]\w*)\((?:[^{;]*\{[^\n]*}\n|.*?^}\n)", re.MULTILINE | re.DOTALL)
_PLAIN = Path(__file__).with_name("stand_ins.cl").read_text("utf-8")
_SHARED, _, _STAND_INS = _PLAIN.partition("// The stand-ins.\n")

# Here all of a work-group's lanes wait for each other, so a team that has no turn left takes one all the same, and
# drops its sums. PoCL 3.0 gets that wrong if it is written as a branch.
_TURNS_OF_A_TEAM = re.compile(r"#pragma unroll 1\s+for \(uint turn = first_turn,.*\s+(take_turn\(.*\);)")
_SAME_TURNS_FOR_ALL = r"""uint taken = 0;
    do {
        const Sums before = sums;
        const uint turn = first_turn + taken * apart;
        \1
        const int4 is_spare = (uint4)(turn) >= turns;
        for (uint f = 0; f < sizeof(sums) / sizeof(Fragment); f++)
            ((Fragment *)&sums)[f] = is_spare ? ((Fragment *)&before)[f] : ((Fragment *)&sums)[f];
    } while (split + ++taken * apart < turns);"""


def _handing_on_lanes(source: str, entry: str) -> str:
    """OpenCL C 1.2 declares local memory only in a kernel, so every function on the way is handed `lanes`."""
    takers = ["exchange"]
    for function in _FUNCTION.finditer(source):
        if function[1] not in (entry, *takers) and re.search(rf"\b({'|'.join(takers)})\(", function[0]):
            takers.append(function[1])
    for name in takers:
        source = re.sub(rf"\b{name}\(", f"{name}(lanes, ", source)
        source = re.sub(rf"^(\w[\w ]* \*?{name}\()", r"\1local uint8 *", source, flags=re.MULTILINE)
    return re.sub(rf"\bvoid {entry}\([^{{]*{{", r"\g<0> local uint8 lanes[ITEMS];", source)


def emulated(program: Program) -> Program:
    """The program with plain code for its PTX instructions, if it is one for tensor cores."""
    if "mma.sync" not in program.source:
        return program
    stand_ins = {function[1]: function[0] for function in _FUNCTION.finditer(_STAND_INS)}
    source = _FUNCTION.sub(lambda function: stand_ins.get(function[1], function[0]), program.source)
    source = "#define DOT_PTX\n" + source
    source = _TURNS_OF_A_TEAM.sub(_SAME_TURNS_FOR_ALL, source)
    source = source.replace("uint ceil_div(", _SHARED + "uint ceil_div(", 1)
    return dataclasses.replace(program, source=_handing_on_lanes(source, program.entry))
