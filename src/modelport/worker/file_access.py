"""Report which files a model's code reads and writes, and have it read edited ones as they were.

Every path stays the same, so whatever the model writes goes to its own folder. See
`engine.workers.loaded_files`.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib.util
import io
import os
import sys
import tokenize
from collections import deque
from collections.abc import Collection, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType
from typing import Any, Callable, Optional

from modelport.core.runtime import FileUse, LaunchConfig
from modelport.ipc.frames import Tag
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
_MAX_REMEMBERED = 4096
CopyOf = Callable[[Any], Optional[str]]  # the copy to read in the place of a file, if there is one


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
                self._on_event(event, arguments)

        if launch.folders:
            sys.addaudithook(hook)
        if launch.restored:
            _redirect_reads(launch.restored, self._copy_of)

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
            for value in (*arguments, *named.values()):
                if isinstance(value, (str, os.PathLike)) and (path := self._in_a_folder(value)):
                    self._note(path, FileUse.WRITE)
            return function(*arguments, **named)

        return save

    def _copy_of(self, argument: Any) -> str | None:
        """What to read in the place of a file. After the load, data is read as it is."""
        path = self._in_a_folder(argument)
        if path not in self._restored or (path, FileUse.WRITE) in self._seen:
            return None
        if not (self._loading or path.endswith(".py")):
            return None
        self._note(path, FileUse.RESTORED)
        return self._restored[path]

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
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
            if len(self._seen) >= _MAX_REMEMBERED:
                self._seen.clear()
            self._seen.add((path, use))
            self._unsent.append((path, int(use)))
        self._send()

    def _send(self) -> None:
        """Send what is noted, but never wait: a finalizer may touch a file inside the channel."""
        while self._unsent and not (self._channel.is_busy or self._channel.forked):
            with contextlib.suppress(IndexError):  # another thread has taken it
                self._channel.send(Tag.FILE, self._unsent.popleft())

    def _in_a_folder(self, argument: Any) -> str:
        try:
            path = os.path.abspath(os.fsdecode(argument))
        except (TypeError, OSError):  # a descriptor, or a working folder that is gone
            return ""
        for name, folder in self._folders.items():
            if path.startswith(name) and "/__pycache__/" not in path:
                return folder + path[len(name) :]
        return ""


def _redirect_reads(paths: Collection[str], copy_of: CopyOf) -> None:
    """Redirect `open` and imports, for the rest of this process's life."""
    real_open, real_get_data = io.open, SourceFileLoader.get_data
    real_get_code = SourceFileLoader.get_code

    def restoring_open(file: Any, mode: str = "r", *more: Any, **named: Any) -> Any:
        copy = copy_of(file) if set(mode).isdisjoint("wax+") else None
        return real_open(copy or file, mode, *more, **named)

    def get_data(loader: SourceFileLoader, path: str) -> bytes:
        return real_get_data(loader, copy_of(path) or path)

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        """Cached bytecode belongs to the edited source, and is neither read nor written."""
        if copy_of(loader.path) is None:
            return real_get_code(loader, name)
        return compile(loader.get_data(loader.path), loader.path, "exec", dont_inherit=True)

    for owner, name, replacement in (
        (builtins, "open", restoring_open),
        (io, "open", restoring_open),
        (tokenize, "_builtin_open", restoring_open),  # for tracebacks and `inspect.getsource`
        (SourceFileLoader, "get_data", get_data),
        (SourceFileLoader, "get_code", get_code),
    ):
        setattr(owner, name, replacement)
    sys.meta_path.append(_DeletedModules(paths, copy_of))


class _DeletedModules:
    """The import system's last finder, for modules that only their copies are left of."""

    def __init__(self, paths: Collection[str], copy_of: CopyOf) -> None:
        self._paths = paths
        self._copy_of = copy_of

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        for folder in sys.path if path is None else path:
            stem = os.path.join(folder, name.rpartition(".")[2])
            for source in (os.path.join(stem, "__init__.py"), f"{stem}.py"):
                if self._copy_of(source):
                    return importlib.util.spec_from_file_location(name, source)
            if any(path.startswith(stem + os.sep) for path in self._paths):
                package = ModuleSpec(name, None, is_package=True)  # it had no `__init__.py`
                package.submodule_search_locations = [stem]
                return package
        return None
