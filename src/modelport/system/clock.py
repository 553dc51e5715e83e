"""Timeouts that do not count the time for which the server's own process was paused.

After SIGSTOP, a frozen container or a suspended machine, every timer is overdue, while the
responses and requests that would have been in time wait unread in their sockets.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from time import monotonic_ns
from weakref import WeakKeyDictionary

_TICK = 100_000_000  # nanoseconds; a tick that is late by as much again counts as a pause


class PauseMeter:
    """The total time for which one event loop has not run."""

    def __init__(self) -> None:
        self._paused = 0
        self._seen = monotonic_ns()
        self._tick()

    def paused_ns(self) -> int:
        now = monotonic_ns()
        if now - self._seen > 2 * _TICK:
            self._paused += now - self._seen
        self._seen = now
        return self._paused

    def running_time(self) -> float:
        """Seconds on a clock that stands still during a pause."""
        paused = self.paused_ns()
        return (self._seen - paused) / 1e9

    def _tick(self) -> None:
        self.paused_ns()
        asyncio.get_running_loop().call_later(_TICK / 1e9, self._tick)


_METERS: WeakKeyDictionary[asyncio.AbstractEventLoop, PauseMeter] = WeakKeyDictionary()


def pause_meter() -> PauseMeter:
    """The running event loop's meter."""
    loop = asyncio.get_running_loop()
    if loop not in _METERS:
        _METERS[loop] = PauseMeter()
    return _METERS[loop]


class Timer:
    """A timer like that of `call_later`, which a pause postpones."""

    def __init__(self, seconds: float, callback: Callable[[], object]) -> None:
        self._meter = pause_meter()
        self._due = self._meter.running_time() + seconds
        self._callback = callback
        self._handle = asyncio.get_running_loop().call_later(seconds, self._fire)

    def cancel(self) -> None:
        self._handle.cancel()

    def _fire(self) -> None:
        left = self._due - self._meter.running_time()
        if left > 0.001:
            self._handle = asyncio.get_running_loop().call_later(left, self._fire)
        else:
            self._callback()


@contextlib.asynccontextmanager
async def timeout(seconds: float) -> AsyncIterator[None]:
    """A time limit like `asyncio.timeout`, which a pause postpones."""
    async with asyncio.timeout(None) as limit:
        timer = Timer(seconds, lambda: limit.reschedule(0))
        try:
            yield
        finally:
            timer.cancel()
