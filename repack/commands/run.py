"""`run`: the environment in which a stock llama.cpp runs containers."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from repack.formats.errors import UsageError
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


def run_environment(
    program: StrPath | None = None, *, require_mapped: bool = False, base: Mapping[str, str] | None = None
) -> dict[str, str]:
    """The variables of `base`, by default this process's, and those with which llama.cpp runs containers.

    Given the `program` that is to get them, it raises if they would not work for that.
    """
    environment = dict(os.environ if base is None else base)
    environment |= preloading_variables(environment)
    if require_mapped:
        environment["REPACK_REQUIRE_MAPPED"] = "1"
    if program is not None:
        require_preloadable(_find(os.fspath(program), environment))
    return environment
