"""Requests that wait for something other than a worker."""

from collections.abc import Callable


class WaitList:
    def __init__(self) -> None:
        self._callbacks: dict[Callable[[], None], None] = {}

    def add(self, callback: Callable[[], None]) -> Callable[[], None]:
        """Returns a function that withdraws it."""
        self._callbacks[callback] = None
        return lambda: self._callbacks.pop(callback, None)

    def release(self) -> None:
        for callback in list(self._callbacks):
            if callback in self._callbacks:
                callback()
