"""The file of the access log, which is rotated by size."""

import contextlib
import fcntl
import os
from pathlib import Path

from modelport.core.errors import SetupError
from modelport.telemetry.background_writer import BackgroundWriter

_FILE_SIZE, _OLD_FILES = 16 << 20, 32


def open_file(path: Path) -> BackgroundWriter:
    """Open a rotating log file. Raises SetupError."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("ab").close()
    except OSError as error:
        raise SetupError(f"ENV_LOG_DIR: {path} cannot be written: {error.strerror}") from None
    return BackgroundWriter(str(path), lambda data: _append(path, data))


def _append(path: Path, data: bytes) -> None:
    """Append to a rotating file that several gateways may share, as `RotatingFileHandler` cannot.

    `concurrent-log-handler` can, but its import takes 115 ms and 12 MB where redis is installed.
    """
    while True:
        with path.open("ab") as opened:
            fcntl.flock(opened, fcntl.LOCK_EX)
            status = os.fstat(opened.fileno())
            if not (path.exists() and os.path.samestat(status, path.stat())):
                continue  # another has rotated it meanwhile
            if not status.st_size or status.st_size + len(data) <= _FILE_SIZE:
                opened.write(data)
                return
            for number in range(_OLD_FILES - 1, 0, -1):
                with contextlib.suppress(FileNotFoundError):
                    os.replace(f"{path}.{number}", f"{path}.{number + 1}")
            os.replace(path, f"{path}.1")
