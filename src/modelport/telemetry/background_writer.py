"""Write text from a thread, so that a full pipe or a slow disk delays no request."""

import logging
import os
import queue
import select
import threading
from collections.abc import Callable

log = logging.getLogger(__name__)

_MAX_WAITING = 16 << 20  # bytes; more are dropped, and counted
_CLOSE_TIMEOUT = 2.0


class BackgroundWriter:
    """A queue of text that a thread passes to `put`. Text beyond `limit` bytes is dropped."""

    def __init__(
        self, name: str, put: Callable[[bytes], object], limit: int = _MAX_WAITING
    ) -> None:
        self._name, self._put, self._limit = name, put, limit
        self._pieces: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._waiting = self._dropped = 0
        self._thread = threading.Thread(target=self._run, name="modelport-log", daemon=True)
        self._thread.start()

    def write(self, text: str | bytes) -> None:
        """Queue text, from any thread."""
        data = text.encode(errors="backslashreplace") if isinstance(text, str) else text
        with self._lock:
            if self._waiting > self._limit:
                self._dropped += data.count(b"\n")
            elif data:
                self._waiting += len(data)
                self._pieces.put(data)

    def close(self) -> bool:
        """Wait briefly for the queue to empty, and return whether it did."""
        self._pieces.put(b"")
        self._thread.join(_CLOSE_TIMEOUT)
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
