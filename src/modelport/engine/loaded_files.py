"""The files that a version was loaded from, so that a later worker loads the same.

Workers use the model's own folder for as long as those files are unchanged. After an edit they get
a restored tree: the same absolute paths below a folder in the cache, with the loaded files as they
were, and a symbolic link for everything else. Files that the model writes are never restored.
"""

import contextlib
import os
import shutil
import stat
import tempfile
import threading
import uuid
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from modelport.core.contract import Launch
from modelport.core.errors import SetupError
from modelport.engine.saved_file import SavedFile
from modelport.formats import model_files, store
from modelport.formats.artifact import Artifact

# Small files are copied. Of larger ones, so many stay open.
_LARGEST_COPY, _ALL_COPIES, _MOST_OPEN = 8 << 20, 32 << 20, 128
_MOST_NOTED = 10_000


class LoadedFiles:
    """`note` is for the event loop. The other methods block, and any thread may call them."""

    def __init__(self, artifact: Artifact) -> None:
        self._artifact = artifact
        self._runs_code = model_files.runs_code(artifact)
        self._lock = threading.Lock()
        self._files: dict[str, SavedFile] = {}
        self._listed: set[str] = set()  # what its folder held at the load
        self._unsaved: list[str] = []
        self._written: set[str] = set()
        self._copies: BinaryIO | None = None  # one file with no name holds them all
        self._open: list[BinaryIO] = []
        self._tree: store.Hold | None = None
        self._closed = False
        self.folders = tuple(model_files.folders(artifact)) if self._runs_code else ()

    def save(self) -> None:
        """Before the first worker starts."""
        paths = model_files.paths(self._artifact)
        with self._lock:
            self._listed = set(paths)
            self._save(paths)

    def note(self, path: str, written: bool) -> None:
        """The model's code has used a file. One that it has read waits for `save_noted`."""
        if written and (path in self._files or len(self._written) < _MOST_NOTED):
            self._written.add(path)
        elif not written and path not in self._files and len(self._files) < 2 * _MOST_NOTED:
            self._unsaved.append(path)

    @property
    def has_unsaved(self) -> bool:
        return bool(self._unsaved)

    def save_noted(self) -> None:
        with self._lock:
            while self._unsaved:
                self._save([self._unsaved.pop(0)])

    def settle(self) -> None:
        """After the first load. Data that changed meanwhile was written by its own native code."""
        self.save_noted()
        if self._runs_code:
            with self._lock:
                self._written.update(path for path in self._edited() if not path.endswith(".py"))

    def obstacle(self) -> str:
        """Why no worker can start any more. It is empty if one can."""
        with self._lock:
            return self._obstacle(self._edited())

    def prepare(self, launch: Launch) -> Launch:
        """The launch for a further worker. Raises SetupError."""
        with self._lock:
            edited = self._edited()
            if obstacle := self._obstacle(edited):
                raise SetupError(obstacle)
            if not edited or self._closed:
                return launch
            top = self._restore(edited)
            extras = {
                key: top + os.path.abspath(value) if key in ("script", "file") and value else value
                for key, value in launch.extras.items()
            }
            path = top + os.path.abspath(launch.path)
            return replace(launch, path=path, extras=extras, restored=top, edited=tuple(edited))

    def verify(self, launch: Launch) -> None:
        """After a further worker has loaded. Raises SetupError if it may have read an edit."""
        with self._lock:
            for path in self._edited():
                if not launch.restored or os.path.islink(launch.restored + path):
                    raise SetupError(f"{os.path.basename(path)} changed while loading")

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._tree is not None:
                self._keep_new_files(str(self._tree.folder))
                self._tree.release()
            for file in filter(None, [self._copies, *self._open]):
                with contextlib.suppress(OSError):
                    file.close()
            self._files.clear()

    def _save(self, paths: Iterable[str]) -> None:
        for path in paths:
            if self._closed or path in self._files or path in self._written:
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
        elif len(self._open) < _MOST_OPEN:
            saved.source = open(saved.path, "rb")  # noqa: SIM115
            self._open.append(saved.source)

    def _edited(self) -> list[str]:
        """A new file counts only where a framework picks what to read from the folder."""
        own = (file for path, file in self._files.items() if path not in self._written)
        edited = [file.path for file in own if not file.is_unchanged()]
        if not self._runs_code and self._artifact.path.is_dir():
            edited += [p for p in model_files.paths(self._artifact) if p not in self._listed]
        return edited

    def _obstacle(self, edited: list[str]) -> str:
        for path in edited:
            is_restored = self._tree is not None and _is_regular(f"{self._tree.folder}{path}")
            if path in self._files and not (is_restored or self._files[path].can_be_restored()):
                return (
                    f"it cannot restart, as {os.path.basename(path)} was overwritten after it was "
                    "loaded; load the model again to serve the files as they are now"
                )
        return ""

    def _restore(self, edited: list[str]) -> str:
        """Make the restored tree, or bring it up to date. Returns its top."""
        self._tree = self._tree or store.entry("own", uuid.uuid4().hex, lambda _: None)
        top, changed = str(self._tree.folder), set(edited)
        files = [file for path, file in self._files.items() if path not in self._written]
        folders = sorted({parent for file in files for parent in Path(file.path).parents})
        for (
            folder
        ) in folders:  # each before its children, so that nothing is written through a link
            if os.path.islink(f"{top}{folder}"):
                os.unlink(f"{top}{folder}")
            os.makedirs(f"{top}{folder}", exist_ok=True)
        for file in files:
            if (file.is_copied or file.path in changed) and not _is_regular(top + file.path):
                draft = f"{top}/.{uuid.uuid4().hex}"
                try:
                    file.restore(draft)
                    os.replace(draft, top + file.path)
                finally:
                    Path(draft).unlink(missing_ok=True)
        for folder in folders:
            with contextlib.suppress(OSError):  # it is gone, or may not be listed
                for entry in map(str, folder.iterdir()):
                    if entry not in changed and not os.path.lexists(top + entry):
                        os.symlink(entry, top + entry)
        return top

    def _keep_new_files(self, top: str) -> None:
        """Move the files that the model has made in the restored tree to its own folder."""
        for folder, _, names in os.walk(top):
            for made in (os.path.join(folder, name) for name in names):
                path = made.removeprefix(top)
                if _is_regular(made) and path not in self._files and not os.path.lexists(path):
                    with contextlib.suppress(OSError):
                        os.makedirs(os.path.dirname(path), exist_ok=True)
                        shutil.move(made, path)


def _is_regular(path: str) -> bool:
    return os.path.isfile(path) and not os.path.islink(path)
