"""Keep disks and downloads off the event loop."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


async def in_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Unlike `asyncio.to_thread`, a long download does not keep a stopped server from exiting."""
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
