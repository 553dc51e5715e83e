"""Write files so that they appear atomically, and survive a power failure."""

import errno
import os
import tempfile
from pathlib import Path


def sync(path: Path | str) -> None:
    """Flush a file's content, or a folder's names, to the disk."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(fd)


def publish(draft: Path, target: Path) -> None:
    """Sync a finished file, rename it to `target`, and sync that name."""
    sync(draft)
    draft.replace(target)
    sync(target.parent)


def write_text(path: Path, text: str, drafts: Path | None = None) -> None:
    """Replace a file with one that only its owner can read. Its draft lies in `drafts`."""
    fd, draft = tempfile.mkstemp(dir=drafts or path.parent, prefix=".")
    try:
        with open(fd, "w") as file:
            file.write(text)
        publish(Path(draft), path)
    finally:
        Path(draft).unlink(missing_ok=True)
