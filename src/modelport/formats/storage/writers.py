"""Tell whether a file is still being written."""

import contextlib
import fcntl
import os
import signal
from collections.abc import Iterable
from pathlib import Path


def has_writer(path: Path) -> bool:
    """Linux gives no read lease on a file that is open for writing, in whatever container.

    It gives none on another user's file either, and then the processes that we can see are asked.
    """
    if not hasattr(fcntl, "F_SETLEASE") or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            # A writer that comes in this instant breaks the lease, by default with a fatal SIGIO.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        return True
    except OSError:
        return any(_writes_to(link, str(path.resolve())) for link in _descriptors())
    return False


def _descriptors() -> Iterable[str]:
    for process in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            yield from [f"/proc/{process}/fd/{fd}" for fd in os.listdir(f"/proc/{process}/fd")]


def _writes_to(link: str, path: str) -> bool:
    try:
        return os.readlink(link) == path and bool(os.lstat(link).st_mode & 0o200)
    except OSError:
        return False
