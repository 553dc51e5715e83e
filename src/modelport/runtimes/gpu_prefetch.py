"""Copy the next batch to a GPU while the current one runs."""

from __future__ import annotations

import threading
from concurrent.futures import Future
from typing import Callable, Generic, TypeVar

from modelport.core.messages import Request

T = TypeVar("T")


class Uploads(Generic[T]):
    """A thread that waits for each of the host's `upcoming` batches, and calls `upload` on it."""

    def __init__(
        self, upcoming: Callable[[], list[Request]], upload: Callable[[list[Request]], T]
    ) -> None:
        self._upcoming, self._upload = upcoming, upload
        self._lock = threading.Lock()
        self._begun: list[tuple[list[Request], Future[T]]] = []
        threading.Thread(target=self._work, name="modelport-upload", daemon=True).start()

    def take(self, requests: list[Request]) -> T | None:
        """Return a batch's uploaded inputs, or None unless it was prefetched and copied."""
        with self._lock:
            futures = [future for batch, future in self._begun if batch is requests]
            # Keys grow, so an earlier batch was recalled. A later one's turn is yet to come.
            self._begun = [pair for pair in self._begun if pair[0][0].key > requests[0].key]
        return futures[0].result() if futures and futures[0].exception() is None else None

    def _work(self) -> None:
        while True:
            self._copy(self._upcoming())

    def _copy(self, requests: list[Request]) -> None:
        future: Future[T] = Future()
        with self._lock:
            self._begun.append((requests, future))
        try:
            future.set_result(self._upload(requests))
        except Exception as error:  # as when there is no room for it yet
            future.set_exception(error.with_traceback(None))
