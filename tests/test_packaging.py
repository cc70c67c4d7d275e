"""pyproject.toml lists packages and data by hand, and an editable install works even where those lists are wrong."""

import runpy
import sys

from support.paths import ROOT

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SETUPTOOLS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]
TOP_FOLDERS = {package: ROOT / folder for package, folder in SETUPTOOLS["package-dir"].items()}
BUILD_PRODUCTS = {".pyc", ".so", ".pyd", "repack-runner"}


def files_under(folder):
    """Leaves out links, since those in repack/ lead to the other top folders."""
    for path in folder.iterdir():
        if path.is_symlink() or path.name.startswith("."):
            continue
        if path.is_dir():
            yield from files_under(path)
        elif path.suffix not in BUILD_PRODUCTS and path.name not in BUILD_PRODUCTS:
            yield path


def packages_in_the_tree():
    """The folder of each package, by its name."""
    packages = {}
    for top_package, top_folder in TOP_FOLDERS.items():
        for path in files_under(top_folder):
            if path.suffix == ".py":
                name = ".".join([top_package, *path.parent.relative_to(top_folder).parts])
                packages[name] = path.parent
    return packages


def package_data():
    """The files that each pattern matches, by package and pattern."""
    folders = packages_in_the_tree()
    return {
        (package, pattern): set(folders[package].glob(pattern))
        for package, patterns in SETUPTOOLS["package-data"].items()
        for pattern in patterns
    }


def test_the_listed_packages_are_those_in_the_tree():
    assert sorted(SETUPTOOLS["packages"]) == sorted(packages_in_the_tree())


def test_every_other_file_is_package_data_or_part_of_the_extension():
    listed = set().union(*package_data().values())
    for extension in runpy.run_path(str(ROOT / "setup.py"))["EXTENSIONS"]:
        # Only what `depends` names reaches the source distribution, from which a wheel is built.
        listed |= {ROOT / name for name in [*extension.sources, *extension.depends]}
    others = {path for folder in TOP_FOLDERS.values() for path in files_under(folder) if path.suffix != ".py"}
    assert sorted(others - listed) == []


def test_every_pattern_of_package_data_matches_a_file():
    assert [pattern for pattern, files in package_data().items() if not files] == []
