"""A child process, for a link or a worker, and its three pipes. It moves bytes, and knows nothing of their meaning.

Each pipe has a thread, so that none can fill up while another is waited for. (Windows cannot select on pipes.)
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import IO, cast

from repack.kernels.forks import OwningProcess

_GRACE = 1.0  # seconds for a process to end by itself
_READ_BYTES = 1 << 16
_WRITE_BYTES = 1 << 20
_KEPT_STDERR_BYTES = 1 << 16


class ChildProcess:
    """A running command. `changed` guards its queue of input, and is notified whenever that changes.

    In a session of its own, whatever the command starts is killed with it. It keeps the descriptors in `inherited`.
    """

    def __init__(
        self,
        command: list[str],
        changed: threading.Condition,
        environment: Mapping[str, str] | None = None,
        own_session: bool = False,
        inherited: Sequence[int] = (),
    ) -> None:
        self.backlog = 0  # bytes that are posted and not yet written
        self.last_moved = time.monotonic()  # when a byte was last written or taken
        self.unread = bytearray()  # what has come from stdout and is not yet taken
        self.stderr_tail = b""
        self._owner = OwningProcess()
        self._changed = changed
        self._outbox: deque[bytes] = deque()
        self._holding = False
        self._closed = False
        self._threads: list[threading.Thread] = []
        self._own_session = own_session
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            command,
            bufsize=0,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            env=environment,
            start_new_session=own_session,
            pass_fds=inherited,
        )
        self._stdin = cast(IO[bytes], self._process.stdin)
        self._stdout = cast(IO[bytes], self._process.stdout)
        self._stderr = cast(IO[bytes], self._process.stderr)

    def start_pumps(self, reader: Callable[[], None]) -> None:
        """`reader` runs in stdout's thread, and is the only caller of `read_more` and `take`."""

        def pump_stdout() -> None:
            with self._stdout:
                reader()

        pumps = [self._pump_stdin, pump_stdout, self._pump_stderr]
        self._threads = [threading.Thread(target=pump, daemon=True) for pump in pumps]
        for thread in self._threads:
            thread.start()

    def post(self, data: bytes) -> None:
        """Queue bytes for stdin."""
        with self._changed:
            self._outbox.append(data)
            self.backlog += len(data)
            self._changed.notify_all()

    def hold(self) -> None:
        """Write nothing until `release`."""
        self._holding = True

    def release(self) -> None:
        with self._changed:
            self._holding = False
            self._changed.notify_all()

    def read_more(self) -> None:
        """Wait for stdout, and add to `unread`. Raises EOFError at its end."""
        data = self._stdout.read(_READ_BYTES)
        if not data:
            raise EOFError
        self.unread += data

    def take(self, count: int) -> bytes:
        """The next `count` bytes of stdout."""
        while len(self.unread) < count:
            self.read_more()
            self.last_moved = time.monotonic()
        data = bytes(self.unread[:count])
        del self.unread[:count]
        return data

    def wait_for_exit(self, seconds: float | None = None) -> int | None:
        """The exit status, or None if the process still runs after that time, which by default is a moment."""
        try:
            return self._process.wait(_GRACE if seconds is None else seconds)
        except subprocess.TimeoutExpired:
            return None

    def _end_input(self) -> bool:
        """Return False if there is nothing to end: that was done before, or this is a forked copy of the parent."""
        if not self._owner.is_this_process:
            return False
        with self._changed:
            was_open, self._closed = not self._closed, True
            self._changed.notify_all()
        return was_open

    def kill(self) -> None:
        """End the process at once. A driver takes a while to clear up after it, and only Windows needs to wait."""
        if sys.platform == "win32":  # its files stay locked until then
            self.close(grace=0)
        elif self._end_input():
            self._kill()
            threading.Thread(target=self._process.wait, daemon=True).start()

    def close(self, grace: float | None = None) -> None:
        """End the input, on which the process exits, and kill it if it does not. Then wait for its last words."""
        if not self._end_input():
            return
        try:
            self.wait_for_exit(grace)
        finally:
            self._kill()
        self.wait_for_exit()
        deadline = time.monotonic() + _GRACE  # a server that the command started may hold a pipe for good
        for thread in self._threads:
            if thread is not threading.current_thread():  # the garbage collector may call from any thread
                thread.join(max(0.0, deadline - time.monotonic()))

    def _kill(self) -> None:
        if sys.platform != "win32" and self._own_session:
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()

    def _pump_stdin(self) -> None:
        if sys.platform == "linux":
            import fcntl

            with suppress(OSError):  # a whole frame at a time saves most context switches
                fcntl.fcntl(self._stdin, fcntl.F_SETPIPE_SZ, _WRITE_BYTES)
        with suppress(OSError), self._stdin:  # stdout's end tells why a pipe broke
            while True:
                batch = self._next_batch()
                if not batch:
                    return
                self._write(b"".join(batch))

    def _next_batch(self) -> list[bytes]:
        """Wait for input, and take as much as is worth one write. Empty once the process is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or (self._outbox and not self._holding))
            if self._closed:
                return []
            batch = [self._outbox.popleft()]
            size = len(batch[0])
            while self._outbox and size + len(self._outbox[0]) <= _WRITE_BYTES:
                following = self._outbox.popleft()
                batch.append(following)
                size += len(following)
            return batch

    def _write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            written = self._stdin.write(rest)
            rest = rest[written:]
            self.last_moved = time.monotonic()
        with self._changed:
            self.backlog -= len(data)
            self._changed.notify_all()

    def _pump_stderr(self) -> None:
        with suppress(OSError), self._stderr:
            while True:
                text = self._stderr.read(_READ_BYTES)
                if not text:
                    return
                self.stderr_tail = (self.stderr_tail + text)[-_KEPT_STDERR_BYTES:]
