"""Keep a worker that loads from taking the memory that the others live on."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from modelport.core.errors import SetupError
from modelport.system import memory

_EVERY = 0.02  # seconds
_RESERVE, _RESERVE_SHARE = 256 << 20, 0.05  # the smaller counts


@contextlib.contextmanager
def memory_guard(
    pid: Callable[[], int | None], kill: Callable[[], None], most: int | None, beside: bool
) -> Iterator[None]:
    """Raises SetupError if it had to `kill`. `most` is --max-worker-memory.

    Only a worker that loads `beside` one that serves is stopped. The kernel might choose the wrong
    one, and under Kubernetes it ends the whole container.
    """
    marked, why = 0, ""
    timer: asyncio.TimerHandle
    reserve = min(_RESERVE, _RESERVE_SHARE * memory.total())

    def look() -> None:
        nonlocal marked, why, timer
        if not marked and (marked := pid() or 0):
            memory.set_oom_score(marked, first=True)
        if beside and marked and most and memory.unshared(marked) > most:
            why = f"it took over {most >> 20} MiB while loading; see --max-worker-memory"
        elif beside and marked and memory.available() < reserve:
            why = "it ran out of memory while loading beside the worker that serves"
        if why:
            kill()
        else:
            timer = asyncio.get_running_loop().call_later(_EVERY, look)

    timer = asyncio.get_running_loop().call_later(_EVERY, look)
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
        raise SetupError(why)
