"""The integer GEMM that splits K, which only GPUs without tensor cores are offered."""

import pytest

from support.containers import container_of
from support.devices import Borrowed, Fault, kernel_name, local_device, verify_on

SPLIT = "matmul_dp4a_split"


def failures(folder, *faults):
    """On rows whose last split is short, and ends inside a stage."""
    path, _ = container_of(folder, "moe.q8_0", (70, 1120))
    device = Borrowed(local_device("opencl"), faults, type="gpu", compute_units=132, features=())
    report = verify_on(device, path, only=[SPLIT])
    assert device.applied == set(faults)
    return report.tensors[0].failures


def test_it_passes_verify(tmp_path):
    assert not failures(tmp_path)


@pytest.mark.parametrize(
    "fault",
    [
        Fault(SPLIT, "split", "if (split == 8) end--;"),
        Fault(SPLIT, "split", "if (split_blocks > 16 && split == 1) first += STAGED_BLOCKS;"),
        Fault("add_splits", "sum", "splits = min(splits, 8u);"),
    ],
    ids=["a last block", "only with few splits", "a ninth split"],
)
def test_verify_finds_a_fault_in_any_split(fault, tmp_path):
    assert kernel_name(failures(tmp_path, fault)[0].kernel) == SPLIT
