"""Pack what a job's hosts have left into one archive."""

import logging
import os
import tarfile
import tempfile
from pathlib import Path

log = logging.getLogger(__name__)


def pack(folders: list[Path], target: Path) -> None:
    """It appears whole. Of two files with one name, the first folder's counts. Raises OSError."""
    number, draft = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}-")
    packed: set[str] = set()
    twice: list[str] = []

    def once(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        if member.name in packed and not member.isdir():
            twice.append(member.name)
            return None
        packed.add(member.name)
        return member

    try:
        with open(number, "wb") as file:
            # Weights hardly compress. A link is followed, since its target would not travel.
            with tarfile.open(target, "w:gz", file, compresslevel=1, dereference=True) as archive:
                for path in [path for folder in folders for path in sorted(folder.glob("*"))]:
                    archive.add(path, path.name, filter=once)
            file.flush()
            os.fsync(number)
        os.umask(mask := os.umask(0o022))
        os.chmod(draft, 0o666 & ~mask)
        os.replace(draft, target)
    except BaseException:
        os.unlink(draft)
        raise
    if twice:
        log.warning("Several hosts wrote %s; the first one's is kept", ", ".join(twice[:5]))
