"""Keep copies of a remote place's files in the cache, and fetch only what changed.

An entry holds `items.json` and, under `files/NAME`, the files. Beside the entries of a URL's
listing lies `listing.json`, which stands in when the place cannot be reached at start.
"""

import contextlib
import json
import logging
import re
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from modelport.core.errors import SetupError, clip
from modelport.formats import durable, manifests, old_cache, store
from modelport.formats.remote.place import Item, Listing, Place, UnreachableError

log = logging.getLogger(__name__)

_LISTING = "listing.json"


class Mirror:
    """The copies of one URL's files. Its methods block, and raise SetupError."""

    def __init__(self, url: str, for_training: bool = False) -> None:
        """Data `for_training` must be whole and current, and a job may write in its copy."""
        self._place = _place(url)
        self.url = self._place.url
        self.identity = store.digest((self.url.rstrip("/"), *self._place.scope))
        self._for_training = for_training
        self._is_web = url.startswith("http")
        # Version 1 of the cache left the query out, so its copy may be another query's.
        self._has_query = self._is_web and bool(self._place.scope[0])
        self._listed = False
        self._outage: str | None = None  # why the last listing is the cache's
        self._fetched: dict[str, bool] = {}  # for each model, whether its copy was current
        self._strays: set[str] = set()
        self._unknown = uuid.uuid4().hex  # the tag of what has none: it is fetched once each run

    def list(self) -> Listing:
        try:
            items, file = self._place.list()
        except UnreachableError as error:
            if self._listed or self._for_training or (saved := self._saved_listing()) is None:
                raise
            log.warning("%s; using the copy in the cache", error)
            self._outage = str(error)
            return saved
        finally:
            self._listed = True
        self._outage = None
        items = self._without_strays(items)
        listing = Listing({k: Item(v.size, v.tag or self._unknown) for k, v in items.items()}, file)
        if listing != _read_listing(store.family_path(self._family(""))):
            with contextlib.suppress(OSError):  # `fetch` meets the same error, and reports it
                family = store.family(self._family(""))
                durable.write_text(family / _LISTING, json.dumps(listing))
        return listing

    def fetch(
        self, name: str, prefix: str, items: dict[str, Item], file: str = ""
    ) -> tuple[Path, store.Hold]:
        """A folder called `name`, with these `items` of the remote folder `prefix`.

        Where that holds many models, each a `file`, their copies are kept apart. If the download
        fails by an outage, an older copy stands in, unless this process has had a current one.
        """
        model = prefix + file
        key = store.digest((name, sorted((path, *item) for path, item in items.items())))
        fill = partial(self._fill, name, prefix, file, items)
        try:
            hold = store.entry(self._family(model), key, fill, lambda _: self._for_training)
            self._fetched[model] = True
        except UnreachableError as error:
            if self._for_training or self._fetched.get(model):
                raise
            if (older := self._older_copy(model, name)) is None:
                raise
            log.warning("%s; using an older copy in the cache", error)
            hold, self._fetched[model] = older, False
        return hold.folder / "files" / name, hold

    def is_behind(self, model: str) -> bool:
        """Whether an older copy stands in for the model at this path."""
        return self._fetched.get(model) is False

    def save(self, target: Path) -> None:
        """Download the one file that the URL names, and keep no copy. It appears whole."""
        items, file = self._place.list()
        if file is None:
            raise SetupError(f"{self.url} is a folder; expected a file")
        draft = target.with_name(f".{uuid.uuid4().hex}")
        try:
            with _progress(self.url, max(0, items[file].size)) as advance:
                self._download(file, items[file], draft, advance)
            durable.publish(draft, target)
        except OSError as error:
            raise SetupError(f"{target.name} cannot be written: {error.strerror}") from None
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()

    def _without_strays(self, items: dict[str, Item]) -> dict[str, Item]:
        """S3's keys are flat, so some cannot be a file's path, or are a folder's name too."""
        odd = {path for path in items if not _is_path(path)}
        folders = {path[:at] for path in items.keys() - odd for at in _slashes(path)}
        strays = odd | (folders & items.keys())
        for path in sorted(strays - self._strays):
            problem = f"{self.url} holds `{clip(path, 200)}`, which cannot be a file's path"
            if len(strays) == len(items) or (self._for_training and items[path].size):
                raise SetupError(problem)
            if items[path].size:
                log.warning("%s; it is left out", problem)
        self._strays = strays
        return {path: item for path, item in items.items() if path not in strays}

    def _older_copy(self, model: str, name: str) -> store.Hold | None:
        family = self._family(model)
        for folder in sorted(store.entries(family), key=_made, reverse=True):
            if (folder / "files" / name).is_dir() and (hold := store.find(family, folder.stem)):
                return hold
        return None

    def _fill(self, name: str, prefix: str, file: str, items: dict[str, Item], entry: Path) -> None:
        folder, missing = entry / "files" / name, {}
        folder.mkdir(parents=True)
        earlier = {}
        # A web server's tags prove nothing of a copy that may be another query's.
        if not self._has_query and (self._outage or not self._is_web):
            earlier = old_cache.downloads(old_cache.remote_family(self.url, prefix + file), name)
        earlier |= _earlier_files(self._family(prefix + file), name)
        for path, item in items.items():
            target = folder / path
            (target if path.endswith("/") else target.parent).mkdir(parents=True, exist_ok=True)
            if not path.endswith("/") and not self._reuse(earlier.get((path, item)), target):
                missing[path] = item
        if missing and self._outage:
            raise UnreachableError(
                f"{self._outage}, and the cache has no unchanged copy of `{next(iter(missing))}`"
            )
        total = sum(max(0, item.size) for item in missing.values())
        if missing:
            with _progress(f"{self.url.rstrip('/')}/{prefix}".rstrip("/"), total) as advance:
                for path, item in missing.items():
                    self._download(prefix + path, item, folder / path, advance)
        (entry / "items.json").write_text(json.dumps(items))

    def _reuse(self, earlier: Path | None, target: Path) -> bool:
        if earlier is not None:
            with contextlib.suppress(OSError):  # it went just now
                if self._for_training:
                    shutil.copyfile(earlier, target)
                else:
                    target.hardlink_to(earlier)
                return True
        return False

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

    def _family(self, model: str) -> str:
        kind = "data" if self._for_training else "remote"
        return f"{kind}-{store.digest((self.identity, model))}"

    def _saved_listing(self) -> Listing | None:
        saved = _read_listing(store.family_path(self._family("")))
        if saved is None and not self._has_query:
            return _read_listing(old_cache.remote_family(self.url, ""))
        return saved


def _read_listing(family: Path) -> Listing | None:
    try:
        items, file = json.loads((family / _LISTING).read_text())
    except (OSError, ValueError):
        return None
    return Listing({path: Item(*item) for path, item in items.items()}, file)


def _is_path(path: str) -> bool:
    parts = path.removesuffix("/").split("/")
    too_long = any(len(part.encode(errors="replace")) > 255 for part in parts)
    return not ("\0" in path or too_long or {"", ".", ".."} & {*parts})


def _slashes(path: str) -> Iterator[int]:
    return (match.start() for match in re.finditer("/", path))


def _made(entry: Path) -> float:
    with contextlib.suppress(OSError):
        return (entry / "items.json").stat().st_mtime
    return 0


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


def _earlier_files(family: str, name: str) -> dict[tuple[str, Item], Path]:
    """The unchanged files of a family's entries."""
    found = {}
    for entry in store.entries(family):
        unchanged = manifests.read(entry).keys() - manifests.changed(entry)
        with contextlib.suppress(OSError, ValueError):
            for path, item in json.loads((entry / "items.json").read_text()).items():
                if {f"files/{name}/{path}", "items.json"} <= unchanged:
                    found[path, Item(*item)] = entry / "files" / name / path
    return found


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
