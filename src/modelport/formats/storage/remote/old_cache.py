"""Read entries of the cache's version 1, `v1/FAMILY/KEY`, to carry them over.

That version has no checksums, and a model could write in its entry. So a file counts only if it is
no newer than its entry.
"""

import contextlib
import json
import os
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from modelport.formats.storage import cache, durable, manifests
from modelport.formats.storage.remote.store import Item

# Begins the tag of a copy from a web server. Its URL's query is unknown, so it is never current.
_UNKNOWN_QUERY = "version 1: "


def _family(name: str) -> Path:
    return cache.root() / "v1" / name


def remote_family(url: str, prefix: str) -> Path:
    """Where the copies of a URL are. They are filed without the URL's query."""
    endpoint = os.environ.get("AWS_ENDPOINT_URL") if "s3:" in url else None
    return _family(f"remote-{cache.digest(((url, endpoint), prefix))}")


def marked(url: str, items: Mapping[str, Item]) -> dict[str, Item]:
    """The items of a version 1 listing, with the tags under which they are carried over."""
    mark = _UNKNOWN_QUERY if url.startswith("http") else ""
    return {path: Item(size, mark + tag) for path, (size, tag) in items.items()}


def has_unknown_query(items: Iterable[Item]) -> bool:
    return any(item.tag.startswith(_UNKNOWN_QUERY) for item in items)


def note_query(url: str) -> None:
    """Record that the URL is used with a query, so that its copy is likely to be that model."""
    if remote_family(url, "").exists() or cache.family_path(_queries(url)).exists():
        with contextlib.suppress(OSError):
            durable.write_text(cache.family(_queries(url)) / "seen", "")


def note_carried_over(url: str) -> None:
    """Record it, so that `note_query` still applies once `v1` is deleted. Raises OSError."""
    cache.family(_queries(url))


def was_seen_with_query(url: str) -> bool:
    return (cache.family_path(_queries(url)) / "seen").exists()


def _queries(url: str) -> str:
    return f"queries-{cache.digest(url)}"


def copies(url: str, model: str, name: str) -> Iterator[tuple[dict[str, Item], dict[str, Path]]]:
    """For each copy of a model, what its listing said, and those files that are unchanged."""
    for record in remote_family(url, model).glob("[!.]*/items.json"):  # which was written last
        with contextlib.suppress(OSError, ValueError):
            made = record.stat().st_mtime_ns
            unchanged: dict[str, Path] = {}
            items = marked(url, json.loads(record.read_text()))
            for path, item in items.items():
                file = record.parent / "files" / name / path
                if file.is_file() and (status := file.stat()).st_mtime_ns <= made:
                    unchanged |= {path: file} if item.size in (-1, status.st_size) else {}
            yield items, unchanged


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
