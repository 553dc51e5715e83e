"""Tell the server which files a model's code reads and writes. See `engine.loaded_files`."""

from __future__ import annotations

import contextlib
import os
import sys
from collections import deque
from typing import Any

from modelport.core.contract import Launch
from modelport.core.errors import SetupError
from modelport.core.frames import Tag
from modelport.worker.channel import Channel

# By Python's audit events: how many of the first arguments are paths.
_PATHS = {"open": 1, "os.rename": 2, "os.remove": 1, "os.truncate": 1, "sqlite3.connect": 1}
_MOST_REMEMBERED = 4096


class FileAccess:
    """An audit hook. Reads count while the model loads, and imports and writes at any time."""

    def __init__(self, channel: Channel, launch: Launch) -> None:
        self.loading = True
        self._channel = channel
        self._edited = frozenset(launch.edited)
        # Each folder by the names that the model may know it by.
        self._folders = {
            os.path.join(name, ""): os.path.join(folder, "")
            for folder in launch.folders
            for name in (folder, os.path.realpath(folder))
        }
        self._seen: set[tuple[str, bool]] = set()
        self._unsent: deque[tuple[str, bool]] = deque()
        if launch.restored:
            with contextlib.suppress(OSError):  # for the paths that it gives relative to here
                os.chdir(launch.restored + os.getcwd())

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in _PATHS:
                self._note(event, arguments)

        if launch.folders:
            sys.addaudithook(hook)

    def send(self) -> None:
        """It never waits: a finalizer may touch a file while its thread is inside the channel."""
        while self._unsent and not (self._channel.is_busy or self._channel.forked):
            with contextlib.suppress(IndexError):  # another thread has taken it
                self._channel.send(Tag.FILE, self._unsent.popleft())

    def _note(self, event: str, arguments: tuple[Any, ...]) -> None:
        written = event != "open" or bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
        for given in arguments[: _PATHS[event]]:
            path = self._in_a_folder(given)
            if not path or not (written or self.loading or path.endswith(".py")):
                continue
            if path in self._edited and not written:
                name = os.path.basename(path)
                raise SetupError(f"it reads {name} by a fixed path, and that file has been edited")
            if (path, written) not in self._seen:
                if len(self._seen) >= _MOST_REMEMBERED:
                    self._seen.clear()
                self._seen.add((path, written))
                self._unsent.append((path, written))
                self.send()

    def _in_a_folder(self, given: Any) -> str:
        try:
            path = os.path.abspath(os.fsdecode(given))
        except (TypeError, OSError):  # a descriptor, or a working folder that is gone
            return ""
        for name, folder in self._folders.items():
            if path.startswith(name):
                return folder + path[len(name) :]
        return ""
