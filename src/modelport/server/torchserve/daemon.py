"""`--start` and `--stop`. The server locks its pid file, so a stale one misleads nobody."""

import contextlib
import fcntl
import os
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from modelport.core.errors import SetupError

_STOP_TIMEOUT = 60.0  # seconds for a server to drain and end


def run(serve: Callable[[Callable[[], None]], int], foreground: bool) -> int:
    """Run `serve`, and return when it ends or, in the background, when it calls its argument.

    Several servers may run in the foreground, of which `stop` finds the first.
    """
    file = _open()
    is_first = _lock(file)
    if not (is_first or foreground):
        raise SetupError("a server is already running; end it with `modelport torchserve --stop`")
    if is_first:
        os.ftruncate(file, 0)
    reader, writer = os.pipe()
    if not foreground and (child := os.fork()):
        os.close(writer)
        if os.read(reader, 1):
            return 0
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) or 1
    if is_first:
        os.pwrite(file, b"%d\n" % os.getpid(), 0)

    def ready() -> None:
        os.write(writer, b".")

    return serve(ready)


def stop() -> str:
    """Stop the server, and return a message for the user once it has ended."""
    file, deadline, signalled = _open(), time.monotonic() + _STOP_TIMEOUT, False
    while not _lock(file):
        if not signalled and (pid := os.pread(file, 32, 0).strip()).isdigit():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGTERM)
            signalled = True
        if time.monotonic() > deadline:
            raise SetupError(f"the server has not stopped within {_STOP_TIMEOUT:g} s")
        time.sleep(0.02)
    return "The server has stopped." if signalled else "The server is not currently running."


def _open() -> int:
    path = Path(tempfile.gettempdir(), f".modelport-torchserve-{os.getuid()}.pid")
    try:
        file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except OSError as error:
        raise SetupError(f"{path} cannot be opened: {error.strerror}; TMPDIR moves it") from None
    if os.fstat(file).st_uid != os.getuid():
        raise SetupError(f"{path} belongs to another user; TMPDIR moves it")
    return file


def _lock(file: int) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
