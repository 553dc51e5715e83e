"""Who gets a batch that was sent ahead: the worker that would run it, or the server again.

The server puts a token into a counter that both hold, and the first to read it has the batch. The
kernel makes that atomic, so a batch can be taken back from a worker stuck in the one before.
Two counters take turns, since a token may still be unread when the next batch is offered.
"""

from __future__ import annotations

import os
from collections.abc import Sequence

_TOKEN = (1).to_bytes(8, "little")


def counters() -> list[int]:
    """Make the two counters. Without `eventfd` there are none, and no batch is sent ahead."""
    made: list[int] = []
    try:
        while hasattr(os, "eventfd") and len(made) < 2:
            made.append(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK))
    except OSError:
        for file in made:
            os.close(file)
        raise
    return made


class PrefetchToken:
    """One end's pair of counters. Each end calls `turn` once for each batch that is sent ahead."""

    def __init__(self, files: Sequence[int]) -> None:
        self.files = list(files)

    def turn(self) -> None:
        self.files.reverse()

    def offer(self) -> None:
        os.write(self.files[0], _TOKEN)

    def take(self) -> bool:
        try:
            return bool(os.read(self.files[0], 8))
        except BlockingIOError:
            return False

    def close(self) -> None:
        while self.files:
            os.close(self.files.pop())
