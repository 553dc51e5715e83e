"""Pace the garbage collector of a process that holds many requests at once."""

import asyncio
import gc

_ENOUGH, _TOO_MANY = 5000, 200_000  # objects made since the last collection, and still alive
_EVERY = 0.25  # seconds


def pace() -> None:
    """Call it once start-up is over.

    Requests in flight are no garbage, and with 1,000 connections walking them again and again costs
    a quarter of the rate. So collections go by the clock.
    """
    gc.freeze()
    gc.set_threshold(_TOO_MANY)
    _look(asyncio.get_running_loop())


def _look(loop: asyncio.AbstractEventLoop) -> None:
    young, middle, old = gc.get_count()
    if young > _ENOUGH:
        gc.collect(2 if old >= 10 else 1 if middle >= 10 else 0)
    loop.call_later(_EVERY, _look, loop)
