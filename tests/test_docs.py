"""The documentation agrees with itself and with the code."""

import dataclasses
import inspect
import itertools
import re
from collections import Counter

import pytest

import repack
from repack.formats.types import TYPES
from repack.planning.targets import TARGETS
from support.gguf_files import write_gguf
from support.paths import ROOT
from support.tensors import weights

DOCS = ROOT / "docs"
REFERENCE = DOCS / "reference"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "samples" / "README.md", *sorted(DOCS.rglob("*.md"))]
HEADING = re.compile(r"^#+ (.*)$", re.MULTILINE)


def prose(page):
    """A page without its fenced code, in which a comment would look like a heading."""
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """The anchors that GitHub gives the headings. It numbers those that repeat."""
    slugs = Counter(re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in HEADING.findall(prose(page)))
    repeats = {f"{slug}-{number}" for slug, count in slugs.items() for number in range(1, count)}
    return set(slugs) | repeats


def relative_links(page):
    without_code = re.sub(r"`[^`]*`", "", prose(page))
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", without_code) if "://" not in link]


def resolves(page, link):
    path, _, anchor = link.partition("#")
    destination = page.parent / path if path else page
    return destination.exists() and (not anchor or anchor in anchors(destination))


def sections(page):
    """The text under each heading, up to the next heading of any level."""
    _, *titles_and_texts = HEADING.split(prose(page))
    return dict(zip(titles_and_texts[::2], titles_and_texts[1::2], strict=True))


def table(text):
    """The header and the rows of the first table, as lists of cells without backticks. Both are empty without one."""
    lines = itertools.dropwhile(lambda line: not line.startswith("|"), text.splitlines())
    lines = itertools.takewhile(lambda line: line.startswith("|"), lines)
    cells = [[cell.strip() for cell in line.replace("`", "").strip("|").split("|")] for line in lines]
    if not cells:
        return [], []
    header, _rule, *rows = cells
    return header, rows


def described_names(text):
    """The names in the first column of a table. One row may describe several."""
    _, rows = table(text)
    return sorted(name for row in rows for name in row[0].split(", "))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_every_relative_link_resolves(page):
    assert [link for link in relative_links(page) if not resolves(page, link)] == []


@pytest.mark.parametrize("folder", [DOCS, REFERENCE, DOCS / "internals"], ids=lambda folder: folder.name)
def test_each_page_is_listed_where_a_reader_looks(folder):
    index = ROOT / "README.md" if folder == DOCS else folder / "README.md"
    listed = {(index.parent / link).resolve() for link in relative_links(index)}
    assert {page.resolve() for page in folder.glob("*.md") if page != index} <= listed


def documented_families(title):
    """By target, and then by type."""
    (_, *targets), rows = table(sections(REFERENCE / "targets.md")[title])
    families = {kind: dict(zip(targets, cells, strict=True)) for kinds, *cells in rows for kind in kinds.split(", ")}
    any_other = families.pop("any other")
    assert set(families) <= set(TYPES)
    return {target: {kind: families.get(kind, any_other)[target] for kind in TYPES} for target in targets}


@pytest.mark.parametrize(
    ("title", "name", "shape"),
    [("Matrices", "attn_q", (512, 512)), ("Banks", "ffn_up_exps", (2, 512, 512))],
    ids=["matrices", "banks"],
)
def test_the_tables_of_types_against_targets_are_what_convert_chooses(title, name, shape, tmp_path):
    families = documented_families(title) | documented_families("On a CPU")
    assert list(families) == list(TARGETS)

    tensors = [weights(f"blk.{layer}.{name}.weight", kind, shape) for layer, kind in enumerate(TYPES)]
    source = write_gguf(tmp_path / "model.gguf", tensors)
    for target, documented in families.items():
        container = repack.convert(source, target=target, dry_run=True).container
        chosen = {tensor.type: tensor.layout.partition(".")[0] for tensor in container.tensors}
        assert documented == chosen, target


def public(predicate):
    return {name: getattr(repack, name) for name in repack.__all__ if predicate(getattr(repack, name))}


def public_functions_and_methods():
    functions = public(inspect.isfunction)
    for class_name, cls in public(inspect.isclass).items():
        for name, member in vars(cls).items():
            if inspect.isfunction(member) and not name.startswith("_"):
                functions[f"{class_name}.{name}"] = member
    return functions


def plain_signature(function):
    """Without `self` and without annotations, as the reference shows it."""
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters if each.name != "self"])


def test_the_reference_has_every_public_name_and_no_other():
    reference = sections(REFERENCE / "api.md")
    entries = [title.strip("`") for title in reference if title.startswith("`")]
    errors = described_names(reference["Errors"])
    assert {*entries, *errors} == {*repack.__all__, *public_functions_and_methods()}


@pytest.mark.parametrize("name", public_functions_and_methods())
def test_the_reference_has_the_signature_and_each_argument(name):
    signature = plain_signature(public_functions_and_methods()[name])
    text = sections(REFERENCE / "api.md")[f"`{name}`"]
    first_paragraph = text.strip().partition("\n\n")[0]
    assert " ".join(first_paragraph.split()) == f"{name.rpartition('.')[2]}{signature}"
    assert described_names(text) == sorted(signature.parameters)


@pytest.mark.parametrize("name", public(dataclasses.is_dataclass))
def test_the_reference_has_each_field(name):
    cls = getattr(repack, name)
    fields = [field.name for field in dataclasses.fields(cls)]
    properties = [member for member, value in vars(cls).items() if isinstance(value, property)]
    expected = sorted(member for member in fields + properties if not member.startswith("_"))
    assert described_names(sections(REFERENCE / "api.md")[f"`{name}`"]) == expected
