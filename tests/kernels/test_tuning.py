"""With `tune`, timings overrule the cost rule. The device's clock is a stand-in, so no test depends on a speed."""

import numpy as np
import pytest

import repack
from repack.kernels import discovery, tuning
from support.devices import PHONE, Idle, Recording
from support.faults import kernel_name
from support.products import activations, routed_product
from support.tensors import relative_error


class Clocked(Recording):
    """One kernel takes a tenth of the time of the others."""

    def __init__(self, quick):
        super().__init__(Idle(), **PHONE)
        self.quick, self.timings = quick, 0

    def elapsed(self, enqueue, few_launches=False):
        self.launches.clear()
        enqueue()
        self.timings += 1
        products = [name for name in map(kernel_name, (one.label for one in self.launches)) if name.startswith("mat")]
        return sum(1e-5 if name == self.quick else 1e-4 for name in products)

    wall_seconds = elapsed


def kernel_for(device, matrix, tokens):
    matrix.multiply(np.zeros((tokens, 1024)))
    return next(kernel_name(one.label) for one in reversed(device.launches) if one.label.startswith("mat"))


@pytest.mark.parametrize("quick", ["matvec_x4", "matvec_x8", "matmul_dp4a_split"])
def test_the_quickest_rival_is_chosen_and_timed_once(quick, monkeypatch):
    device, tensor = Clocked(quick), repack.random_tensor("q8_0", (256, 1024), layout="moe")
    monkeypatch.setattr(discovery, "open_device", lambda *_: device)
    kernel_for(device, repack.open_device().load(tensor), 8)
    assert not device.timings

    tuned = repack.open_device(tune=True)
    assert kernel_for(device, tuned.load(tensor), 8) == quick
    timings = device.timings
    assert kernel_for(device, tuned.load(tensor), 7) == quick and device.timings == timings


def test_timing_on_a_device_spoils_no_operand(device_for, monkeypatch):
    monkeypatch.setattr(tuning, "_HOPELESS", 1000)
    suite = discovery.suite_for(device_for("opencl"))
    suite.tunes = True
    tensor = repack.random_tensor("q8_0", (3, 70, 96), layout="moe")
    x, ids = activations(5, 96), np.random.default_rng(0).integers(0, 3, (5, 2))
    y = repack.Device(suite).load(tensor).multiply(x, ids)
    assert relative_error(y, routed_product(tensor.dequantize(), x, ids)) < 0.01
    (corrections,) = suite.corrections.values()
    assert {"matvec", "matmul_dp4a"} <= set(corrections)
