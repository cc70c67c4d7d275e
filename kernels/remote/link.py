"""A session on a link: the greeting, the probe, and then requests and replies. No wait outlasts the timeout."""

from __future__ import annotations

import itertools
import os
import shlex
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from repack.kernels.patience import NAP, Patience
from repack.kernels.process import ChildProcess
from repack.kernels.remote import failures
from repack.kernels.remote.protocol import GREETING, HEADER_BYTES, PROBE, Kind, frame, parse_reply_header

_MAX_BACKLOG = 64 << 20  # lets the host prepare the next piece while this one crosses a slow link
_MAX_BYTES_BEFORE_GREETING = 1 << 16
_CONTROL_Z = 0x1A  # the end of a file, in Windows text mode


class Reply(NamedTuple):
    value: int
    payload: bytes


def split_command(peer: failures.Peer, text: str) -> list[str]:
    words = shlex.shlex(text, posix=True)
    words.whitespace_split = True
    words.commenters = ""
    if sys.platform == "win32":
        words.escape = ""  # backslashes are in paths there
    try:
        command = list(words)
    except ValueError as error:
        raise failures.unsplittable_command(peer, error) from None
    if not command:
        raise failures.empty_command(peer)
    return command


class Link:
    """One session. `timeout` is the longest wait, in seconds, during which no byte may move."""

    def __init__(
        self,
        peer: failures.Peer,
        command: str | list[str],
        timeout: float,
        environment: Mapping[str, str] | None = None,
        inherited: Sequence[int] = (),
    ) -> None:
        self._peer = peer
        self._timeout = timeout
        self._changed = threading.Condition()
        self._greeted = False
        self._requests_sent = 0
        self._replies: deque[Reply] = deque()
        self._failure: Exception | None = None
        words = split_command(peer, command) if isinstance(command, str) else command
        in_a_terminal = os.isatty(0) or os.isatty(2)  # where ssh must be able to ask for a password
        try:
            self._process = ChildProcess(words, self._changed, environment, not in_a_terminal, inherited)
        except OSError as error:
            raise failures.cannot_start(peer, words[0], error) from None
        self._process.start_pumps(reader=self._listen)

    def send(self, kind: int, fields: Sequence[int] = (), payload: bytes | memoryview = b"") -> int:
        """Queue a request, with a copy of `payload`, and return its number."""
        self._wait(lambda: self._greeted and self._process.backlog < _MAX_BACKLOG and not self._failure)
        number = self._requests_sent
        self._process.post(frame(number, kind, fields, payload))
        self._requests_sent += 1
        return number

    def receive(self) -> Reply:
        """The oldest reply that has not been taken."""
        self._wait(lambda: bool(self._replies))
        return self._replies.popleft()

    def ask(self, kind: int, fields: Sequence[int] = (), payload: bytes = b"") -> Reply:
        """Send a request and wait for its reply. No earlier reply may be outstanding."""
        self.send(kind, fields, payload)
        return self.receive()

    @contextmanager
    def burst(self) -> Iterator[None]:
        """Hold requests back, so that they arrive together. Any wait ends that early."""
        self._process.hold()
        try:
            yield
        finally:
            self._process.release()

    def last_words(self) -> str:
        """The end of what the command printed outside the protocol. Complete once the link is closed."""
        printed = self._process.stderr_tail
        if not self._greeted:
            printed += b"\n" + self._process.unread
        return failures.excerpt(printed)

    def close(self) -> None:
        self._fail(failures.closed())
        self._process.close()

    def _fail(self, error: Exception) -> None:
        """Only the first failure is kept, since the later ones follow from it."""
        with self._changed:
            if self._failure is None:
                self._failure = error
            self._changed.notify_all()

    def _wait(self, ready: Callable[[], bool]) -> None:
        patience, last_moved = Patience(self._timeout), self._process.last_moved
        try:
            with self._changed:
                while not ready():
                    self._process.release()
                    if last_moved != self._process.last_moved:
                        last_moved = self._process.last_moved
                        patience.renew()
                    if patience.is_over():
                        self._fail(failures.silent(self._peer, self._timeout, greeted=self._greeted))
                    if self._failure:
                        raise self._failure
                    self._changed.wait(min(NAP, self._timeout))
        except BaseException:  # after Ctrl-C too, since requests and replies no longer pair up
            self.close()
            raise

    # The rest runs in the thread that reads the command's output.

    def _listen(self) -> None:
        try:
            self._read_greeting()
            self._try_every_byte()
            with self._changed:
                self._greeted = True
                self._changed.notify_all()
            for number in itertools.count():
                reply = self._read_reply(number)
                with self._changed:
                    self._replies.append(reply)
                    self._changed.notify_all()
        except (EOFError, OSError):
            exit_status = self._process.wait_for_exit()
            self._fail(failures.ended(self._peer, exit_status, greeted=self._greeted))
        except Exception as error:
            self._fail(error)

    def _read_greeting(self) -> None:
        unread = self._process.unread
        greeting = GREETING.search(unread)
        while not greeting:
            if len(unread) > _MAX_BYTES_BEFORE_GREETING:
                raise failures.no_greeting(self._peer)
            self._process.read_more()  # this does not put off the timeout: chatter is no sign of life
            greeting = GREETING.search(unread)
        banner = bytes(unread[: greeting.start()])
        program = greeting["program"].decode()
        version = int(greeting["version"])
        carriage_returns = greeting["carriage_returns"]
        del unread[: greeting.end()]
        if carriage_returns:
            raise failures.changed_line_ends()
        if banner:
            raise failures.added_banner(self._peer, banner)
        if program != self._peer.name:
            raise failures.wrong_peer(self._peer, program)
        if version != self._peer.version:
            raise failures.wrong_version(self._peer, version)

    def _try_every_byte(self) -> None:
        self._process.post(PROBE)
        for position, sent in enumerate(PROBE):
            try:
                (echo,) = self._process.take(1)
            except EOFError:
                if sent == _CONTROL_Z:
                    raise failures.ended_at_control_z() from None
                if position == 0 and self._process.wait_for_exit() == 0:
                    raise failures.no_input(self._peer) from None
                raise
            if echo != sent:
                self._process.unread.clear()  # the rest of the echo would pass for last words
                raise failures.changed_byte(sent=sent, echo=echo)

    def _read_reply(self, number: int) -> Reply:
        header = parse_reply_header(self._process.take(HEADER_BYTES), number)
        if header is None:
            raise failures.garbled_reply(self._peer, "header")
        payload = self._process.take(header.length)
        if not header.matches(payload):
            raise failures.garbled_reply(self._peer, "payload")
        if header.kind == Kind.GARBLED:
            raise failures.garbled_request(self._peer, payload)
        if header.kind != Kind.DONE:
            raise failures.RefusedError(
                self._peer, failures.excerpt(payload), status=-header.value, request=header.request
            )
        return Reply(header.value, payload)
