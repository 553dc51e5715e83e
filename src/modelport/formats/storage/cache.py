"""The cache on disk: downloads, unpacked archives, and files that came with a load call.

An entry is the folder `v2/FAMILY/KEY.ID`. It is synced, and then appears whole by a rename. It is
handed out only while it matches its manifest, so what a model writes there reaches no later load.
Whoever uses an entry holds a shared lock on it. When an entry is added, the others of its family
go, unless some process holds them.
"""

import contextlib
import fcntl
import hashlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path

from modelport.core.errors import SetupError
from modelport.formats.storage import durable, manifests

_FORMAT = "v2"
_TEMPORARY = ("own", "uploads")  # the families whose entries go with their last lease


class Lease:
    """A shared lock that keeps a cache entry. A `temporary` entry goes with its last lease."""

    _fd: int | None = None

    def __init__(self, folder: Path, temporary: bool = False, exclusive: bool = False) -> None:
        """With `exclusive`, it raises BlockingIOError if the entry is held already."""
        self.folder = folder
        self._temporary = temporary
        self._fd = os.open(folder, os.O_RDONLY)
        if exclusive:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(self._fd, fcntl.LOCK_SH)
        if not folder.is_dir():  # it was removed while we waited for the lock
            self.release()
            raise FileNotFoundError(folder)

    def copy(self) -> "Lease":
        return Lease(self.folder, self._temporary)

    def release(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None
            if self._temporary:
                _remove_unless_leased(self.folder)

    def __del__(self) -> None:
        """Close a lease that a thread made after its load was cancelled."""
        if self._fd is not None:
            os.close(self._fd)


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def family_path(name: str) -> Path:
    return root() / _FORMAT / name


def family(name: str) -> Path:
    path = family_path(name)
    path.mkdir(parents=True, exist_ok=True)
    return path


def has_code(paths: Iterable[str]) -> bool:
    """Whether these files bring code of the user's, which may write beside them."""
    return any(path.endswith((".py", ".pyc")) for path in paths)


def entries(name: str, key: str = "*") -> list[Path]:
    """A family's entries, changed or not."""
    return [path for path in family_path(name).glob(f"{key}.*/") if path.name[0] != "."]


def find(
    name: str, key: str, private: Callable[[Iterable[str]], bool] = lambda _: False
) -> Lease | None:
    """Return an entry that is unchanged, if there is one. See `entry` for `private`."""
    for folder in entries(name, key):
        with contextlib.suppress(OSError):  # it is in use, or went just now
            lease = Lease(folder, exclusive=private(manifests.read(folder)))
            if not manifests.changed(folder):
                return lease
            lease.release()
    return None


def entry(
    name: str,
    key: str,
    fill: Callable[[Path], object],
    private: Callable[[Iterable[str]], bool] = lambda _: False,
) -> Lease:
    """The entry, which `fill` writes if there is none that is unchanged.

    `private` is given an entry's paths, and says whether its user may write in it. If so, an entry
    that is in use is not handed out again, and another is made.
    """
    temporary = name in _TEMPORARY
    try:
        if not temporary and (existing := find(name, key, private)):
            return existing
        folder = family(name) / f"{key}.{uuid.uuid4().hex[:8]}"
        draft = _draft(folder.parent)
        try:
            fill(draft.folder)
            if not temporary:
                manifests.write(draft.folder)
            lease = Lease(draft.folder.rename(folder), temporary)
            if not temporary:
                durable.sync(folder.parent)
        finally:
            draft.release()
            with contextlib.suppress(OSError):  # unless a failed fill has left it empty
                folder.parent.rmdir()
    except OSError as error:
        raise SetupError(
            f"the cache cannot be written: {error.strerror or error}; MODELPORT_CACHE_DIR moves it"
        ) from None
    for other in folder.parent.iterdir():
        if other.is_dir():
            _remove_unless_leased(other)
    return lease


def working_copy(original: Lease) -> Lease:
    """A private copy of an entry, for a model that may write in it. It releases the `original`."""

    def fill(entry: Path) -> None:
        shutil.copytree(original.folder, entry, symlinks=True, dirs_exist_ok=True)

    name, key = original.folder.parent.name, original.folder.stem
    try:
        return entry(f"copy-{name}", key, fill, private=lambda _: True)
    finally:
        original.release()


def remove_leftovers() -> None:
    """Remove what a process that was killed has left: drafts, and temporary entries."""
    with contextlib.suppress(OSError, SetupError):
        top = root() / _FORMAT
        for pattern in (*(f"{name}/*" for name in _TEMPORARY), "*/.*"):
            for folder in top.glob(pattern):
                if folder.is_dir():
                    _remove_unless_leased(folder)


def _draft(parent: Path) -> Lease:
    while True:
        folder = parent / f".{uuid.uuid4().hex}"
        with contextlib.suppress(FileNotFoundError):  # taken for a leftover before it was held
            folder.mkdir(parents=True)
            return Lease(folder, temporary=True)


def _remove_unless_leased(folder: Path) -> None:
    with contextlib.suppress(OSError):
        fd = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Renamed first, so that what is half removed is never taken for an entry.
            shutil.rmtree(folder.rename(folder.with_name(f".{uuid.uuid4().hex}")))
        finally:
            os.close(fd)


def root() -> Path:
    """A container's home is often read-only, and the temporary folder then has to do."""
    if chosen := os.environ.get("MODELPORT_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    with contextlib.suppress(OSError, RuntimeError):
        default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "modelport"
        default.mkdir(0o700, parents=True, exist_ok=True)
        if os.access(default, os.W_OK):
            return default
    fallback = Path(tempfile.gettempdir()) / f"modelport-{os.getuid()}"
    fallback.mkdir(0o700, exist_ok=True)
    if fallback.lstat().st_uid != os.getuid():
        raise SetupError(f"{fallback} belongs to another user; set MODELPORT_CACHE_DIR")
    return fallback
