"""A cache entry's manifest: the checksum of each file, by which a change to it is found.

A file is read again only if its inode, size or times differ from the recorded ones. Those include
the change time, which no program can set, so a write in place is found too.
"""

import contextlib
import hashlib
import json
import os
import stat
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from modelport.formats.storage import durable

NAME = ".manifest.json"
_SYNCS_AT_ONCE = 16  # which the file system then commits together


class Record(NamedTuple):
    """What a manifest says of one file, link or folder."""

    size: int
    content: str  # a file's mode and checksum, a link's target, or `/` for a folder
    status: str


def status_of(status: os.stat_result) -> str:
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def checksum(path: Path | str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def walk(folder: Path, under: str = "") -> Iterator[tuple[str, os.stat_result]]:
    """Everything in a folder by its relative path, but for Python's bytecode."""
    with os.scandir(folder / under) as listed:
        children = list(listed)
    for child in children:
        path = f"{under}/{child.name}" if under else child.name
        if child.name != "__pycache__" and not path.startswith(NAME):
            yield path, child.stat(follow_symlinks=False)
            if child.is_dir(follow_symlinks=False):
                yield from walk(folder, path)


def write(folder: Path) -> None:
    """Record all that is in a new entry, and sync it. Raises OSError."""
    statuses = dict(walk(folder))
    with ThreadPoolExecutor(_SYNCS_AT_ONCE) as pool:
        paths = [folder / path for path, each in statuses.items() if not stat.S_ISLNK(each.st_mode)]
        paths += folder.rglob("__pycache__/*")  # which pip writes, and `walk` leaves out
        synced = pool.map(durable.sync, paths)
        records = {path: _record(folder / path, status) for path, status in statuses.items()}
        (folder / NAME).write_text(json.dumps(records))
        list(pool.map(durable.sync, (folder / NAME, folder)))
        list(synced)


def read(folder: Path) -> dict[str, Record]:
    """Return an entry's manifest, which is empty if it is missing or damaged."""
    try:
        return {path: Record(*row) for path, row in json.loads((folder / NAME).read_text()).items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def changed(folder: Path, under: str = "") -> set[str]:
    """The paths that were added, removed or edited since the entry was made."""
    records, edited, outdated = read(folder), set(), False
    missing = {path for path in records if not under or path.startswith(f"{under}/")}
    try:
        for path, status in walk(folder, under):
            missing.discard(path)
            if (known := records.get(path)) is None:
                edited.add(path)
            elif known.status != _status(status):
                record = _record(folder / path, status)
                if record.content == known.content:
                    records[path], outdated = record, True
                else:
                    edited.add(path)
    except OSError:
        return {under, *records}
    if outdated and not (edited or missing):  # as in a cache that was copied
        with contextlib.suppress(OSError):  # it then is read again next time
            draft = folder / f"{NAME}.{uuid.uuid4().hex}"
            draft.write_text(json.dumps(records))
            durable.publish(draft, folder / NAME)
    return edited | missing if records else {under}


def _status(status: os.stat_result) -> str:
    return "/" if stat.S_ISDIR(status.st_mode) else status_of(status)


def _record(path: Path, status: os.stat_result) -> Record:
    if stat.S_ISREG(status.st_mode):
        content = f"{status.st_mode & 0o500:o}:{checksum(path)}"
        return Record(status.st_size, content, _status(status))
    target = f"->{os.readlink(path)}" if stat.S_ISLNK(status.st_mode) else "/"
    return Record(0, target, _status(status))
