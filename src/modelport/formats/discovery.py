"""Find the models behind the paths and URLs that a user gave."""

import os
import threading
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote

from modelport.core.errors import SetupError
from modelport.formats import archives, repository
from modelport.formats.remote.mirror import Mirror
from modelport.formats.remote.place import Item
from modelport.formats.sources import Clash, Local, Remote, Source
from modelport.formats.store import Hold


class Catalog:
    """A path is a model file, a model's folder, a repository of such folders, or their archive."""

    def __init__(self, paths: Iterable[str], repositories: Iterable[str]) -> None:
        self._places = [(path, False) for path in paths] + [(path, True) for path in repositories]
        self._mirrors = {place: Mirror(place) for place, _ in self._places if "://" in place}
        self._paths = {place: Path(place).expanduser().absolute() for place, _ in self._places}
        self._unpacked: dict[str, Hold] = {}
        self._scanning = threading.Lock()
        self._scanned = False

    def scan(self) -> dict[str, Source]:
        """The models that are there now, by name. Blocks, and raises SetupError.

        After the first scan, a file or model folder that is gone is no error.
        """
        by_name: dict[str, Source] = {}
        with self._scanning:
            for place, is_repository in self._places:
                look = self._remote if place in self._mirrors else self._local
                for source in look(place, is_repository):
                    other = by_name.setdefault(source.name, source)
                    if os.path.realpath(other.where) != os.path.realpath(source.where):
                        by_name[source.name] = Clash(other, source)
            self._scanned = True
        return by_name

    def close(self) -> None:
        while self._unpacked:
            self._unpacked.popitem()[1].release()

    def _local(self, place: str, is_repository: bool) -> list[Source]:
        path = self._paths[place]
        if path.is_file() and archives.stem(path):
            return self._archive(place, path)
        if is_repository:
            if not path.is_dir():
                problem = "is not a folder" if path.exists() else "does not exist"
                raise SetupError(f"the model repository {place} {problem}")
            if (path / "config.pbtxt").is_file():
                raise _not_a_repository(place)
            return [Local(folder) for folder in repository.subfolders(path)]
        found = _models_at(path, None) if path.exists() else []
        if not found and not self._scanned:
            raise _nothing_at(place, path.exists())
        return found

    def _archive(self, place: str, path: Path) -> list[Source]:
        mirror = self._mirrors.get(place)
        hold = archives.unpacked(path, mirror.url if mirror else str(path))
        if earlier := self._unpacked.get(place):
            earlier.release()
        self._unpacked[place] = hold
        top = next(hold.folder.iterdir())
        while top.is_dir() and not repository.is_model_folder(top):
            members = [m for m in top.iterdir() if m.name[0] != "." and m.name != "__MACOSX"]
            if len(members) != 1:
                break
            top = members[0]
        if found := _models_at(top, hold):
            return found
        raise SetupError(f"{path.name} holds no model folder, repository or single model file")

    def _remote(self, place: str, is_repository: bool) -> list[Source]:
        mirror = self._mirrors[place]
        items, file = mirror.list()
        if file is not None and archives.stem(Path(file)):
            folder, hold = mirror.fetch("archive", "", items)
            try:
                return self._archive(place, folder / file)
            finally:
                hold.release()
        if file is not None and is_repository:
            raise SetupError(f"the model repository {mirror.url} is not a folder or an archive")
        if file is not None:
            return [Remote(mirror, Path(file).stem, "", items, file)]
        if repository.is_model_listing(items):
            if is_repository:
                raise _not_a_repository(mirror.url)
            name = unquote(mirror.url.rstrip("/").rpartition("/")[2]).partition("@")[0]
            return [Remote(mirror, name, "", items)]
        folders: dict[str, dict[str, Item]] = {}
        for path, item in items.items():
            name, slash, rest = path.partition("/")
            if slash and rest and repository.may_hold_a_model(name):
                folders.setdefault(name, {})[rest] = item
        if not (
            self._scanned
            or is_repository
            or any(map(repository.is_model_listing, folders.values()))
        ):
            raise _nothing_at(mirror.url, bool(items))
        return [Remote(mirror, name, f"{name}/", own) for name, own in sorted(folders.items())]


def _models_at(path: Path, hold: Hold | None) -> list[Source]:
    if not path.is_dir() or repository.is_model_folder(path):
        return [Local(path, hold)]
    return [Local(folder, hold) for folder in repository.subfolders(path)]


def _nothing_at(place: str, exists: bool) -> SetupError:
    if not exists:
        return SetupError(f"{place} does not exist")
    return SetupError(f"{place} holds no model folders; to serve files in it, name each file")


def _not_a_repository(place: str) -> SetupError:
    return SetupError(
        f"{place} is a model, not a repository; give its parent, or leave out the flag"
    )
