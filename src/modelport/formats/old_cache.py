"""Read entries of the cache's version 1, `v1/FAMILY/KEY`, to carry them over.

That version has no checksums, and a model could write in its entry. So a file counts only if it is
no newer than its entry.
"""

import contextlib
import json
import os
import shutil
import stat
from collections.abc import Mapping
from pathlib import Path

from modelport.formats import manifests, store
from modelport.formats.remote.place import Item


def _family(name: str) -> Path:
    return store.root() / "v1" / name


def remote_family(url: str, prefix: str) -> Path:
    """Where the copies of a URL are. They are filed without the URL's query."""
    endpoint = os.environ.get("AWS_ENDPOINT_URL") if "s3:" in url else None
    return _family(f"remote-{store.digest(((url, endpoint), prefix))}")


def downloads(family: Path, name: str) -> dict[tuple[str, Item], Path]:
    """The unchanged files of the model `name`, by their path and what the listing said of them."""
    found: dict[tuple[str, Item], Path] = {}
    for record in family.glob("[!.]*/items.json"):  # which was written last
        with contextlib.suppress(OSError, ValueError):
            made = record.stat().st_mtime_ns
            items: Mapping[str, tuple[int, str]] = json.loads(record.read_text())
            for path, (size, tag) in items.items():
                file = record.parent / "files" / name / path
                if file.is_file() and (status := file.stat()).st_mtime_ns <= made:
                    found |= {(path, Item(size, tag)): file} if size in (-1, status.st_size) else {}
    return found


def copy_environment(family: str, key: str, target: Path) -> bool:
    """Copy installed requirements into `target`. Returns whether there were any to trust."""
    folder = _family(family) / key
    try:
        made = folder.stat().st_ctime_ns  # by the rename that published it
        files = [each for _, each in manifests.walk(folder) if stat.S_ISREG(each.st_mode)]
    except OSError:
        return False
    if not files or any(status.st_mtime_ns > made for status in files):
        return False
    shutil.copytree(folder, target, symlinks=True, dirs_exist_ok=True)
    return True
