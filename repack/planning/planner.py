"""From a source and the user's choices to a manifest, without touching a weight."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from repack.formats.container.manifest import Manifest
from repack.formats.container.records import RAW, Record
from repack.formats.container.versions import written_format
from repack.formats.errors import UsageError
from repack.formats.layouts import FAMILIES, LAYOUTS
from repack.formats.messages import Message, option
from repack.planning.plan_files import read_plan
from repack.planning.roles import accessory, model_facts
from repack.planning.targets import DEFAULT_TARGET, PLAN, RUNTIME, TARGETS, Choice, Target, is_for_llama_cpp
from repack.storage.files import StrPath, naming
from repack.storage.source import ModelSource

OVERRIDDEN = "chosen with --layout"  # a reason, which containers store, so it is the same for every caller


class Override(NamedTuple):
    """The caller's own choice of a family, or of RAW, for the tensors whose names match."""

    pattern: str
    family: str


class Planned(NamedTuple):
    manifest: Manifest
    warnings: list[str]


def matches(name: str, pattern: str) -> bool:
    """A name always matches itself, whatever signs it holds."""
    return name == pattern or fnmatchcase(name, pattern)


def check_choices(target: str | None, plan: StrPath | None, runtime: str | None, overrides: Sequence[Override]) -> None:
    if target is not None and target not in TARGETS:
        raise UsageError(f"there is no target {target!r}; use one of {', '.join(TARGETS)}")
    if plan == "":
        raise UsageError("the plan's name is empty; name the file, or drop " + option("plan"))
    if target and plan:
        either = option("plan") + " or " + option("target")
        raise UsageError("a plan takes the place of a target; give " + either + ", not both")
    if runtime is not None and (target or plan):
        other = option("target" if target else "plan")
        raise UsageError(option("runtime") + " asks a build for its layouts, and " + other + " names others; drop one")
    for override in overrides:
        if override.family != RAW and override.family not in FAMILIES:
            raise UsageError(f"there is no layout family {override.family!r}; use one of {', '.join(FAMILIES)}, {RAW}")


def _overridden(choice: Choice, override: Override, record: Record) -> Choice | None:
    """None if the override changes nothing for this tensor."""
    if not matches(record.name, override.pattern):
        return None
    layout = None
    if override.family != RAW:
        layout = LAYOUTS.get(f"{override.family}.{record.type.name}")
        if not layout or not record.can_have(layout, written_format()):
            return None
    if layout is choice.layout:
        return None
    return Choice(layout, OVERRIDDEN, choice.keeps_raw)


def _changes_nothing(override: Override) -> str:
    pattern, family = override
    argument = Message(f"layouts={{{pattern!r}: {family!r}}}", f"--layout {pattern}={family}")
    return argument + " changes no tensor of this model"


def make_manifest(
    source: ModelSource,
    target: str | None = None,
    plan: StrPath | None = None,
    overrides: Sequence[Override] = (),
    wishes: Target | None = None,
) -> Planned:
    """Follow a runtime's wishes, a plan or a target. Of several overrides that fit a tensor, the last wins."""
    warnings = list(source.warnings)
    if wishes:
        target, choose = RUNTIME, wishes
    elif plan:
        target = PLAN
        choose, about_the_plan = read_plan(plan, source.records)
        warnings += about_the_plan
    else:
        target = target or DEFAULT_TARGET
        choose = TARGETS[target]
    facts = model_facts(source.header, source.records)

    records = []
    used = set()
    for record in source.records:
        choice = choose(record, facts)
        for override in overrides:
            if changed := _overridden(choice, override, record):
                choice = changed
                used.add(override)
        keeps_raw = choice.keeps_raw or choice.layout is None
        records.append(dataclasses.replace(record, layout=choice.layout, keeps_raw=keeps_raw, reason=choice.reason))

    warnings += [_changes_nothing(override) for override in dict.fromkeys(overrides) if override not in used]
    if is_for_llama_cpp(target) and (what := accessory(source.header)):
        warnings.append(f"this is {what}, which llama.cpp cannot read from a container; give it the GGUF")
    with naming(source.paths[0]):
        return Planned(Manifest(written_format(), target, source.sizes, records), warnings)
