"""The host compares results in portions. None may fall between them."""

import dataclasses

import numpy as np
import pytest

import repack
from repack.kernels import discovery
from repack.kernels.spec import Arithmetic
from repack.verification import loaded as loaded_module
from repack.verification import oracle
from repack.verification.cases import Cases
from repack.verification.loaded import Loaded
from repack.verification.probes import Bases
from support.containers import container_of

EXPERTS, ROWS, COLUMNS = 5, 11, 352
F32 = Arithmetic.F32


@pytest.fixture
def loaded(tmp_path, opencl):
    tensor = repack.open(container_of(tmp_path, "moe.q8_0", (EXPERTS, ROWS, COLUMNS))[0]).tensors["t0"]
    suite, rows = discovery.suite_for(opencl), np.arange(EXPERTS * ROWS)
    bases = Bases.draw(COLUMNS, 256, 1.0, np.random.default_rng(0))
    unsummed = Loaded(suite, tensor, repack.Device(suite).load(tensor), bases, np.empty(0), rows, ROWS)
    blocks = repack.unpack(tensor.planes, tensor.layout, tensor.shape).reshape(len(rows), -1)
    return dataclasses.replace(unsummed, sums=bases.sums(*oracle.expected(unsummed.layout, blocks)))


@pytest.mark.parametrize("at_once", [12, 50, 1 << 15])
def test_any_one_wrong_result_is_found(at_once, loaded, monkeypatch):
    monkeypatch.setattr(loaded_module, "_COMPARED_AT_ONCE", at_once)
    monkeypatch.setattr(loaded_module, "_FEWEST_ROWS", 4)
    case = Cases(loaded.factors(np.random.default_rng(1)), EXPERTS, routed=True).scattered(13)
    case = case._replace(ids=np.array([4, 0, 4, 1, 4, 2, 4, 3, 4, 4, 3, 4, 4])[:, None])
    x, weights = loaded.bases.probes(case.factors, F32).astype(np.float64), loaded.tensor.dequantize()[case.experts]
    right = np.einsum("pmk,pk->pm", weights, x).astype(np.float32)
    assert loaded.first_wrong_result(case, [right] * 3, F32) is None
    for index, (position, row) in enumerate(np.ndindex(right.shape)):
        for error in (np.abs(right[position]).max(), -np.abs(right[position]).max(), np.nan):
            results = [right.copy() for _ in range(3)]
            results[index % 3][position, row] += error
            wrong = loaded.first_wrong_result(case, results, F32)
            assert wrong[:3] == (index % 3, position, case.experts[position] * ROWS + row)
