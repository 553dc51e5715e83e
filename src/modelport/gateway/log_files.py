"""The gateway's log files."""

import contextlib
import fcntl
import os
from pathlib import Path

from modelport.core.errors import SetupError
from modelport.telemetry.background_writer import BackgroundWriter

_FILE_SIZE, _OLD_FILES = 16 << 20, 32


def sink(path: Path) -> BackgroundWriter:
    """Raises SetupError."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("ab").close()
    except OSError as error:
        raise SetupError(f"ENV_LOG_DIR: {path} cannot be written: {error.strerror}") from None
    return BackgroundWriter(str(path), lambda data: _append(path, data))


def _append(path: Path, data: bytes) -> None:
    """Gateways may share a folder, which `RotatingFileHandler` does not allow for."""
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
