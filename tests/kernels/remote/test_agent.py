"""The device behind an agent, on PoCL: what it does, what it refuses, and where it builds."""

import gc
import os
import subprocess
from contextlib import closing

import numpy as np
import pytest

from repack.formats.errors import DriverError, NoDeviceError
from repack.kernels import remote
from repack.kernels.device import Program
from repack.kernels.remote.failures import AGENT, RefusedError
from repack.kernels.remote.link import Link
from repack.kernels.remote.protocol import MAX_PAYLOAD, Kind
from support.agent import ADD, TESTS, agent, build, command, connect, loader, pocl, via, via_phone
from support.requirements import require_compiler
from support.thoroughness import THOROUGH

FETCH = """kernel void fetch(global uint *y, read_only image1d_buffer_t x) {
    y[get_global_id(0)] = read_imageui(x, (int)get_global_id(0)).x;
}"""


@pytest.fixture
def remote_device():
    with connect(via()) as device:
        yield device


@pytest.fixture
def phone():
    with connect(via_phone(1 << 20)) as device:
        yield device


@pytest.mark.usefixtures("opencl_driver")
def test_devices_are_the_ones_pyopencl_sees():
    import pyopencl

    expected = [
        (platform.name, device.name, device.driver_version, device.max_work_group_size, device.image_max_buffer_size)
        for platform in pyopencl.get_platforms()
        for device in platform.get_devices()
    ]
    infos = remote.list_devices(via(), 120)
    assert [(i.platform, i.name, i.driver, i.max_work_items, i.max_image_texels) for i in infos] == expected != []


def test_the_library_is_found_without_a_path(tmp_path):
    (tmp_path / "libOpenCL.so.1").symlink_to(loader())
    pocl(remote.list_devices(command(f"LD_LIBRARY_PATH={tmp_path}:{loader().parent}", agent()), 120))


@pytest.mark.parametrize(("library", "reason"), [("/no/such.so", "No such file"), ("libm.so.6", "lacks clGetPlatform")])
def test_an_unusable_library_is_no_device(library, reason):
    with pytest.raises(NoDeviceError, match=f"no OpenCL driver.*\nLast words: {library}: .*{reason}"):
        remote.list_devices(command(agent(), library), 120)


def test_a_kernel_runs_on_data_of_many_frames(remote_device):
    data = np.random.default_rng(0).integers(0, 1 << 32, (5, 3 * 65536), np.uint32)
    expected = data + np.uint32(0xFFFFFFFE)
    buffer = remote_device.allocate(data.nbytes + 8)
    remote_device.write(buffer, data)
    data[:] = 0  # the write must have taken a copy
    remote_device.launch(remote_device.compile(Program(ADD, "add", "add")), (3 * 1024, 5), 64, [buffer, 0xFFFFFFFE])
    remote_device.write(buffer, np.array([7, 9], np.uint32), data.nbytes)
    assert remote_device.read(buffer, data.nbytes, 8).view(np.uint32).tolist() == [*expected.ravel()[2:], 7, 9]


def test_the_checksums_agree_with_xxhash_at_every_length(remote_device):
    data = np.random.default_rng(1).integers(0, 256, 100, np.uint8)
    buffer = remote_device.allocate(100)
    for length in range(101):
        remote_device.write(buffer, data[:length])
        assert np.array_equal(remote_device.read(buffer, length), data[:length])


def test_an_image_outlives_the_name_of_its_buffer(remote_device):
    data = np.arange(128, dtype=np.uint32)
    image = remote_device.image(remote_device.upload(data))
    result = remote_device.upload(np.zeros_like(data))
    remote_device.launch(remote_device.compile(Program(FETCH, "fetch", "fetch")), (2, 1), 64, [result, image])
    assert np.array_equal(remote_device.read(result, data.nbytes).view(np.uint32), data)


def test_dropped_buffers_are_freed(remote_device):
    for _ in range(70_000):  # more than the agent has slots
        remote_device.allocate(4)
    assert remote_device.read(remote_device.upload(np.uint32([5])), 4).tolist() == [5, 0, 0, 0]


def test_elapsed_runs_what_it_times_even_if_that_waits(remote_device):
    buffer = remote_device.upload(np.zeros(64, np.uint32))

    def enqueue():
        remote_device.launch(remote_device.compile(Program(ADD, "add", "add")), (1, 1), 64, [buffer, 3])

    assert 0 < remote_device.elapsed(enqueue) < 120
    assert set(remote_device.read(buffer, 256).view(np.uint32)) == {3}


def test_a_refused_source_gives_its_log_and_the_device_goes_on(remote_device):
    with pytest.raises(DriverError, match="cannot compile broken") as caught:
        remote_device.compile(Program("kernel void f() { undeclared_name = 1; }", "f", "broken"))
    assert caught.value.kernel == "broken"
    assert "undeclared_name" in caught.value.log
    del caught
    gc.collect()
    assert remote_device.compile(Program(ADD, "add", "add")).label == "add"


def test_what_a_driver_prints_stays_off_the_link(remote_device):
    source = 'kernel void talk(global uint *x) { printf("chatter\\n"); *x = 1; }'
    buffer = remote_device.allocate(4)
    remote_device.launch(remote_device.compile(Program(source, "talk", "talk")), (1, 1), 1, [buffer])
    assert remote_device.read(buffer, 4).tolist() == [1, 0, 0, 0]


def test_a_phone_reports_its_limits_and_works_up_to_them(phone):
    assert (phone.info.max_buffer, phone.info.max_image_texels, phone.info.max_work_items) == (1 << 20, 65536, 256)
    buffer = phone.upload(np.zeros(1 << 18, np.uint32))
    phone.image(phone.allocate(4 * 65536))
    phone.launch(phone.compile(Program(ADD, "add", "add")), (1, 1), 256, [buffer, 1])
    assert phone.read(buffer, 1 << 20).sum() == 256


@pytest.mark.parametrize(
    ("exceed", "message"),
    [
        (lambda d: d.allocate((1 << 20) + 4), "CL_INVALID_BUFFER_SIZE"),
        (lambda d: d.image(d.allocate(4 * 65537)), "CL_INVALID_IMAGE_SIZE"),
        (
            lambda d: d.launch(d.compile(Program(ADD, "add", "wide")), (1, 1), 257, [d.allocate(2048), 1]),
            r"CL_INVALID_WORK_GROUP_SIZE\) with wide in flight",
        ),
    ],
)
def test_a_phone_refuses_what_exceeds_its_limits(phone, exceed, message):
    with pytest.raises(DriverError, match=message):
        exceed(phone)
        phone.finish()


KERNEL, BUFFER, UNUSED = 0, 1, 2


@pytest.mark.parametrize(
    ("kind", "fields", "payload", "message"),
    [
        (Kind.WRITE, (BUFFER, 2 * MAX_PAYLOAD - 4), bytes(8), "passes the end"),
        (Kind.READ, (BUFFER, 2**64 - 4, 8), b"", "passes the end"),
        (Kind.READ, (BUFFER, 0, MAX_PAYLOAD + 1), b"", "too long for one frame"),
        (Kind.LAUNCH, (KERNEL, 2**63, 1, 3), bytes(16), "grid is out of range"),
        (Kind.READ, (KERNEL, 0, 1), b"", "not a buffer"),
        (Kind.ALLOCATE, (BUFFER, 4), b"", "not free"),
        (Kind.ALLOCATE, (65536, 4), b"", "not free"),
        (Kind.LAUNCH, (KERNEL, 1, 1, 1), bytes(8), "takes 2 arguments"),
        (Kind.LAUNCH, (KERNEL, 1, 1, 1), np.uint32([UNUSED, 1, 0, 0]).tobytes(), "not a buffer or an image"),
        (Kind.WRITE, (BUFFER, 0), bytes(MAX_PAYLOAD + 1), "too long"),
        (99, (), b"", "unknown"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_agent_checks_lengths_and_handles(kind, fields, payload, message):
    with closing(Link(AGENT, via(), 120)) as link:
        link.send(Kind.LIST)
        link.send(Kind.OPEN, [0])
        link.send(Kind.BUILD, [KERNEL], f"add\0\0{ADD}".encode())
        link.send(Kind.ALLOCATE, [BUFFER, 2 * MAX_PAYLOAD])
        request = link.send(kind, fields, payload)
        with pytest.raises(RefusedError, match=message) as caught:
            while True:
                link.receive()
    assert caught.value.request == request


@pytest.mark.slow
def test_fuzzing_under_sanitizers_finds_nothing(tmp_path):
    sanitizers = "-fsanitize=fuzzer,address,undefined"
    require_compiler("clang", sanitizers, code="int LLVMFuzzerTestOneInput(void) { return 0; }")
    flags = ["-g", sanitizers, "-fno-sanitize-recover=all"]
    fuzzer = build("clang", TESTS / "fuzz" / "agent_fuzzer.c", *flags)
    runs = 5000 if THOROUGH else 1500
    result = subprocess.run([fuzzer, "-seed=1", f"-runs={runs}"], cwd=tmp_path, stderr=subprocess.PIPE)
    assert result.returncode == 0, os.fsdecode(result.stderr[-4000:])
