"""What `verify` is asked to check."""

from __future__ import annotations

import string
from dataclasses import dataclass, field
from pathlib import Path

from repack.execution.options import DeviceOptions
from repack.formats.errors import UsageError
from repack.formats.messages import Message, command, option

_ID_DIGITS = 32
_MOST_TOKENS = 16384


@dataclass(frozen=True)
class VerifyOptions:
    path: Path
    on: DeviceOptions = field(default_factory=DeviceOptions)
    source: Path | None = None
    expect: str | None = None  # an id, in lower case
    tensors: tuple[str, ...] = ()  # globs
    quick: bool = False
    checksums_only: bool = False
    min_coverage: float | None = None  # in percent
    tokens: tuple[int, ...] = ()  # the batch sizes for a runtime, if not the usual ones
    save_failure: Path | None = None  # a folder

    def __post_init__(self) -> None:
        if self.checksums_only and (self.quick or self.on.require_gpu):
            other = option("quick" if self.quick else "require_gpu", True)
            conflict = " runs no kernel, and " + other + " is about kernels; drop one of them"
            raise UsageError(option("checksums_only", True) + conflict)
        self.on.refuse_beside_runtime(checksums_only=self.checksums_only)
        self._check_options_of_runtimes()
        if self.min_coverage is not None:
            self._check_min_coverage(self.min_coverage)
        if self.expect is not None and (len(self.expect) != _ID_DIGITS or set(self.expect) - set(string.hexdigits)):
            shown = command("inspect") + Message(" returns", " prints")
            raise UsageError(f"{self.expect!r} is no container id; give the 32 hexadecimal digits that " + shown)

    def _check_options_of_runtimes(self) -> None:
        if self.on.runtime is None and (self.tokens or self.save_failure):
            given = option("tokens" if self.tokens else "save_failure")
            raise UsageError(given + " is only for use with " + option("runtime") + "; add that, or drop it")
        if not all(1 <= tokens <= _MOST_TOKENS for tokens in self.tokens):
            raise UsageError(option("tokens") + f" takes batch sizes from 1 to {_MOST_TOKENS:,}")

    def _check_min_coverage(self, percent: float) -> None:
        if not 0 <= percent <= 100:  # which NaN fails too
            raise UsageError(option("min_coverage") + f" must be a percentage from 0 to 100, not {percent}")
        if self.checksums_only:
            conflict = " proves no weight on a device, and " + option("min_coverage") + " counts only those"
            raise UsageError(option("checksums_only", True) + conflict + "; drop one of them")

    @property
    def narrowing(self) -> list[Message]:
        """The options that leave tensors out."""
        given = [(self.quick, option("quick", True)), (bool(self.tensors), option("tensors", flag="--tensor"))]
        return [name for is_given, name in given if is_given]
