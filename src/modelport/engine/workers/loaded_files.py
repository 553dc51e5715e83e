"""The files that a version was loaded from, so that a later worker loads the same or nothing.

While they are unchanged, nothing is done. After an edit, a model with no code of its own is opened
from a restored copy of its files. Users' code stays in its own folder, where it may write: its
worker reads the edited files from restored copies (`worker.file_access`), and is rejected if it
opens one of the real ones after all, as native code would. What a model writes is never restored.
"""

import contextlib
import logging
import os
import stat
import tempfile
import threading
import time
import uuid
import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO

from modelport.core.errors import SetupError, clip, listing
from modelport.core.runtime import FileUse, LaunchConfig
from modelport.engine.workers.saved_file import SavedFile
from modelport.formats import model_files
from modelport.formats.artifact import Artifact
from modelport.formats.storage import cache
from modelport.system.inotify import OpenWatch

log = logging.getLogger(__name__)

# Small files are copied. Of larger ones, so many stay open.
_LARGEST_COPY, _ALL_COPIES, _MAX_OPEN = 8 << 20, 32 << 20, 128
_MAX_RECORDED = 10_000

_ALL: "weakref.WeakSet[LoadedFiles]" = weakref.WeakSet()  # of the versions that run users' code
_ALL_LOCK = threading.Lock()


@dataclass
class Restart:
    """The start of one later worker: its launch, and the files that it uses while it loads."""

    launch: LaunchConfig
    watch: OpenWatch = field(default_factory=lambda: OpenWatch(()))
    uses: set[tuple[str, int]] = field(default_factory=set)
    is_loading: bool = True


class LoadedFiles:
    """`note` is for the event loop. The other methods block, and any thread may call them."""

    def __init__(self, artifact: Artifact) -> None:
        self._artifact = artifact
        self._lock = threading.Lock()
        self._files: dict[str, SavedFile] = {}
        self._loaded_at = 0  # by the wall clock, once the first workers have loaded
        self._unsaved: list[str] = []
        self._read: set[str] = set()  # by the model's Python code
        self._written: set[str] = set()
        self._first_watch = OpenWatch(())  # for the weights that native code opens
        self._runs_programs = False
        self._refusals = Counter[tuple[str, int]]()  # by a file and the time of its change
        self._copies: BinaryIO | None = None  # one file with no name holds them all
        self._open: list[BinaryIO] = []
        self._restored: cache.Lease | None = None
        self._closed = False
        # Those in which the use of files is followed. There are none without users' code.
        self.folders = tuple(model_files.folders(artifact) * model_files.runs_code(artifact))
        if self.folders:
            with _ALL_LOCK:
                _ALL.add(self)

    def save(self) -> None:
        """Before the first worker starts."""
        paths = model_files.paths(self._artifact)
        with self._lock:
            self._save(paths)
            if self.folders and not self._closed:
                self._first_watch = OpenWatch([*filter(model_files.may_be_weights, self._files)])

    def note(self, path: str, use: int) -> None:
        """The model's code has used a file. One that it has read waits for `save_noted`."""
        self._runs_programs |= use == FileUse.PROGRAM
        if use == FileUse.WRITE and (path in self._files or len(self._written) < _MAX_RECORDED):
            self._written.add(path)
        elif use == FileUse.READ and path not in self._read and len(self._read) < _MAX_RECORDED:
            self._read.add(path)
            self._unsaved += [] if path in self._files else [path]

    @property
    def has_unsaved(self) -> bool:
        return bool(self._unsaved)

    def save_noted(self) -> None:
        with self._lock:
            while self._unsaved:
                self._save([self._unsaved.pop(0)])

    def settle(self) -> None:
        """After the first load of users' code. Data that changed meanwhile is its own output."""
        self.save_noted()
        with self._lock:
            self._first_watch.finish()
            self._written.update(path for path in self._edited() if not path.endswith(".py"))
            self._loaded_at = time.time_ns()

    def obstacle(self) -> str:
        """Why a further worker is not expected to start. It is empty if one is."""
        with self._lock:
            native = self._first_watch.finish() - self._read
            edited = self._edited()
            lost = [path for path in edited if path in native] or self._lost(edited)
            return str(_refusal(lost[0])) if lost else ""

    def prepare(self, launch: LaunchConfig) -> Restart:
        """Raises SetupError or OSError. Whoever gets the result calls `verify`."""
        with self._lock:
            edited = self._edited()
            twice = [p for (p, at), n in self._refusals.items() if n > 1 and at == _changed_at(p)]
            if lost := self._lost(edited) or twice:
                raise _refusal(lost[0])
            if self._closed:
                return Restart(launch)
            if not self.folders:
                return Restart(self._in_a_copy(launch, edited))
            wanted = (path for path in edited if path in self._read or path.endswith(".py"))
            copies = {path: self._restore(path) for path in wanted if self._is_kept(path)}
            self._report([path for path in copies if path in self._read])
            weights = model_files.weights_in(self._artifact)
            suspects = {*edited, *filter(self._is_new, weights)} - self._of_other_models(edited)
            watch = OpenWatch([*filter(os.path.exists, suspects)])
            return Restart(replace(launch, restored=copies), watch)

    def verify(self, restart: Restart, has_loaded: bool) -> None:
        """After a further worker's load. Raises SetupError if it may have seen an edit."""
        opened = restart.watch.finish() | {p for p, use in restart.uses if use == FileUse.READ}
        with self._lock:
            edited = self._edited()
            if not self.folders:
                top = str(self._restored.folder) if self._restored else ""
                copied = bool(top) and restart.launch.path.startswith(top)
                if seen := [path for path in edited if not copied or os.path.islink(top + path)]:
                    raise SetupError(f"{os.path.basename(seen[0])} changed while loading")
                return
            seen = [path for path in opened if path in edited or self._is_new(path)]
            if has_loaded:  # code may do without a missing file, and give other results
                used = self._first_watch.finish() | {p for p in self._read if p[-3:] != ".py"}
                gone = (path for path in edited if path in used and not os.path.exists(path))
                seen += [path for path in gone if (path, FileUse.RESTORED) not in restart.uses]
            if seen:  # another process may have opened it, so only a second time is final
                self._refusals[seen[0], _changed_at(seen[0])] += 1
                raise _refusal(seen[0])

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._first_watch.finish()
            if self._restored is not None:
                self._restored.release()
            for file in filter(None, [self._copies, *self._open]):
                with contextlib.suppress(OSError):
                    file.close()
            self._files.clear()

    def _save(self, paths: Iterable[str]) -> None:
        for path in paths:
            if self._closed or path in self._files or path in self._written or self._is_new(path):
                continue
            with contextlib.suppress(OSError, ValueError):  # it is gone, or cannot be read or kept
                if stat.S_ISREG((status := os.stat(path)).st_mode):
                    self._files[path] = saved = SavedFile(path, status)
                    self._keep_content(saved)

    def _keep_content(self, saved: SavedFile) -> None:
        size, copied = saved.status.st_size, self._copies.tell() if self._copies else 0
        if size <= _LARGEST_COPY and copied + size <= _ALL_COPIES:
            self._copies = copies = self._copies or tempfile.TemporaryFile()  # noqa: SIM115
            copies.write(Path(saved.path).read_bytes())
            copies.flush()
            if copies.tell() == copied + size:
                saved.source, saved.offset, saved.is_copied = copies, copied, True
        elif len(self._open) < _MAX_OPEN:
            saved.source = open(saved.path, "rb")  # noqa: SIM115
            self._open.append(saved.source)

    def _edited(self) -> list[str]:
        inputs = (file for path, file in self._files.items() if path not in self._written)
        return [file.path for file in inputs if not file.is_unchanged()]

    def _is_new(self, path: str) -> bool:
        """Whether a file that is not saved has appeared or been edited since the load."""
        is_known = path in self._files or path in self._written
        return not is_known and 0 < self._loaded_at < _changed_at(path)

    def _of_other_models(self, paths: list[str]) -> set[str]:
        """The code that only other models have read. A watch would take their opens for ours."""
        with _ALL_LOCK:
            others = [each for each in _ALL if each._artifact.name != self._artifact.name]
        unread = (path for path in paths if path.endswith(".py") and path not in self._read)
        return {path for path in unread if any(path in other._read for other in others)}

    def _is_kept(self, path: str) -> bool:
        """Whether to restore a file. Not data, if a program that the model runs may write it."""
        if self._runs_programs and not path.endswith(".py"):
            return False
        is_restored = self._restored is not None and _is_regular(f"{self._restored.folder}{path}")
        return is_restored or self._files[path].can_be_restored()

    def _lost(self, edited: list[str]) -> list[str]:
        """Those of the edited files that the model needs, and that cannot be restored."""
        return [p for p in edited if (p in self._read or not self.folders) and not self._is_kept(p)]

    def _in_a_copy(self, launch: LaunchConfig, edited: list[str]) -> LaunchConfig:
        """A framework picks what to read from a folder, so there a new file is an edit too."""
        listed = model_files.paths(self._artifact) if self._artifact.path.is_dir() else ()
        added = [path for path in listed if path not in self._files and os.path.isfile(path)]
        if not (edited or added):
            return launch
        self._report(edited + added)
        for path, file in self._files.items():
            if file.is_copied or path in edited:
                self._restore(path)
            elif not os.path.lexists(channel := self._place_for(path)):
                os.symlink(path, channel)
        return replace(launch, path=self._place_for(os.path.abspath(launch.path)))

    def _restore(self, path: str) -> str:
        """Returns the path of its copy."""
        if not _is_regular(copy := self._place_for(path)):
            draft = f"{copy}.{uuid.uuid4().hex}"
            try:
                self._files[path].restore(draft)
                os.replace(draft, copy)
            finally:
                Path(draft).unlink(missing_ok=True)
        return copy

    def _place_for(self, path: str) -> str:
        """The same absolute path, below a folder in the cache."""
        self._restored = self._restored or cache.entry("own", uuid.uuid4().hex, lambda _: None)
        os.makedirs(os.path.dirname(target := f"{self._restored.folder}{path}"), exist_ok=True)
        return target

    def _report(self, paths: list[str]) -> None:
        if paths:
            names = clip(listing(map(os.path.basename, paths)), 300)
            message = (
                "Model `%s`: %s changed after it was loaded; its new worker gets what was loaded"
            )
            log.warning(message, self._artifact.name, names)


def _refusal(path: str) -> SetupError:
    return SetupError(
        f"it cannot restart, as {os.path.basename(path)} has changed since it was loaded; "
        "load the model again to serve the files as they are now"
    )


def _changed_at(path: str) -> int:
    """0 for a file that is not there."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return 0
    return status.st_ctime_ns if stat.S_ISREG(status.st_mode) else 0


def _is_regular(path: str) -> bool:
    return os.path.isfile(path) and not os.path.islink(path)
