"""From a product's second call, its arguments stay set in the driver. None of them may go stale."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import repack
from repack.kernels import discovery, launch_limits
from repack.kernels import matrix as matrix_module
from repack.kernels.device import OutOfMemoryError
from repack.kernels.scratch import Scratch
from repack.verification.on_device.loaded import altered
from support.requirements import require

K, BANK = 96, (3, 70, 96)
SEVERAL_LAUNCHES = "matmul_dp4a"


class Bank:
    """A bank on the device. A second copy on a suite of its own, which binds nothing, gives the expected results."""

    def __init__(self, cl, driver):
        self.cl, self.queue, self.suite = cl, driver.queue, discovery.suite_for(driver)
        self.tensor = repack.random_tensor("q8_0", BANK, layout="moe")
        self.matrix = repack.Device(self.suite).load(self.tensor)
        self._unbound = repack.Device(discovery.suite_for(driver))
        self._rng = np.random.default_rng(0)

    def arguments(self, tokens=2):
        ids = self._rng.integers(0, 3, (tokens, 2), np.int32)
        return self._rng.standard_normal((tokens, K), np.float32), ids

    def expected(self, x, ids, kernel=SEVERAL_LAUNCHES):
        return self._unbound.load(self.tensor).multiply(x, ids, kernel=kernel)

    def on_device(self, *arrays, allocator=None):
        return [self.cl.array.to_device(self.queue, array, allocator=allocator) for array in arrays]

    def check(self, tokens=2, kernel=SEVERAL_LAUNCHES, allocator=None):
        """Multiply new values in new arrays."""
        arguments = self.arguments(tokens)
        y = self.matrix.multiply(*self.on_device(*arguments, allocator=allocator), kernel=kernel)
        assert np.array_equal(y.get(), self.expected(*arguments, kernel))

    def bind(self):
        self.check()
        self.check()


@pytest.fixture
def bank(cl, device_for):
    return Bank(cl, device_for("opencl"))


@pytest.fixture
def launches(cl):
    from repack.kernels.opencl import launches

    return launches


def test_every_kernel_gives_the_same_bits_when_bound(bank):
    for kernel in bank.matrix.kernels():
        for _ in range(3):
            bank.check(kernel=kernel)
        assert f"{kernel}[moe.q8_0]" in bank.suite.labels_run


def test_a_repeated_call_only_launches(bank, cl, launches, monkeypatch):
    counted = {name: mock.Mock(wraps=getattr(launches, name)) for name in ("_create", "_set_argument", "_enqueue")}
    for name, function in counted.items():
        monkeypatch.setattr(launches, name, function)
    x, ids, out = bank.on_device(*bank.arguments(), np.zeros((4, 70), np.float32))
    bank.matrix.multiply(x, ids, out=out, kernel="matvec")
    assert not counted["_create"].called  # a shape that comes only once gets no kernel objects
    bank.matrix.multiply(x, ids, out=out, kernel="matvec")
    for function in counted.values():
        function.reset_mock()
    monkeypatch.setattr(cl, "enqueue_marker", None)
    monkeypatch.setattr(cl, "enqueue_barrier", None)
    bank.matrix.multiply(x, ids, out=out, kernel="matvec")
    assert [function.call_count for function in counted.values()] == [0, 0, 2]


def test_each_operand_may_change_by_itself(bank):
    values = [(*bank.arguments(), np.zeros((4, 70), np.float32)) for _ in range(2)]
    arrays = [bank.on_device(*three) for three in values]
    for of_x, of_ids, of_out in (0, 0, 0), (0, 0, 0), (1, 0, 0), (1, 1, 0), (1, 1, 1), (0, 1, 1):
        out = arrays[of_out][2].fill(0)
        bank.matrix.multiply(arrays[of_x][0], arrays[of_ids][1], out=out, kernel=SEVERAL_LAUNCHES)
        assert np.array_equal(out.get(), bank.expected(values[of_x][0], values[of_ids][1]))


def test_a_buffer_at_the_address_of_a_released_one_is_set_again(bank, cl, launches, monkeypatch):
    """PoCL looks into a buffer only at the launch, but a driver may do so when the argument is set."""
    set_argument = mock.Mock(wraps=launches._set_argument)
    monkeypatch.setattr(launches, "_set_argument", set_argument)
    x, ids, out = bank.on_device(*bank.arguments(), np.zeros((4, 70), np.float32))
    for _ in range(4):
        set_argument.reset_mock()
        memory = cl.Buffer.from_int_ptr(x.data.int_ptr)
        bank.matrix.multiply(cl.array.Array(bank.queue, x.shape, x.dtype, data=memory), ids, out=out)
        del memory
    assert set_argument.called


def test_no_operand_is_kept_alive(bank, cl):
    pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(bank.queue))
    for _ in range(3):
        bank.check(allocator=pool)
        assert pool.active_blocks == 0


def test_shared_virtual_memory(bank, cl):
    require(bank.queue.device.platform.name == "Portable Computing Language", "PoCL, which has shared virtual memory")
    in_svm = cl.tools.SVMAllocator(bank.queue.context, queue=bank.queue)
    arguments = bank.arguments()
    in_buffers = bank.on_device(*arguments)
    for _ in range(3):
        y = bank.matrix.multiply(*in_buffers, kernel=SEVERAL_LAUNCHES)
        assert np.array_equal(y.get(), bank.expected(*arguments))
        bank.check(allocator=in_svm)


def test_scratch_that_was_replaced_is_bound_again(bank):
    bank.bind()
    before = dict(bank.suite.scratch._by_purpose)  # held, so that stale arguments would write here and not crash

    def is_untouched():
        for buffer in before.values():
            bank.suite.driver.write(buffer, np.zeros(buffer.nbytes, np.uint8))
        bank.check()
        return not bank.suite.driver.read(before["codes"], before["codes"].nbytes).any()

    with altered(bank.suite, scratch=Scratch(bank.suite.driver)):
        assert is_untouched()
    assert not is_untouched()
    bank.check(tokens=90)
    assert is_untouched()


def test_scratch_that_was_lost_to_a_failed_allocation_is_made_again(bank):
    bank.bind()
    scratch = bank.suite.scratch
    held = scratch("codes", 4)
    with mock.patch.object(scratch, "_allocate", side_effect=OutOfMemoryError("")), pytest.raises(OutOfMemoryError):
        scratch("codes", 2 * held.nbytes)
    bank.check()
    assert "codes" in scratch._by_purpose


def test_slices_and_ids_out_of_range_in_a_bound_call(bank):
    bank.bind()
    x, ids = bank.arguments(tokens=3)
    ids[2, 1] = 3
    on_device, ids_on_device, out = bank.on_device(x, ids, np.zeros((5, 70), np.float32))
    bank.matrix.multiply(on_device[1:], ids_on_device[1:], out=out[1:], kernel=SEVERAL_LAUNCHES)
    y = out.get()
    assert not y[0].any() and np.isnan(y[4]).all()
    assert np.array_equal(y[1:4], bank.expected(x[1:], ids[1:].clip(0, 2))[:3])


def test_an_earlier_call_does_not_vouch_for_other_arrays(bank, cl):
    x, ids = bank.arguments()
    out = np.zeros((4, 70), np.float32)
    right = bank.on_device(x, ids, out)
    elsewhere = cl.CommandQueue(cl.Context([bank.queue.device]))
    for picks in right[1], ids, *bank.on_device(ids.astype(np.int64)):
        bank.matrix.multiply(right[0], picks, out=right[2])
    for place, wrong, words in [
        (0, *bank.on_device(x.view(np.int32)), "contiguous float32"),
        (0, *bank.on_device(np.asfortranarray(x)), "contiguous float32"),
        (0, *bank.on_device(x[:1]), "expert ids must have the shape"),
        (1, ids + 3, "expert ids"),
        (1, *bank.on_device(ids.astype(np.int64) + 3), "expert ids"),
        (1, cl.array.to_device(elsewhere, ids), "another OpenCL context"),
        (2, cl.array.to_device(elsewhere, out), "another OpenCL context"),
    ]:
        *arguments, result = [*right[:place], wrong, *right[place + 1 :]]
        with pytest.raises(repack.UsageError, match=words):
            bank.matrix.multiply(*arguments, out=result)


@pytest.mark.parametrize("kernel", [["matvec"], "None", 0], ids=repr)
def test_an_earlier_call_does_not_vouch_for_a_kernel_that_does_not_exist(bank, kernel):
    arguments = bank.on_device(*bank.arguments())
    bank.matrix.multiply(*arguments)
    with pytest.raises(repack.UsageError, match="use one of matvec"):
        bank.matrix.multiply(*arguments, kernel=kernel)


@pytest.mark.parametrize("late", range(3), ids=["x", "ids", "out"])
def test_a_bound_call_is_ordered_with_other_queues(bank, cl, late):
    values = (*bank.arguments(), np.zeros((4, 70), np.float32))
    expected = bank.expected(*values[:2])
    x, ids, out = arrays = bank.on_device(*map(np.zeros_like, values))
    for _ in range(2):
        bank.matrix.multiply(x, ids, out=out, kernel=SEVERAL_LAUNCHES)
    for index in {0, 1} - {late}:
        arrays[index].set(values[index])
    bank.queue.finish()
    other, gate = cl.CommandQueue(bank.queue.context), cl.UserEvent(bank.queue.context)
    arrays[late].add_event(cl.enqueue_copy(other, arrays[late].data, values[late], wait_for=[gate], is_blocking=False))
    try:
        for _ in range(2):  # the second must not take the other queue's event for its own
            with mock.patch.object(cl, "enqueue_barrier", wraps=cl.enqueue_barrier) as barrier:
                bank.matrix.multiply(x, ids, out=out, kernel=SEVERAL_LAUNCHES)
            assert barrier.called
        assert out.events[-1].command_execution_status != cl.command_execution_status.COMPLETE
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    bank.queue.flush()
    assert np.array_equal(out.get(cl.CommandQueue(bank.queue.context)), expected)


def test_the_event_is_that_of_the_last_launch_and_is_not_leaked(bank, cl, launches, monkeypatch):
    enqueue = mock.Mock(wraps=launches._enqueue)
    monkeypatch.setattr(launches, "_enqueue", enqueue)
    arguments = bank.on_device(*bank.arguments())
    for _ in range(2):
        enqueue.reset_mock()
        with mock.patch.object(cl.Event, "from_int_ptr", wraps=cl.Event.from_int_ptr) as wrap:
            y = bank.matrix.multiply(*arguments, kernel=SEVERAL_LAUNCHES)
    *earlier, last = (call.args[-1] for call in enqueue.call_args_list)
    assert earlier and all(event is None for event in earlier) and last is not None
    wrap.assert_called_once_with(y.events[-1].int_ptr, retain=False)


def test_the_hooks_of_the_verifier_reach_a_call_that_was_bound(bank):
    bank.bind()
    steps = []
    with altered(bank.suite, watch=steps.append):
        bank.check()
    assert [step.kernel for step in steps] == [f"{SEVERAL_LAUNCHES}[moe.q8_0]"]

    cut = mock.Mock(side_effect=lambda kernel, grid: launch_limits.slices(grid, grid.group_work))
    with altered(bank.suite, cut_launch=cut):
        for _ in range(3):
            bank.check()
    assert cut.called

    record = mock.Mock(wraps=bank.suite.record)
    with altered(bank.suite, poisons_results=True, record=record):
        bank.check()
    assert record.called


def test_a_launch_that_fails_is_named(bank, cl, launches, monkeypatch):
    enqueue = mock.Mock(wraps=launches._enqueue)
    monkeypatch.setattr(launches, "_enqueue", enqueue)
    bank.bind()
    enqueue.side_effect = [0, cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE]
    with pytest.raises(OutOfMemoryError, match="launching quantize"):
        bank.check()
    enqueue.side_effect = None
    bank.check()


def test_kernel_objects_go_with_their_preparation(bank, launches, monkeypatch):
    gc.collect()  # those of other tests
    monkeypatch.setattr(matrix_module, "_MOST_PREPARED", 1)
    create, release = mock.Mock(wraps=launches._create), mock.Mock(wraps=launches._release)
    monkeypatch.setattr(launches, "_create", create)
    monkeypatch.setattr(launches, "_release", release)
    bank.bind()
    assert create.called and not release.called
    bank.check(tokens=3)
    assert release.call_count == create.call_count


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_releases_no_kernel_object(bank, launches, monkeypatch):
    gc.collect()  # those of other tests
    monkeypatch.setattr(matrix_module, "_MOST_PREPARED", 1)
    x, ids, out = bank.on_device(*bank.arguments(), np.zeros((4, 70), np.float32))
    step = bank.matrix.prepare(x, ids, out=out)
    step()
    step()
    bank.check(tokens=3)  # now only `step` holds that preparation
    child = os.fork()
    if not child:
        try:
            launches._release = lambda kernel: os._exit(1)
            del step
        finally:
            os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def test_threads_share_a_bound_product(bank):
    cases = [bank.arguments() for _ in range(4)]
    expected = [bank.expected(*case) for case in cases]

    def results(case):
        arrays = bank.on_device(*case)
        return [bank.matrix.multiply(*arrays, kernel=SEVERAL_LAUNCHES) for _ in range(50)]

    with ThreadPoolExecutor(len(cases)) as threads:
        for ys, right in zip(threads.map(results, cases), expected, strict=True):
            assert all(np.array_equal(y.get(), right) for y in ys)
