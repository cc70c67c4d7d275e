"""What `bench` times, for the arguments that it is given. No test looks at how fast anything is."""

from unittest import mock

import pytest

import repack
from repack.benchmark import method, timing
from repack.formats.geometry import Dims
from repack.formats.layouts import LAYOUTS
from repack.kernels import discovery
from support.commands import command
from support.devices import Borrowed, local_device
from support.runner import faulty_runtime


@pytest.mark.usefixtures("unsupervised")
@pytest.mark.slow
def test_a_runtime_is_timed_on_the_same_shapes_and_tokens():
    choice = ["--layout", "moe.q8_0", "--shape", "8x64", "--shape", "3x8x64", "--tokens", "1,3"]
    run = command("bench", *choice, "--runtime", faulty_runtime(DECLINE_AT_N=3), "--device", "CPU", "--json")
    assert run.code == 0 and run.json["runtime_device"]["name"] == "CPU" and run.json["device"]["api"] == "opencl"

    timings = run.json["timings"]
    cases = [([experts, 8, 64], tokens) for experts in (1, 3) for tokens in (1, 3)]
    assert [(each["shape"], each["tokens"]) for each in timings] == cases
    assert all(each[field] > 0 for each in timings for field in ("seconds", "call_seconds", "numpy_call_seconds"))
    assert all(each["runtime_seconds"] > 0 for each in timings[::2])
    assert all(each["runtime_seconds"] is None for each in timings[1::2])


def test_no_copy_of_the_weights_is_still_to_be_bound_when_its_calls_are_timed():
    device = Borrowed(local_device("opencl"))
    with mock.patch.object(method, "copies_to_rotate", return_value=3):
        workload = timing.Workload(discovery.suite_for(device), LAYOUTS["moe.q8_0"], Dims(1, 8, 64))
    workload.matrices[0].multiply([0] * 64)  # compiles, which would use up the time for warming up
    with mock.patch.object(device, "bind", wraps=device.bind) as bind, mock.patch.object(timing, "_median_seconds"):
        workload.time_calls(tokens=1)
    assert bind.call_count == 3


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--shape", "4096"], "is no shape"),
        (["--shape", "0x256"], "sizes of a matrix or a bank"),
        (["--shape", "64x100"], "no chosen layout takes the shape [1, 64, 100]"),
        (["--shape", "2x64x256", "--layout", "tiled.*"], "no chosen layout takes"),
        (["--shape", "999999x999999"], "takes at most"),
        (["--tokens", "1,,2"], "whole numbers with commas"),
        (["--tokens", "0"], "from 1 to 4096"),
        (["--own-device", "0"], "only for use with --runtime"),
    ],
)
@pytest.mark.usefixtures("unsupervised")
def test_wrong_choices_are_explained(flags, words):
    run = command("bench", *flags)
    assert run.code == 2 and words in run.err


def test_one_shape_must_come_in_a_list():
    with pytest.raises(repack.UsageError, match=r"such as \[\(4096, 4096\)"):
        repack.bench(shapes=(64, 256))
