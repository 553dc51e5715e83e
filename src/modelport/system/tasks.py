"""Threads, background tasks, polling and back-off, for code on the event loop."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, InvalidStateError
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


async def in_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Call a function that blocks. Unlike `asyncio.to_thread`, it does not delay the exit."""
    result: Future[T] = Future()

    def run() -> None:
        with contextlib.suppress(InvalidStateError):  # nobody waits any more
            try:
                value = function(*args, **kwargs)
            except Exception as error:
                result.set_exception(error)
            else:
                result.set_result(value)

    threading.Thread(target=run, name="modelport-files", daemon=True).start()
    return await asyncio.wrap_future(result)


async def until(condition: Callable[[], object]) -> None:
    """Return once a condition holds. It polls, since an event would cost time in each request."""
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.005)


class BackgroundTasks:
    """Tasks that nothing awaits. The event loop itself holds only weak references to them."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    async def cancel(self) -> None:
        await cancel_all(*self._running)


async def cancel_all(*tasks: asyncio.Task[Any]) -> None:
    """Cancel tasks, and wait until they have ended."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


class Backoff:
    """The delay before another attempt, in seconds. It doubles with each failure in a row."""

    def __init__(self, first: float, longest: float) -> None:
        self._first, self._longest = first, longest
        self.delay = 0.0

    def fail(self) -> float:
        """Count a failure, and return the new delay."""
        self.delay = min(max(2 * self.delay, self._first), self._longest)
        return self.delay

    def reset(self) -> None:
        self.delay = 0.0
