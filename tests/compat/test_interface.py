"""A program written against a release keeps working in every later one."""

import dataclasses
import inspect
import re
import subprocess
import sys

import repack
from support.paths import DATA, ROOT


def interface():
    """A line for each public name, field and method."""

    def signature(function):
        parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
        return inspect.Signature([parameter for parameter in parameters if parameter.name != "self"])

    for name in repack.__all__:
        thing = getattr(repack, name)
        if not inspect.isclass(thing):
            yield f"{name}{signature(thing)}"
        elif issubclass(thing, Exception):
            yield f"{name}({', '.join(base.__name__ for base in thing.__bases__)}), exit {thing.exit_code}"
        else:
            fields = [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
            yield " ".join([f"{name}:", *(field for field in fields if not field.startswith("_"))])
            for member, value in vars(thing).items():
                if not member.startswith("_") and member not in fields:
                    yield f"    {member}{signature(value) if callable(value) else ''}"


def test_the_interface_is_frozen():
    """Callers depend on every line. Add to tests/data/interface.txt freely; change it only with a new major version."""
    assert list(interface()) == (DATA / "interface.txt").read_text().splitlines()
    page = (ROOT / "docs" / "reference" / "library.md").read_text("utf-8")
    assert not [name for name in repack.__all__ if not re.search(rf"[`.]{name}\b", page)]


def test_importing_is_light_and_shadows_nothing():
    code = (
        "import sys, repack; assert not {'numpy', 'gguf', 'pyopencl', 'wgpu', 'click'} & set(sys.modules);"
        "[getattr(repack, name) for name in repack.__all__];"
        "assert all(callable(getattr(repack, name)) for name in repack.__all__)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
