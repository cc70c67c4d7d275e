"""What a C runtime gets: examples/load.c beside the library, in its bits and in its time.

python benchmarks/exported.py LOAD     the compiled example; docs/reference/c-library.md has the command
"""

from __future__ import annotations

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from generated import write_model

import repack
from repack.benchmark import method
from repack.benchmark.timing import Workload
from repack.device import open_suite
from repack.formats.geometry import bank_dims
from repack.formats.layouts import LAYOUTS

TENSORS = [("blk.0.ffn_up.weight", "q4_k", (14336, 4096)), ("blk.0.ffn_up_exps.weight", "q4_k", (128, 768, 2048))]
TOKENS = (1, 16, 64, 512)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("load", type=Path)
    program = parser.parse_args().load.resolve()
    suite, rng = open_suite(None, api="opencl", queue=None, portable=False), np.random.default_rng(0)
    print(f"{suite.driver.info.name}, driver {suite.driver.info.driver}")
    with tempfile.TemporaryDirectory() as folder:
        path = repack.convert(write_model(Path(folder, "model.gguf"), TENSORS), target="opencl-full").output
        repack.export_kernels(path, folder, launches=True)
        for name, tensor in repack.open(path).tensors.items():
            matrix = repack.Device(suite).load(tensor)
            workload = Workload(suite, LAYOUTS[tensor.layout], bank_dims(tensor.shape))
            for tokens in TOKENS:
                x = rng.integers(-999, 1000, (tokens, tensor.shape[-1]))
                ids = method.even_picks(tensor.shape[0], tokens, rng) if len(tensor.shape) == 3 else None
                arguments = [path, folder, name, *([] if ids is None else map(str, ids.flat))]
                numbers = " ".join(map(str, x.ravel().tolist())).encode()
                y, microseconds = (
                    np.fromstring(subprocess.check_output([program, *flags, *arguments], input=numbers), "f4", sep=" ")
                    for flags in ([], ["--time"])
                )
                bits = "the same" if np.array_equal(y, matrix.multiply(x, ids).ravel()) else "OTHER"
                measured = workload.time(tokens)
                times = f"{microseconds[0]:.1f} µs in C, {1e6 * measured.seconds:.1f} in bench"
                print(f"{tensor.shape} N={tokens}: {measured.kernel}, {bits} bits, {times}")


if __name__ == "__main__":
    main()
