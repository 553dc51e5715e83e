"""One file as it was when its model loaded."""

import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

_CHUNK = 1 << 20


@dataclass
class SavedFile:
    """Its content is in a copy, or in the original inode, which stays open, or nowhere."""

    path: str
    status: os.stat_result
    source: BinaryIO | None = None
    offset: int = 0  # of its content in `source`
    is_copied: bool = False
    _compared: tuple[tuple[int, ...], bool] = (), False  # the last status that was, and the result

    def is_unchanged(self) -> bool:
        """Whether its path still has this content."""
        try:
            now = os.stat(self.path)
            if self.is_copied and _stamp(now) != _stamp(self.status):
                return now.st_size == self.status.st_size and self._has_same_content(_stamp(now))
        except OSError:
            return False
        return os.path.samestat(now, self.status) and not self._is_overwritten(now, in_place=True)

    def can_be_restored(self) -> bool:
        """After a rename or a deletion it can, and after a write only from a copy."""
        if self.is_copied or self.source is None:
            return self.is_copied
        now = os.fstat(self.source.fileno())
        try:
            in_place = os.path.samestat(os.stat(self.path), now)
        except OSError:
            in_place = False
        return not self._is_overwritten(now, in_place)

    def restore(self, target: str) -> None:
        """Write it to a new file."""
        with open(target, "xb") as file:
            file.writelines(self._chunks())
        os.chmod(target, stat.S_IMODE(self.status.st_mode))

    def _has_same_content(self, stamp: tuple[int, ...]) -> bool:
        """The file is opened only once for each change, since an `OpenWatch` may be on it."""
        if self._compared[0] != stamp:
            with open(self.path, "rb") as file:
                self._compared = stamp, file.read() == b"".join(self._chunks())
        return self._compared[1]

    def _is_overwritten(self, now: os.stat_result, in_place: bool) -> bool:
        """`cp -p` keeps the time of modification, so the inode's time of change counts too.

        It does not where a rename, a link or a new owner or mode accounts for it.
        """
        was = self.status
        if (now.st_size, now.st_mtime_ns) != (was.st_size, was.st_mtime_ns):
            return True
        unexplained = in_place and _attributes(now) == _attributes(was)
        return unexplained and now.st_ctime_ns != was.st_ctime_ns

    def _chunks(self) -> Iterator[bytes]:
        assert self.source is not None
        size = self.status.st_size
        for start in range(0, size, _CHUNK):
            yield os.pread(self.source.fileno(), min(_CHUNK, size - start), self.offset + start)


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _attributes(status: os.stat_result) -> tuple[int, ...]:
    return status.st_nlink, status.st_mode, status.st_uid, status.st_gid
