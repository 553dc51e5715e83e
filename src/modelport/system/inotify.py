"""Find out which of some files get opened, by any code in any process. It uses Linux's inotify."""

import contextlib
import ctypes
import os
import struct
import threading
from collections.abc import Collection

_IN_OPEN, _IN_ONESHOT = 0x20, 0x8000_0000
_EVENT = struct.Struct("iIII")  # a watch on a file reports no name after this


class OpenWatch:
    """A watch from its making until `finish`. A file that it cannot watch counts as opened."""

    def __init__(self, paths: Collection[str]) -> None:
        self._watched: dict[int, list[str]] = {}
        self._opened = set(paths)
        self._descriptor = -1
        libc = ctypes.CDLL(None)
        if paths and hasattr(libc, "inotify_init1"):
            self._descriptor = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        for path in paths if self._descriptor >= 0 else ():
            mask = ctypes.c_uint32(_IN_OPEN | _IN_ONESHOT)
            if (number := libc.inotify_add_watch(self._descriptor, os.fsencode(path), mask)) >= 0:
                self._watched.setdefault(number, []).append(path)
                self._opened.remove(path)

    def finish(self) -> set[str]:
        """The files that were opened. It may be called again."""
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            with contextlib.suppress(BlockingIOError):
                while events := os.read(descriptor, 4096 * _EVENT.size):
                    for number, mask, _, _ in _EVENT.iter_unpack(events):
                        if mask & _IN_OPEN:
                            self._opened.update(self._watched.get(number, ()))
            # Closing waits for the kernel for some 10 ms, which a load should not.
            threading.Thread(target=os.close, args=(descriptor,), daemon=True).start()
        return self._opened
