"""REPACK_WRITE_PLAN writes a plan, and destroys nothing else."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import repack
from support.llama_loader import assert_refused, link_with_llama
from support.tiny_models import Tiny, write_model


def test_a_container_writes_the_plan_that_its_gguf_does(either, source, plan, tmp_path):
    either(repack.convert(source, tmp_path / "model.rpk").output, plan=tmp_path / "plan.json")
    assert (tmp_path / "plan.json").read_text() == plan.read_text()


def test_the_advice_for_a_container_of_other_layouts_works(llama, source, planned, tmp_path):
    container = repack.convert(source, tmp_path / "model.rpk").output
    run = llama(container, plan=tmp_path / "plan.json")
    assert "repack convert MODEL.rpk --plan plan.json -o NEW.rpk" in run.log
    new = repack.convert(container, tmp_path / "new.rpk", plan=tmp_path / "plan.json").output
    assert llama(new).routes == llama(planned).routes


@pytest.mark.parametrize(
    "before", ["", json.dumps({"format": "repack-plan", "tensors": []}, indent=2)], ids=["empty", "a plan"]
)
def test_a_plan_or_an_empty_file_is_replaced(before, either, source, plan, tmp_path):
    (tmp_path / "plan.json").write_text(before)
    assert either(source, plan=tmp_path / "plan.json").logits
    assert (tmp_path / "plan.json").read_text() == plan.read_text()


@pytest.mark.parametrize("name", ["model.gguf", "link", "settings.json", "blank"])
def test_any_other_file_is_left_as_it_is(name, either, source, tmp_path):
    model = Path(shutil.copy(source, tmp_path / "model.gguf"))
    (tmp_path / "link").symlink_to(model)
    (tmp_path / "settings.json").write_text('{"plan": {"format": "repack-plan"}}')
    (tmp_path / "blank").write_text("\n")
    before = (tmp_path / name).read_bytes()
    run = either(model, plan=tmp_path / name)
    is_untouched = (tmp_path / name).read_bytes() == before
    assert is_untouched
    assert_refused(run, "REPACK_WRITE_PLAN", "is not a plan")


def test_a_second_model_does_not_replace_the_plan_of_the_first(source, plan, tmp_path):
    program = link_with_llama(Path(__file__).with_name("load_each.c"), tmp_path)
    draft = write_model(tmp_path / "draft.gguf", Tiny("llama", "smollm"))
    environment = os.environ | {"REPACK_WRITE_PLAN": str(tmp_path / "plan.json")}
    done = subprocess.run([program, source, draft], env=environment, capture_output=True, check=True)
    assert (tmp_path / "plan.json").read_text() == plan.read_text()
    assert b"keeps the plan of the first model" in done.stderr


def test_a_plan_that_cannot_be_written_stops_the_load(either, source, tmp_path):
    assert_refused(either(source, plan=tmp_path / "no folder" / "plan.json"), "cannot write the plan")
