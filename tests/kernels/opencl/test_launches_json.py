"""launches.json says what the library launches, for every number of tokens, on devices of each kind."""

import json
import operator

import numpy as np
import pytest

import repack
from support.commands import command
from support.containers import container_of
from support.devices import LARGE_GPU, PHONE, Idle, Recording, in_this_process
from support.gguf_files import STRING, U32, entry, write_gguf
from support.tensors import weights

TOKENS, EXPERTS_PER_TOKEN = 140, 3
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}


def evaluate(formula, variables):
    if isinstance(formula, list):
        sign, left, right = formula
        return OPERATIONS[sign](evaluate(left, variables), evaluate(right, variables))
    return variables.get(formula, formula)


def followed(launch, variables):
    numbers = [evaluate(argument["number"], variables) for argument in launch["arguments"] if "number" in argument]
    return tuple(evaluate(size, variables) for size in launch["groups"]), launch["items"], numbers


@pytest.mark.parametrize(
    "limits", [LARGE_GPU, LARGE_GPU | {"features": ("dot_ptx",)}, PHONE], ids=["mma", "dp4a", "phone"]
)
def test_every_batch_is_launched_as_described(limits, tmp_path):
    tensors = [
        weights("blk.0.attn_k.weight", "q4_k", (200, 4096)),
        weights("ffn_up_exps.weight", "q4_0", (20, 130, 1056)),
    ]
    entries = [entry("general.architecture", STRING, "llama"), entry("llama.expert_used_count", U32, EXPERTS_PER_TOKEN)]
    path = repack.convert(write_gguf(tmp_path / "m.gguf", tensors, entries)).output
    device = Recording(Idle(), **limits)
    with in_this_process(device):
        files = repack.export_kernels(path, tmp_path / "cl", launches=True, tokens=TOKENS)
    assert not device.launches and sorted(files) == sorted((tmp_path / "cl").iterdir())
    description = json.loads((tmp_path / "cl" / "launches.json").read_text("utf-8"))

    for name, tensor in repack.open(path).tensors.items():
        product = description["products"][description["tensors"][name]]
        by_tokens = [(n, each) for each in product["ranges"] for n in range(each["tokens"][0], each["tokens"][1] + 1)]
        assert [n for n, _ in by_tokens] == list(range(1, TOKENS + 1)) and len(product["ranges"]) < TOKENS / 4
        for tokens, described in by_tokens:
            is_bank = len(tensor.shape) == 3
            picks = EXPERTS_PER_TOKEN if is_bank and tokens % 2 else 1
            ids = np.zeros((tokens, EXPERTS_PER_TOKEN), int) if is_bank else None
            x = np.zeros((ids.size // picks if is_bank else tokens, tensor.shape[-1]), np.float32)
            matrix = device.opened().load(tensor)  # anew, so that its scratch is no larger than this call needs
            device.launches.clear()
            matrix.multiply(x, ids)
            made = [(one.groups, one.items, one.numbers) for one in device.launches if one.label != "fill"]
            assert made == [followed(launch, {"N": tokens, "picks": picks}) for launch in described["launches"]]
            for scratch in described["scratch"]:
                assert scratch["zeros"] or matrix._suite.scratch(scratch["name"], 0).nbytes <= scratch["bytes"]
            assert all(tmp_path / "cl" / launch["file"] in files for launch in described["launches"])


@pytest.mark.usefixtures("unsupervised")
def test_an_option_that_is_about_the_launches_brings_them(tmp_path):
    path, _ = container_of(tmp_path, "moe.q8_0", (70, 352))
    for folder, flags in ("plain", []), ("portable", ["--portable"]), ("tokens", ["--tokens", "1"]):
        assert command("kernels", path, "-o", tmp_path / folder, *flags).code == 0
        assert (tmp_path / folder / "launches.json").exists() == bool(flags)
    refused = command("kernels", path, "-o", tmp_path / "none", "--tokens", "0")
    assert refused.code == 2 and "from 1 to 4096" in refused.err
