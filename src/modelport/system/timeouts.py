"""Timers for requests' deadlines, nearly all of which are cancelled within milliseconds."""

import asyncio
from collections.abc import Callable
from time import monotonic_ns
from typing import Final

_SWEEP_SECONDS: Final = 0.1
_NEAR: Final = 200_000_000  # nanoseconds; the next sweep might be too late for such a deadline
_EARLY: Final = 0.001  # the loop's timers may fire this much early


class Timeout:
    """A call that is due at a deadline."""

    def __init__(
        self, recent: dict["Timeout", None], deadline: int, callback: Callable[[], None]
    ) -> None:
        self._recent = recent
        self._deadline = deadline
        self._callback: Callable[[], None] | None = callback
        self._timer: asyncio.TimerHandle | None = None

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        elif self._callback is not None:
            del self._recent[self]
        self._callback = self._timer = None

    def schedule(self, now: int) -> None:
        assert self._callback is not None
        seconds = (self._deadline - now) / 1e9 + _EARLY
        self._timer = asyncio.get_running_loop().call_later(seconds, self._callback)


class Timeouts:
    """A source of `Timeout`s. One gets a timer of the event loop only if it outlives a sweep.

    Those timers are costly to make and to cancel (benchmark `w2`).
    """

    def __init__(self) -> None:
        self._recent: dict[Timeout, None] = {}
        self._will_sweep = False

    def start(self, deadline: int, now: int, callback: Callable[[], None]) -> Timeout:
        """Call back at the deadline, and never before it. Times are by `time.monotonic_ns`."""
        timeout = Timeout(self._recent, deadline, callback)
        if deadline - now < _NEAR:
            timeout.schedule(now)
            return timeout
        self._recent[timeout] = None
        if not self._will_sweep:
            self._will_sweep = True
            asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)
        return timeout

    def _sweep(self) -> None:
        self._will_sweep, now = False, monotonic_ns()
        for timeout in self._recent:
            timeout.schedule(now)
        self._recent.clear()
