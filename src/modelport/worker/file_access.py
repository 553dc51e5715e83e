"""Tell the server which files a model's code reads and writes.

See `engine.workers.loaded_files`.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections import deque
from typing import Any, Callable

from modelport.core.runtime import FileUse, LaunchConfig
from modelport.ipc.frames import Tag
from modelport.worker import restored_files
from modelport.worker.channel import Channel

# By Python's audit events: how many of the first arguments are paths.
_PATHS = {"open": 1, "os.rename": 2, "os.remove": 1, "os.truncate": 1, "sqlite3.connect": 1}
_PROGRAMS = ("subprocess.Popen", "os.system", "os.posix_spawn")
_EVENTS = frozenset((*_PATHS, *_PROGRAMS))
# Functions that write a file in native code, with no audit event.
_SAVERS = {
    "torch.serialization": "_open_zipfile_writer",  # of torch.save
    "safetensors.torch": "serialize_file",
    "safetensors.numpy": "serialize_file",
    "xgboost": "Booster.save_model",
    "lightgbm": "Booster.save_model",
    "faiss": "write_index",
}
_MOST_REMEMBERED = 4096


class FileAccess:
    """An audit hook. Reads count while the model loads, and imports and writes at any time."""

    def __init__(self, channel: Channel, launch: LaunchConfig) -> None:
        self._loading = True
        self._channel = channel
        self._restored = launch.restored
        # Each folder by the names that the model may know it by.
        self._folders = {
            os.path.join(name, ""): os.path.join(folder, "")
            for folder in launch.folders
            for name in (folder, os.path.realpath(folder))
        }
        self._seen: set[tuple[str, int]] = set()
        self._unsent: deque[tuple[str, int]] = deque()

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in _EVENTS:
                self._hear(event, arguments)

        if launch.folders:
            sys.addaudithook(hook)
        if launch.restored:
            restored_files.install(launch.restored, self._copy_of)

    def end_of_load(self) -> None:
        self._loading = False
        self._send()
        for module, name in _SAVERS.items() if self._folders else ():
            *owners, function = name.split(".")
            with contextlib.suppress(KeyError, AttributeError):  # the model does not use it
                owner = functools.reduce(getattr, owners, sys.modules[module])
                setattr(owner, function, self._noting_writes(getattr(owner, function)))

    def _noting_writes(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def save(*arguments: Any, **named: Any) -> Any:
            for given in (*arguments, *named.values()):
                if isinstance(given, (str, os.PathLike)) and (path := self._in_a_folder(given)):
                    self._note(path, FileUse.WRITE)
            return function(*arguments, **named)

        return save

    def _copy_of(self, given: Any) -> str | None:
        """What to read in the place of a file. After the load, data is read as it is."""
        path = self._in_a_folder(given)
        if path not in self._restored or (path, FileUse.WRITE) in self._seen:
            return None
        if not (self._loading or path.endswith(".py")):
            return None
        self._note(path, FileUse.RESTORED)
        return self._restored[path]

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _PROGRAMS:
            if not self._loading:
                self._note("", FileUse.PROGRAM)
            return
        writes = event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR)
        for path in filter(None, map(self._in_a_folder, arguments[: _PATHS[event]])):
            if writes:
                self._note(path, FileUse.WRITE)
            elif self._loading or path.endswith(".py"):
                self._note(path, FileUse.READ)

    def _note(self, path: str, use: FileUse) -> None:
        if (path, use) not in self._seen:
            if len(self._seen) >= _MOST_REMEMBERED:
                self._seen.clear()
            self._seen.add((path, use))
            self._unsent.append((path, int(use)))
        self._send()

    def _send(self) -> None:
        """It never waits: a finalizer may touch a file while its thread is inside the channel."""
        while self._unsent and not (self._channel.is_busy or self._channel.forked):
            with contextlib.suppress(IndexError):  # another thread has taken it
                self._channel.send(Tag.FILE, self._unsent.popleft())

    def _in_a_folder(self, given: Any) -> str:
        try:
            path = os.path.abspath(os.fsdecode(given))
        except (TypeError, OSError):  # a descriptor, or a working folder that is gone
            return ""
        for name, folder in self._folders.items():
            if path.startswith(name) and "/__pycache__/" not in path:
                return folder + path[len(name) :]
        return ""
