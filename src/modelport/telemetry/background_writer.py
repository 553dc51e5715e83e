"""Write text from a thread, so that a full pipe or a slow disk holds nobody up."""

import logging
import os
import queue
import select
import threading
from collections.abc import Callable

log = logging.getLogger(__name__)

_MOST_WAITING = 16 << 20  # bytes; more are dropped, and counted
_LAST_WAIT = 2.0


class BackgroundWriter:
    def __init__(
        self, name: str, put: Callable[[bytes], object], most: int = _MOST_WAITING
    ) -> None:
        self._name, self._put, self._most = name, put, most
        self._pieces: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._waiting = self._dropped = 0
        self._thread = threading.Thread(target=self._run, name="modelport-log", daemon=True)
        self._thread.start()

    def write(self, text: str | bytes) -> None:
        """From any thread."""
        data = text.encode(errors="backslashreplace") if isinstance(text, str) else text
        with self._lock:
            if self._waiting > self._most:
                self._dropped += data.count(b"\n")
            elif data:
                self._waiting += len(data)
                self._pieces.put(data)

    def close(self) -> bool:
        """Returns whether all was written."""
        self._pieces.put(b"")
        self._thread.join(_LAST_WAIT)
        return not self._thread.is_alive()

    def _run(self) -> None:
        failing = False
        while data := self._pieces.get():
            try:
                self._put(data)
                failing = False
            except OSError as error:
                if not failing:
                    log.warning("Lines cannot be written to %s: %s", self._name, error.strerror)
                failing = True
            with self._lock:
                self._waiting -= len(data)
                dropped = 0 if self._waiting else self._dropped
                self._dropped -= dropped
            if dropped:
                log.warning("%d lines were dropped, as %s did not take them", dropped, self._name)


def console(descriptor: int) -> BackgroundWriter:
    def put(data: bytes) -> None:
        while data:
            try:
                data = data[os.write(descriptor, data) :]
            except BlockingIOError:
                select.select([], [descriptor], [])

    return BackgroundWriter("the console", put)
