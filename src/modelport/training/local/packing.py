"""Pack what a job's hosts have left into one archive."""

import filecmp
import tarfile
from pathlib import Path


def pack(folders: list[Path], target: Path) -> list[str]:
    """Of two files with one name, the first folder's counts. Raises OSError.

    Returns the names of those that were left out though their content differs.
    """
    packed: dict[str, Path] = {}
    clashes: list[str] = []

    def once(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        path = folder / member.name
        first = packed.setdefault(member.name, path)
        if first == path or (member.isdir() and first.is_dir()):
            return member
        if not filecmp.cmp(first, path, shallow=False):
            clashes.append(member.name)
        return None

    # Weights hardly compress. A link is followed, since its target would not travel.
    with tarfile.open(target, "w:gz", compresslevel=1, dereference=True) as archive:
        for folder in folders:
            for path in sorted(folder.glob("*")):
                archive.add(path, path.name, filter=once)
    return clashes


def is_empty(archive: Path) -> bool:
    try:
        with tarfile.open(archive) as opened:
            return opened.next() is None
    except (tarfile.TarError, EOFError):
        return False
