"""Keep copies of a remote place's files in the cache, and fetch only what changed.

An entry holds `items.json` and, under `files/NAME`, the files. Beside the entries of a URL's
listing lies `listing.json`, which stands in when the place cannot be reached at start.
"""

import contextlib
import json
import logging
import os
import sys
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from modelport.core.errors import SetupError
from modelport.formats import store
from modelport.formats.remote.place import Item, Listing, Place, UnreachableError

log = logging.getLogger(__name__)


class Mirror:
    def __init__(self, url: str) -> None:
        self._place = _place(url)
        self.url = self._place.url
        self._identity = self.url, os.environ.get("AWS_ENDPOINT_URL") if "s3:" in url else None
        self._listed = False
        self._unknown = uuid.uuid4().hex  # the tag of what has none: it is fetched once each run

    def list(self) -> Listing:
        try:
            items, file = self._place.list()
        except UnreachableError as error:
            if self._listed or (saved := self._saved_listing()) is None:
                raise
            log.warning("%s; using the copy in the cache", error)
            return saved
        finally:
            self._listed = True
        for path in items:
            if "\0" in path or {"", ".", ".."} & {*path.removesuffix("/").split("/")}:
                raise SetupError(f"{self.url} holds `{path}`, which cannot be a file's path")
        listing = Listing({k: Item(v.size, v.tag or self._unknown) for k, v in items.items()}, file)
        with contextlib.suppress(OSError):  # `fetch` meets the same error, and reports it
            draft = self._listing_path().with_suffix(f".{uuid.uuid4().hex}")
            draft.write_text(json.dumps(listing))
            draft.replace(self._listing_path())
        return listing

    def fetch(
        self, name: str, prefix: str, items: dict[str, Item], file: str = ""
    ) -> tuple[Path, store.Hold]:
        """A folder called `name`, with these `items` of the remote folder `prefix`.

        Where that holds many models, each a `file`, their copies are kept apart.
        """
        hold = store.entry(
            self._family(prefix + file),
            store.digest((name, sorted((path, *item) for path, item in items.items()))),
            partial(self._fill, name, prefix, items),
        )
        return hold.folder / "files" / name, hold

    def save(self, target: Path) -> None:
        """Download the one file that the URL names, and keep no copy. It appears whole."""
        items, file = self._place.list()
        if file is None:
            raise SetupError(f"{self.url} is a folder; expected a file")
        draft = target.with_name(f".{uuid.uuid4().hex}")
        try:
            with _progress(self.url, max(0, items[file].size)) as advance:
                self._download(file, items[file], draft, advance)
            draft.replace(target)
        except OSError as error:
            raise SetupError(f"{target.name} cannot be written: {error.strerror}") from None
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()

    def _fill(self, name: str, prefix: str, items: dict[str, Item], entry: Path) -> None:
        folder, missing = entry / "files" / name, {}
        folder.mkdir(parents=True)
        earlier = dict(_earlier_files(entry.parent, name))
        for path, item in items.items():
            target = folder / path
            (target if path.endswith("/") else target.parent).mkdir(parents=True, exist_ok=True)
            try:
                if not path.endswith("/"):
                    target.hardlink_to(earlier[path, item])
            except (KeyError, OSError):
                missing[path] = item
        total = sum(max(0, item.size) for item in missing.values())
        with _progress(f"{self.url.rstrip('/')}/{prefix}".rstrip("/"), total) as advance:
            for path, item in missing.items():
                self._download(prefix + path, item, folder / path, advance)
        (entry / "items.json").write_text(json.dumps(items))

    def _download(
        self, path: str, item: Item, target: Path, advance: Callable[[int], object]
    ) -> None:
        with target.open("wb") as file:
            for chunk in self._place.read(path, item):
                advance(file.write(chunk))
            if item.size not in (-1, file.tell()):
                raise SetupError(
                    f"{self.url}: `{path}` came with {file.tell()} bytes; expected {item.size}"
                )
            file.flush()
            os.fsync(file.fileno())

    def _family(self, prefix: str) -> str:
        return f"remote-{store.digest((self._identity, prefix))}"

    def _listing_path(self) -> Path:
        return store.family(self._family("")) / "listing.json"

    def _saved_listing(self) -> Listing | None:
        try:
            items, file = json.loads(self._listing_path().read_text())
        except (OSError, ValueError):
            return None
        return Listing({path: Item(*item) for path, item in items.items()}, file)


def _place(url: str) -> Place:
    scheme = url.partition("://")[0]
    if scheme == "s3":
        from modelport.formats.remote.s3 import S3

        return S3(url)
    if scheme in ("http", "https"):
        from modelport.formats.remote.web import Web

        return Web(url)
    if scheme == "hf":
        from modelport.formats.remote.hub import Hub

        return Hub(url)
    raise SetupError(f"{scheme}:// is not supported; expected a path, s3://, https:// or hf://")


def _earlier_files(family: Path, name: str) -> Iterator[tuple[tuple[str, Item], Path]]:
    for record in family.glob("[!.]*/items.json"):
        with contextlib.suppress(OSError, ValueError):
            for path, item in json.loads(record.read_text()).items():
                yield (path, Item(*item)), record.parent / "files" / name / path


@contextlib.contextmanager
def _progress(what: str, total: int) -> Iterator[Callable[[int], object]]:
    """A bar on a terminal or in a notebook. Otherwise a line for each tenth of a large one."""
    log.info("Downloading %s (%.1f MB)", what, total / 1e6)
    if sys.stderr.isatty() or "ipykernel" in sys.modules:
        from tqdm import tqdm

        label = what.rpartition("/")[2]
        with tqdm(desc=label, total=total or None, unit="B", unit_scale=True) as bar:
            yield bar.update
        return
    done = 0

    def advance(size: int) -> None:
        nonlocal done
        done += size
        if total > 50e6 and done * 10 // total > (done - size) * 10 // total:
            log.info("Downloading %s: %d%%", what, done * 100 // total)

    yield advance
