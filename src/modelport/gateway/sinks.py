"""Where the log goes. Each place has a thread, so a full pipe or a slow disk holds nobody up."""

import contextlib
import fcntl
import logging
import os
import queue
import threading
from collections.abc import Callable
from pathlib import Path

from modelport.core.errors import SetupError

log = logging.getLogger(__name__)

_FILE_SIZE, _OLD_FILES = 16 << 20, 32
_MOST_WAITING = 16 << 20  # characters; more are dropped, and counted
_LAST_WAIT = 2.0


class Sink:
    def __init__(self, name: str, put: Callable[[bytes], object]) -> None:
        self._name, self._put = name, put
        self._texts: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._waiting = self._dropped = 0
        self._thread = threading.Thread(target=self._run, name="modelport-log", daemon=True)
        self._thread.start()

    def write(self, text: str) -> None:
        """Whole lines, from any thread."""
        with self._lock:
            if self._waiting > _MOST_WAITING:
                self._dropped += text.count("\n")
            elif text:
                self._waiting += len(text)
                self._texts.put(text)

    def close(self) -> None:
        self._texts.put("")
        self._thread.join(_LAST_WAIT)

    def _run(self) -> None:
        failing = False
        while text := self._texts.get():
            try:
                self._put(text.encode(errors="backslashreplace"))
                failing = False
            except OSError as error:
                if not failing:
                    log.warning("The log cannot be written to %s: %s", self._name, error.strerror)
                failing = True
            with self._lock:
                self._waiting -= len(text)
                dropped = 0 if self._waiting else self._dropped
                self._dropped -= dropped
            if dropped:
                log.warning("%d lines were dropped, as %s did not take them", dropped, self._name)


def console() -> Sink:
    def put(data: bytes) -> None:
        while data:
            data = data[os.write(2, data) :]

    return Sink("the console", put)


def file(path: Path) -> Sink:
    """Raises SetupError."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("ab").close()
    except OSError as error:
        raise SetupError(f"ENV_LOG_DIR: {path} cannot be written: {error.strerror}") from None
    return Sink(str(path), lambda data: _append(path, data))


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
