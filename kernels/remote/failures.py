"""What to say when a link fails: each failure's cause, and its remedy for Python and for the command line."""

from __future__ import annotations

import signal
from dataclasses import dataclass

from repack.formats.errors import NoDeviceError, UsageError
from repack.formats.messages import Message, option

_EXCERPT_LENGTH = 400
_USE_CLEAN_LINK = "Use a link that passes bytes unchanged, such as `adb shell -T` or `ssh -T`."
_CHECK_CABLE = "Check the cable, and that nothing else writes to the link."


@dataclass(frozen=True)
class Peer:
    """The program at the far end."""

    name: str  # as in its greeting
    version: int  # of its protocol
    option: Message  # that gives its command
    source: Message  # where its source comes from
    if_refused: str  # the remedy when it turns a request down

    @property
    def check_command(self) -> str:
        return "Check the " + self.option + " command"

    @property
    def build(self) -> str:
        return "Build the one that " + self.source


AGENT = Peer(
    name="agent",
    version=1,
    option=option("via"),
    source=Message("`repack.agent_source()` returns", "`repack agent` prints"),
    if_refused="Check the device's OpenCL driver.",
)
RUNNER = Peer(
    name="runner",
    version=2,
    option=option("runtime"),
    source=Message("`repack.agent_source(ggml=True)` returns", "`repack agent --ggml` prints"),
    if_refused="Check the ggml build and its driver.",
)


class LinkError(Exception):
    """The session is over."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause)
        self.remedy = remedy

    def explain(self, *, circumstances: str, last_words: str) -> str:
        message = f"{self}{circumstances}. " + self.remedy
        if last_words:
            message += f"\nLast words: {last_words}"
        return message


class MangledError(LinkError):
    """The link changed bytes, so neither the device nor the data is to blame."""

    def __init__(self, cause: str, remedy: str = _USE_CLEAN_LINK) -> None:
        super().__init__(f"the link {cause}", remedy)


class RefusedError(LinkError):
    """The far end or its driver turned down the request numbered `request`. `status` is the driver's, or 0."""

    def __init__(self, peer: Peer, cause: str, *, status: int, request: int) -> None:
        super().__init__(cause, peer.if_refused)
        self.status = status
        self.request = request


def excerpt(text: bytes) -> str:
    """The end of `text` as one line that is safe to print."""
    lines = [line.strip() for line in text.decode(errors="replace").splitlines()]
    one_line = " | ".join(line for line in lines if line)
    printable = "".join(character if character.isprintable() else "?" for character in one_line)
    if len(printable) > _EXCERPT_LENGTH:
        return "..." + printable[-_EXCERPT_LENGTH:]
    return printable


# The command


def unsplittable_command(peer: Peer, error: ValueError) -> UsageError:
    return UsageError(peer.option + f" cannot be split into arguments: {str(error).lower()}.")


def empty_command(peer: Peer) -> UsageError:
    return UsageError(peer.option + f" is empty. Give the command that starts the {peer.name}.")


def cannot_start(peer: Peer, program: str, error: OSError) -> NoDeviceError:
    return NoDeviceError(f"cannot start {program}: {error.strerror}. " + peer.check_command + ".")


# The greeting and the probe


def no_greeting(peer: Peer) -> LinkError:
    return LinkError(f"the command's output is not the {peer.name}'s", peer.check_command + ".")


def wrong_peer(peer: Peer, found: str) -> LinkError:
    other = AGENT if found == AGENT.name else RUNNER
    remedy = "Give that command to " + other.option + ". For " + peer.option + ", build what " + peer.source + "."
    return LinkError(f"the command starts the {found}, not the {peer.name}", remedy)


def wrong_version(peer: Peer, version: int) -> LinkError:
    age = "old" if version < peer.version else "new"
    cause = f"the {peer.name} is too {age}: its protocol is {version}, not {peer.version}"
    or_else = ", or give " + peer.option + " the folder of your ggml's libraries" if peer is RUNNER else ""
    return LinkError(cause, peer.build + or_else + ".")


def changed_line_ends() -> MangledError:
    return MangledError("turns LF into CR LF, as a pseudo-terminal or Windows text mode does")


def added_banner(peer: Peer, banner: bytes) -> MangledError:
    return MangledError(
        f"adds text before the {peer.name}'s, as a login banner does ({excerpt(banner)!r})",
        "Make the shell's start-up files print nothing to stdout.",
    )


def ended_at_control_z() -> MangledError:
    return MangledError("ends at byte 0x1a, as Windows text mode does")


def no_input(peer: Peer) -> MangledError:
    return MangledError(f"carries no input to the {peer.name}", "Drop -n from the " + peer.option + " command.")


def changed_byte(*, sent: int, echo: int) -> MangledError:
    return MangledError(f"returns byte {sent:#04x} as {echo:#04x}, as a pseudo-terminal or Windows text mode may")


# Frames


def garbled_reply(peer: Peer, part: str) -> MangledError:
    return MangledError(f"changed bytes from the {peer.name}: a {part}'s checksum is wrong", _CHECK_CABLE)


def garbled_request(peer: Peer, complaint: bytes) -> MangledError:
    return MangledError(f"changed bytes on their way to the {peer.name}: {excerpt(complaint)}", _CHECK_CABLE)


# The end of a session. `greeted` is whether the far end had answered by then.


def closed() -> LinkError:
    return LinkError("the link is closed", "Open the device again.")


def silent(peer: Peer, seconds: float, *, greeted: bool) -> LinkError:
    suspicion = "Its driver hangs or the link is down" if greeted else peer.check_command
    return LinkError(
        f"the {peer.name} was silent for {seconds:g} s", suspicion + ", or raise " + option("timeout") + "."
    )


def ended(peer: Peer, exit_status: int | None, *, greeted: bool) -> LinkError:
    if exit_status is None:
        how = "its output was closed"
    elif exit_status < 0:
        how = f"signal {-exit_status}, {signal.strsignal(-exit_status)}"
    else:
        how = f"exit status {exit_status}"
    if greeted:
        return LinkError(f"the {peer.name} ended ({how})", "Its driver crashed, it was killed or the link broke.")
    return LinkError(f"no {peer.name} answered ({how})", peer.build + ", and check " + peer.option + ".")
