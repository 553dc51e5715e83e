"""Colour, tables and a line of progress. Only a terminal gets colour, and none under NO_COLOR."""

import asyncio
import contextlib
import os
import shutil
import sys
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import TextIO

from modelport.core.errors import clip

_CODES = {"bold": 1, "red": 31, "green": 32, "yellow": 33}
_STATES = {"READY": "green", "UNAVAILABLE": "red"}


def plain(text: str | bytes, limit: int = 300) -> str:
    """Untrusted text on one line, with nothing that a terminal would act on."""
    text = text[: 4 * limit].decode(errors="replace") if isinstance(text, bytes) else text
    words = clip(" ".join(text.split()), limit)
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in words)


def takes_codes(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def paint(text: str, style: str) -> str:
    off = os.environ.get("NO_COLOR") or not takes_codes(sys.stdout)
    return text if off else f"\x1b[{_CODES[style]}m{text}\x1b[0m"


def state(name: str | None, reason: str) -> str:
    """The state of a row of a v2 server's index, in colour."""
    if name is None or reason == "unloaded":
        return "not loaded"
    word = "failed" if name == "UNAVAILABLE" else plain(name).lower()
    return paint(word, _STATES.get(name, "yellow")) + (reason and f": {plain(reason)}")


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a table. The last column is not escaped, so it may have colour."""
    lines = [[*map(plain, row[:-1]), row[-1]] for row in [headings, *rows]]
    widths = [max(len(line[at]) for line in lines) for at in range(len(headings) - 1)]
    head, *rest = ("  ".join(map(str.ljust, line, [*widths, 0])) for line in lines)
    return [paint(head, "bold"), *rest]


@contextlib.asynccontextmanager
async def ticking(describe: Callable[[], str]) -> AsyncIterator[None]:
    """Show a line of progress on a terminal. The next line of the log overwrites it."""

    async def tick() -> None:
        began = time.monotonic()
        while True:
            await asyncio.sleep(0.2)
            line = f"[{time.monotonic() - began:.0f} s] {plain(describe())}"
            _show(line[: shutil.get_terminal_size().columns - 1])

    if not takes_codes(sys.stderr):
        yield
        return
    task = asyncio.create_task(tick())
    try:
        yield
    finally:
        task.cancel()
        _show("")


def _show(line: str) -> None:
    with contextlib.suppress(OSError):  # the terminal has closed
        print(f"\x1b[K{line}", end="\r", file=sys.stderr, flush=True)
