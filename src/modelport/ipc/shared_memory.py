"""Place a frame's large buffers in the memory that a server and its worker share."""

from __future__ import annotations

import contextlib
import mmap
import os
from collections import deque

SIZE = 256 << 20  # of each direction; only pages that were written take up memory
_KEPT = 32 << 20  # pages past this go back to the system whenever the arena empties


def anonymous_file() -> int:
    """Make the file for both directions. It has no name, so no crash leaves it behind."""
    if hasattr(os, "memfd_create"):
        number = os.memfd_create("modelport")
    else:
        import tempfile

        with tempfile.TemporaryFile() as file:
            number = os.dup(file.fileno())
    os.ftruncate(number, 2 * SIZE)
    return number


def halves(file: int) -> tuple[mmap.mmap, mmap.mmap]:
    """Map the half that the file's maker writes to, and the other."""
    return mmap.mmap(file, SIZE), mmap.mmap(file, SIZE, offset=SIZE)


class Arena:
    """The writer's side of one direction: a ring of regions, freed in the order they were taken.

    It starts again at the front whenever it can, so steady traffic stays on the same few pages.
    """

    def __init__(self, memory: mmap.mmap, size: int) -> None:
        """It uses the first `size` bytes of the memory."""
        self.memory = memory
        self._size = size
        self._held: deque[tuple[int, int]] = deque()
        self._freed = 0
        self._touched = 0

    def take(self, size: int) -> int | None:
        """The offset of a free region, or None if there is no room."""
        start, limit = 0, self._size
        if self._held:
            oldest, newest = self._held[0], self._held[-1]
            if newest[0] < oldest[0]:
                start, limit = newest[1], oldest[0]
            elif size > oldest[0]:
                start = newest[1]
        if start + size > limit:
            return None
        self._held.append((start, start + size))
        self._touched = max(self._touched, start + size)
        return start

    def free(self, total: int) -> None:
        """Free the first `total` regions that were ever taken, which the reader is done with."""
        while self._freed < total:
            self._held.popleft()
            self._freed += 1
        if self._touched > _KEPT and not self._held and hasattr(mmap, "MADV_REMOVE"):
            with contextlib.suppress(OSError):  # some sandboxes lack it
                self.memory.madvise(mmap.MADV_REMOVE, _KEPT, self._touched - _KEPT)
            self._touched = _KEPT
