"""The options with which every command chooses its device."""

from __future__ import annotations

from dataclasses import dataclass

from repack.formats.errors import UsageError
from repack.formats.messages import option

DEFAULT_TIMEOUT = 120.0
_LONGEST_TIMEOUT = 1_000_000  # Windows cannot wait much longer


@dataclass(frozen=True)
class DeviceOptions:
    device: int | str | None = None  # an index, or a part of a name
    via: str | None = None  # the command that starts the agent
    runtime: str | None = None  # a ggml build's folder or program, or the command that starts a runner
    require_gpu: bool = False
    portable: bool = False
    timeout: float = DEFAULT_TIMEOUT  # seconds, for one step of the driver

    def __post_init__(self) -> None:
        self.refuse_beside_runtime(via=self.via is not None, portable=self.portable)
        if not 0 < self.timeout <= _LONGEST_TIMEOUT:
            raise UsageError(f"the timeout must be a positive number of seconds, at most {_LONGEST_TIMEOUT}")

    def refuse_beside_runtime(self, **is_given: bool) -> None:
        """Raise for options that are about repack's own kernels, since none of those runs in a runtime."""
        for name, given in is_given.items():
            if given and self.runtime is not None:
                raise UsageError(option("runtime") + " and " + option(name) + " do not go together; drop one of them")

    @property
    def is_local(self) -> bool:
        """Whether repack loads the driver itself. The agent and the runner have theirs in a process of their own."""
        return self.via is None and self.runtime is None
