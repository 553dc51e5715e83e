"""The cache on disk: downloads, unpacked archives, and files that came with a load call.

An entry is the folder `v1/FAMILY/KEY`. It appears whole, by a rename, and never changes, so a new
version cannot disturb one that is serving. Whoever uses an entry holds a shared lock on it. When an
entry is added, the others of its family go, unless some process holds them.
"""

import contextlib
import fcntl
import hashlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path

from modelport.core.errors import SetupError

_FORMAT = "v1"
_TEMPORARY = ("own", "uploads")  # the families whose entries go with their last hold


class Hold:
    """Keeps an entry from being removed. A `temporary` one goes with its last hold."""

    _fd: int | None = None

    def __init__(self, folder: Path, temporary: bool = False) -> None:
        self.folder = folder
        self._temporary = temporary
        self._fd = os.open(folder, os.O_RDONLY)
        fcntl.flock(self._fd, fcntl.LOCK_SH)
        if not folder.is_dir():  # it was removed while we waited for the lock
            self.release()
            raise FileNotFoundError(folder)

    def copy(self) -> "Hold":
        return Hold(self.folder, self._temporary)

    def release(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None
            if self._temporary:
                _remove_unless_held(self.folder)

    def __del__(self) -> None:
        """For one that a thread made after its load was called off."""
        if self._fd is not None:
            os.close(self._fd)


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def family(name: str) -> Path:
    path = _root() / _FORMAT / name
    path.mkdir(parents=True, exist_ok=True)
    return path


def entry(name: str, key: str, fill: Callable[[Path], None]) -> Hold:
    """The entry, which `fill` writes if it is not there yet."""
    temporary = name in _TEMPORARY
    try:
        folder = family(name) / key
        with contextlib.suppress(FileNotFoundError):
            return Hold(folder, temporary)
        draft = _draft(folder.parent)
        try:
            fill(draft.folder)
            try:
                draft.folder.rename(folder)
            except OSError:
                if not folder.is_dir():  # or else another process was quicker
                    raise
            hold = Hold(folder, temporary)
        finally:
            draft.release()
            with contextlib.suppress(OSError):  # unless a failed fill has left it empty
                folder.parent.rmdir()
    except OSError as error:
        raise SetupError(
            f"the cache cannot be written: {error.strerror}; MODELPORT_CACHE_DIR moves it"
        ) from None
    for other in folder.parent.iterdir():
        if other.is_dir():
            _remove_unless_held(other)
    return hold


def sweep() -> None:
    """Remove what a process that was killed has left: drafts, and temporary entries."""
    with contextlib.suppress(OSError, SetupError):
        top = _root() / _FORMAT
        for pattern in (*(f"{name}/*" for name in _TEMPORARY), "*/.*"):
            for folder in top.glob(pattern):
                if folder.is_dir():
                    _remove_unless_held(folder)


def _draft(parent: Path) -> Hold:
    while True:
        folder = parent / f".{uuid.uuid4().hex}"
        with contextlib.suppress(FileNotFoundError):  # taken for a leftover before it was held
            folder.mkdir(parents=True)
            return Hold(folder, temporary=True)


def _remove_unless_held(folder: Path) -> None:
    with contextlib.suppress(OSError):
        fd = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Renamed first, so that what is half removed is never taken for an entry.
            shutil.rmtree(folder.rename(folder.with_name(f".{uuid.uuid4().hex}")))
        finally:
            os.close(fd)


def _root() -> Path:
    """A container's home is often read-only, and the temporary folder then has to do."""
    if chosen := os.environ.get("MODELPORT_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    with contextlib.suppress(OSError, RuntimeError):
        usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "modelport"
        usual.mkdir(0o700, parents=True, exist_ok=True)
        if os.access(usual, os.W_OK):
            return usual
    spare = Path(tempfile.gettempdir()) / f"modelport-{os.getuid()}"
    spare.mkdir(0o700, exist_ok=True)
    if spare.lstat().st_uid != os.getuid():
        raise SetupError(f"{spare} belongs to another user; set MODELPORT_CACHE_DIR")
    return spare
