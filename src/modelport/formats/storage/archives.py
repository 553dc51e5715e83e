"""Unpack an archive into the cache, unless it reaches outside its folder or is too large."""

import contextlib
import errno
import os
import shutil
import stat
import sys
import time
import uuid
import zlib
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from modelport.core.errors import SetupError, clip
from modelport.formats.storage import cache, manifests

_SUFFIXES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar", ".zip")
_ZIPPED = (".zip", ".mar", ".model", ".war")
# Weights hardly compress, and code and pickled trees about tenfold.
_MAX_GROWTH, _ALWAYS_ALLOWED = 100, 1 << 30
_CLOCK_STEP = 2 * 10**9  # nanoseconds; the coarsest that a file system has
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO)


class ArchiveLimit(NamedTuple):
    """The most that one archive may unpack to, in bytes and in members."""

    size: int | None = None  # None for a multiple of the archive's own
    entries: int = 1_000_000


def stem(path: Path) -> str | None:
    """The name without its suffix, if that is an archive's."""
    name = path.name
    return next((name[: -len(s)] for s in _SUFFIXES if name.lower().endswith(s)), None)


def unpacked(
    path: Path,
    identity: str,
    limit: ArchiveLimit,
    *,
    private: bool = False,
    environment: bool = False,
) -> cache.Lease:
    """Return a cache entry with the archive's contents, in one folder that is named after it.

    A newer archive of the same `identity` replaces the older one. The entry is the caller's alone
    if it has code, or with `private`. An `environment` is shared, and its symbolic links may point
    anywhere, as a virtual environment's `python` does.
    """
    began, before = time.time_ns(), _status(path)
    name, key = _family(identity), content_key(path, identity)

    def fill(entry: Path) -> None:
        _fill(path, limit, environment, entry)
        after = _status(path)
        if manifests.status_of(after) != manifests.status_of(before) and key != _key(path):
            raise SetupError(f"{path.name} changed while it was being unpacked")

    lease = cache.entry(
        name, key, fill, lambda paths: not environment and (private or cache.has_code(paths))
    )
    _remember(lease.folder.parent, before, began, key)
    return lease


def content_key(path: Path, identity: str) -> str:
    """A digest of the archive's name and content. It is read only if its status has changed."""
    began, status = time.time_ns(), _status(path)
    family = cache.family_path(_family(identity))
    with contextlib.suppress(OSError, ValueError):
        known, key = (family / "checksum").read_text().split()
        if known == manifests.status_of(status) and cache.entries(family.name, key):
            return key
    key = _key(path)
    _remember(family, status, began, key)
    return key


def _family(identity: str) -> str:
    return f"unpacked-{cache.digest(identity)}"


def _key(path: Path) -> str:
    try:
        return cache.digest((path.name, manifests.checksum(path)))
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}") from None


def _remember(family: Path, status: os.stat_result, began: int, key: str) -> None:
    """Save the archive's key, unless a further write might still leave its times as they are."""
    if status.st_ctime_ns < began - _CLOCK_STEP:
        with contextlib.suppress(OSError):  # it only saves time
            (family / "checksum").write_text(f"{manifests.status_of(status)} {key}")


def private_copy(path: Path, limit: ArchiveLimit) -> cache.Lease:
    """Copy a folder or unpack an archive, for a model to write in. It goes with its last lease."""

    def copy(entry: Path) -> None:
        shutil.copytree(path, entry / path.name, symlinks=True)

    fill = copy if path.is_dir() else partial(_fill, path, limit, False)
    return cache.entry("own", uuid.uuid4().hex, fill)


def unpack_into(path: Path, folder: Path) -> None:
    """Unpack an archive beside what a folder holds already. Only the disk limits its size."""
    _status(path)
    _extract(path, _Target(folder, sys.maxsize, sys.maxsize, links_out=False))


def contents(entry: cache.Lease) -> Path:
    """The one folder in what `unpacked` returned."""
    return next(filter(Path.is_dir, entry.folder.iterdir()))


def _status(path: Path) -> os.stat_result:
    try:
        return path.stat()
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}") from None


def _fill(path: Path, limit: ArchiveLimit, links_out: bool, entry: Path) -> None:
    size = limit.size or max(_ALWAYS_ALLOWED, _MAX_GROWTH * _status(path).st_size)
    _extract(path, _Target(entry / (stem(path) or path.stem), size, limit.entries, links_out))


class _UnsafeError(Exception):
    """An archive is unsafe or too large to unpack."""


class _Target:
    """The folder that is being filled. Links are made last, so nothing is written through one."""

    def __init__(self, folder: Path, limit: int, entries: int, links_out: bool) -> None:
        self.folder = folder
        self._limit, self._entries = limit, entries
        self._links_out = links_out
        self.links: dict[str, str] = {}
        self._members = self._bytes = 0
        folder.mkdir(exist_ok=True)
        self._free = shutil.disk_usage(folder).free

    def admit(self, name: str, size: int) -> bool:
        """Whether to write the member. What macOS adds to an archive is left out."""
        parts = self.inside(name)
        self._members += 1
        self._bytes += size
        if self._members > self._entries:
            raise _UnsafeError(f"it has over {self._entries} members; raise --max-archive-entries")
        if self._bytes > self._limit:
            raise _UnsafeError(f"it expands past {self._limit} bytes; raise --max-archive-size")
        if self._bytes > self._free:
            raise _UnsafeError(
                f"it expands past the {self._free} bytes that are free; "
                "MODELPORT_CACHE_DIR moves the cache"
            )
        return bool(parts) and not any(p.startswith("._") or p == "__MACOSX" for p in parts)

    @staticmethod
    def inside(name: str) -> tuple[str, ...]:
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts:
            raise _UnsafeError(f"`{clip(name)}` would be outside the destination")
        return path.parts

    def make_links(self) -> None:
        top = os.path.realpath(self.folder)
        for name, target in self.links.items():
            path = Path(top, name)
            if os.path.lexists(path) or os.path.realpath(path.parent) != str(path.parent):
                raise _UnsafeError(f"`{clip(name)}` is a link, and other members go through it")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(target)
        for name, target in () if self._links_out else self.links.items():
            resolved = Path(os.path.realpath(Path(top, name)))
            if os.path.isabs(target) or not resolved.is_relative_to(top):
                raise _UnsafeError(
                    f"`{clip(name)}` links to `{clip(target)}`, outside the destination"
                )


def _extract(path: Path, target: _Target) -> None:
    import lzma
    import tarfile
    import zipfile

    broken = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError)
    odd = (KeyError, RuntimeError, ValueError, OverflowError)
    try:
        (_unzip if path.suffix.lower() in _ZIPPED else _untar)(path, target)
        target.make_links()
    except (_UnsafeError, OSError, *broken, *odd) as error:
        if getattr(error, "errno", None) in _DISK_ERRORS:
            raise
        reason = (getattr(error, "strerror", None) or str(error)).partition("\n")[0].rstrip(":")
        raise SetupError(f"{path.name} cannot be unpacked: {reason}") from None


def _unzip(path: Path, target: _Target) -> None:
    import zipfile

    with zipfile.ZipFile(path) as zipped:
        for member in [m for m in zipped.infolist() if target.admit(m.filename, m.file_size)]:
            mode = member.external_attr >> 16
            if stat.S_ISLNK(mode):
                target.links[member.filename] = os.fsdecode(zipped.read(member))
                continue
            made = Path(zipped.extract(member, target.folder))
            if mode & 0o100:
                made.chmod(0o755)


def _untar(path: Path, target: _Target) -> None:
    import tarfile

    if not hasattr(tarfile, "data_filter"):
        raise _UnsafeError("doing that safely needs Python 3.11.4 or later")
    with tarfile.open(path) as tarred:
        for member in tarred:
            if not target.admit(member.name, member.size):
                continue
            if member.issym():
                target.links[member.name] = member.linkname
                continue
            linked = member.islnk() and target.folder.joinpath(*target.inside(member.linkname))
            if linked and not linked.is_file():
                raise _UnsafeError(f"`{clip(member.name)}` is a hard link to no earlier file")
            tarred.extract(member, target.folder, filter="data")
        assert tarred.fileobj
        tarred.fileobj.read(1 << 20)  # the checksum is tested only at the very end
