"""Decide when a live worker should be replaced, or one that loads should be stopped."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Iterator

from modelport.core.errors import Code, Reason, SetupError
from modelport.core.messages import Response
from modelport.engine.limits import ModelLimits
from modelport.system import memory

_SAMPLE_INTERVAL = 50_000_000  # nanoseconds
_DEFAULT_SHARE = 0.8  # of the machine's memory, or the container's
_MIN_GROWTH = 1.25
_EVERY = 0.02  # seconds
_RESERVE, _RESERVE_SHARE = 256 << 20, 0.05  # the smaller counts


def default_memory_limit() -> int:
    """The default of --max-worker-memory. It is 0 where memory cannot be measured."""
    return int(_DEFAULT_SHARE * memory.total())


class RecyclePolicy:
    """Decides when to replace a worker: after many failures in a row, or past its memory limit."""

    def __init__(
        self, limits: ModelLimits, tolerance: int, on_unhealthy: Callable[[], None]
    ) -> None:
        """`tolerance` multiplies the failures allowed in a row. `on_unhealthy` gets a reason."""
        self._max_failures = limits.worker_failures * tolerance
        self._max_memory = limits.worker_memory or default_memory_limit()
        self._on_unhealthy = on_unhealthy
        self.failures = 0
        self.has_succeeded = False
        self.next_sample = 0
        self.baseline_memory = 0  # the bytes that it held after its first batch
        self._excess_memory = 0

    @property
    def reason(self) -> str:
        """Why it should be replaced, or nothing. One success ends a run of failures."""
        if self._excess_memory:
            return (
                f"holds {self._excess_memory >> 20} MiB, past the {self._max_memory >> 20} MiB "
                "of --max-worker-memory"
            )
        if 0 < self._max_failures <= self.failures:
            return f"has failed {self.failures} calls in a row (see --max-worker-failures)"
        return ""

    def note(self, responses: Iterable[Response | None]) -> None:
        """Count the responses of one call. A client's mistake says nothing of the worker."""
        failed = False
        for response in filter(None, responses):
            if (error := response.error) is None:
                if response.outputs is not None:
                    self.failures, self.has_succeeded = 0, True
                    return
            elif error.code in (Code.INTERNAL, Code.UNKNOWN) and not 400 <= error.status < 500:
                failed = True
        self.failures += failed
        if failed and self.reason:
            self._on_unhealthy()

    def sample_memory(self, pid: int | None, now: int) -> None:
        """Read its memory. A worker that has hardly grown is kept: the next would be as large."""
        self.next_sample = now + _SAMPLE_INTERVAL
        held = memory.unshared(pid) if pid and self._max_memory else 0
        self.baseline_memory = self.baseline_memory or held
        if held > max(self._max_memory, _MIN_GROWTH * self.baseline_memory):
            self._excess_memory = held
            self._on_unhealthy()


@contextlib.contextmanager
def memory_guard(
    pid: Callable[[], int | None], kill: Callable[[], None], limit: int | None, beside: bool
) -> Iterator[None]:
    """Kill a worker that takes too much memory as it loads, and raise SetupError.

    Only a worker that loads `beside` one that serves is stopped. The kernel might choose the wrong
    one, and under Kubernetes it ends the whole container.
    """
    marked, why = 0, ""
    timer: asyncio.TimerHandle
    reserve = min(_RESERVE, _RESERVE_SHARE * memory.total())

    def check() -> None:
        nonlocal marked, why, timer
        if not marked and (marked := pid() or 0):
            memory.set_oom_score(marked, first=True)
        if beside and marked and limit and memory.unshared(marked) > limit:
            why = f"it took over {limit >> 20} MiB while loading; see --max-worker-memory"
        elif beside and marked and memory.available() < reserve:
            why = "it ran out of memory while loading beside the worker that serves"
        if why:
            kill()
        else:
            timer = asyncio.get_running_loop().call_later(_EVERY, check)

    timer = asyncio.get_running_loop().call_later(_EVERY, check)
    try:
        yield
    except SetupError:
        if not why:
            raise
    finally:
        timer.cancel()
        if marked and not why:
            memory.set_oom_score(marked, first=False)
    if why:
        raise SetupError(why, reason=Reason.OUT_OF_MEMORY)
