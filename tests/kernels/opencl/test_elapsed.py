"""How launches are timed under OpenCL."""

import dataclasses

import pytest

from repack.kernels import discovery
from support.devices import local_device


@pytest.mark.parametrize("kind", ["cpu", "gpu"])
def test_a_timing_runs_nothing_while_the_host_still_queues(kind, monkeypatch):
    device, cl = local_device("opencl"), pytest.importorskip("pyopencl")
    suite, buffer, markers = discovery.suite_for(device), device.allocate(4), []
    suite.fill(buffer, 1, 1)
    monkeypatch.setattr(device, "info", dataclasses.replace(device.info, type=kind, max_buffer=1 << 26))

    def enqueue():
        markers.append(cl.enqueue_marker(device.queue))
        device.flush()
        other = cl.CommandQueue(device.context)
        for _ in range(20):  # in which time an idle queue would pass the marker
            cl.enqueue_copy(other, bytearray(4), buffer.handle)
        assert markers[0].command_execution_status != cl.command_execution_status.COMPLETE

    assert device.elapsed(enqueue, few_launches=True) > 0
    assert markers[0].command_execution_status == cl.command_execution_status.COMPLETE
