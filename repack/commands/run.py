"""`run`: the environment in which a stock llama.cpp runs containers, and in which its graphs are checked."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from repack.formats.errors import OutputError, UsageError
from repack.formats.messages import option
from repack.kernels.ggml.preload import preloading_variables, require_preloadable

if TYPE_CHECKING:
    from repack.storage.files import StrPath


def _find(program: str, environment: Mapping[str, str]) -> Path:
    if found := shutil.which(program, path=environment.get("PATH")):
        return Path(found)
    if shutil.which(program, path=os.curdir):
        raise UsageError(f"{program}: is not on the PATH; if it is the program in this folder, write ./{program}")
    if os.path.exists(program):
        raise UsageError(f"{program}: is no program; name llama.cpp's first, as in: repack run llama-cli -m model.rpk")
    where = "does not exist" if os.sep in program else "is not on the PATH"
    raise UsageError(f"{program}: {where}; give the path of one of llama.cpp's programs, or of Python")


def _folder_for_failures(path: StrPath) -> str:
    """Make the folder before a long run needs it, and return its full path, since the program may change its own."""
    try:
        os.makedirs(path, exist_ok=True)
    except OSError as error:
        raise OutputError(
            f"{path}: cannot be made ({error.strerror}); choose another " + option("save_failure")
        ) from None
    if not os.access(path, os.W_OK):
        raise OutputError(f"{path}: cannot be written to; choose another " + option("save_failure"))
    return os.path.abspath(path)


def _checking_variables(
    check_every: int | None, save_failure: StrPath | None, results: StrPath | None
) -> dict[str, str]:
    if check_every is not None and check_every < 1:
        raise UsageError(option("check_every") + " must be at least 1")
    variables = {"REPACK_CHECK": "1"}
    if check_every is not None:
        variables["REPACK_CHECK_EVERY"] = str(check_every)
    if save_failure is not None:
        variables["REPACK_SAVE_FAILURE"] = _folder_for_failures(save_failure)
    if results is not None:
        variables["REPACK_CHECK_RESULTS"] = os.path.abspath(results)
    return variables


def run_environment(
    program: StrPath | None = None,
    *,
    require_mapped: bool = False,
    check: bool = False,
    check_every: int | None = None,
    save_failure: StrPath | None = None,
    results: StrPath | None = None,
    base: Mapping[str, str] | None = None,
) -> dict[str, str]:
    """The variables of `base`, by default this process's, and those with which llama.cpp runs containers.

    Given the `program` that is to get them, it raises if they would not work for that. With `check`, the program's
    graphs are checked. It prints the verdict, unless `results` is an empty folder for `read_run_check`.
    """
    for name, value in ("check_every", check_every), ("save_failure", save_failure), ("results", results):
        if value is not None and not check:
            raise UsageError(option(name) + " needs " + option("check"))
    environment = dict(os.environ if base is None else base)
    environment |= preloading_variables(environment)
    if program is not None:
        require_preloadable(_find(os.fspath(program), environment), for_check=check)
    if require_mapped:
        environment["REPACK_REQUIRE_MAPPED"] = "1"
    return environment | (_checking_variables(check_every, save_failure, results) if check else {})
