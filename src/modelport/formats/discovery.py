"""Find the models behind the paths and URLs that a user gave."""

import os
import threading
from collections.abc import Callable, Collection, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from modelport.core.errors import SetupError
from modelport.formats import files, huggingface, layout, mlflow, mlserver
from modelport.formats.artifact import LoadOptions
from modelport.formats.bundles import Bundle
from modelport.formats.mlserver_sources import MLServerModel, MLServerScanner
from modelport.formats.sources import Clash, Edited, Local, Remote, Source, Unpacked, check_download
from modelport.formats.storage import archives, cache
from modelport.formats.storage.cache import Lease
from modelport.formats.storage.remote.mirror import Mirror
from modelport.formats.storage.remote.store import Item
from modelport.formats.triton import repository


class _Archive(NamedTuple):
    """An archive that is served, with the holds on its download and on what came out of it."""

    key: str
    leases: list[Lease]
    sources: list[Source]

    def release(self) -> None:
        for lease in self.leases:
            lease.release()


class Catalog:
    """A path is a model file, a model's folder, a repository of such folders, or their archive."""

    def __init__(
        self,
        paths: Iterable[str],
        repositories: Iterable[str],
        options: LoadOptions,
        on_demand: bool = False,
        artifact: Path | None = None,
        name: str = "",
    ) -> None:
        """For loading `on_demand`, each file, archive and folder in a folder is a model.

        The `artifact` is a SageMaker endpoint's folder, which is read as an unpacked archive is.
        So is each of the `paths`, if there is a `name` for the model in it.
        """
        self._places = [(path, False) for path in paths] + [(path, True) for path in repositories]
        self._mirrors = {place: Mirror(place) for place, _ in self._places if "://" in place}
        self._paths = {place: Path(place).expanduser().absolute() for place, _ in self._places}
        self._options = options
        self._on_demand = on_demand
        self._artifact = artifact
        self._name = name
        self.hosted: list[str] = []  # the models of the artifact
        self._unpacked: dict[str, _Archive] = {}
        self._mlserver = MLServerScanner()
        self._scanning = threading.Lock()
        self._scanned = False

    def scan(self) -> dict[str, Source]:
        """The models that are there now, by name. Blocks, and raises SetupError.

        After the first scan, a file or model folder that is gone is no error.
        """
        by_name: dict[str, Source] = {}
        with self._scanning:
            found = self._endpoint(self._artifact) if self._artifact else []
            self.hosted = [source.name for source in found]
            for place, is_repository in self._places:
                look = self._remote if place in self._mirrors else self._local
                found += look(place, is_repository)
            if self._name and len(found) == 1 and self._is_named_by_path(found[0]):
                found = [Bundle(self._name, found[0])]
            for source in found:
                other = by_name.setdefault(source.name, source)
                if other is not source and other.identity != source.identity:
                    by_name[source.name] = Clash(other, source)
            self._scanned = True
        return by_name

    def close(self) -> None:
        while self._unpacked:
            self._unpacked.popitem()[1].release()

    def _endpoint(self, folder: Path) -> list[Source]:
        if not folder.is_dir() and not self._options.script.hub_model:
            raise SetupError(
                f"{folder} does not exist; put the model there, or move /opt/ml with "
                "MODELPORT_ML_ROOT"
            )
        name = self._options.default_model or folder.name
        if not folder.is_dir():  # the model comes from the Hub
            folder = cache.family("empty")
        if self._on_demand and not layout.is_model(folder, self._options.script):
            return self._mlservers(folder, Local) or self._members(folder)
        return self._hosted(folder, name)

    def _is_named_by_path(self, source: Source) -> bool:
        """A single file, or a model at a URL."""
        return isinstance(source, Remote) or (
            isinstance(source, Local) and os.path.isfile(source.where)
        )

    def _hosted(self, folder: Path, name: str) -> list[Source]:
        """A folder that a platform has filled."""
        inside = [path for path in folder.iterdir() if repository.may_hold_a_model(path.name)]
        if len(inside) == 1 and inside[0].is_file() and archives.stem(inside[0]):
            return self._archive(str(folder), inside[0], name)
        return self._contents(folder, name, Local)

    def _local(self, place: str, is_repository: bool) -> list[Source]:
        path = self._paths[place]
        if path.is_file() and (name := archives.stem(path)):
            return self._archive(place, path, self._name or name)
        if self._name and not is_repository and path.is_dir():
            return self._hosted(path, self._name)
        if path.is_dir() and (found := self._mlservers(path, Local)):
            return found
        if is_repository:
            if not path.is_dir():
                problem = "is not a folder" if path.exists() else "does not exist"
                raise SetupError(f"the model repository {place} {problem}")
            if (path / "config.pbtxt").is_file() or mlflow.is_model(path):
                raise _not_a_repository(place)
            return self._members(path)
        if not path.exists():
            found = []
        elif self._options.reload and path.suffix == ".py":
            return [Edited(path)]
        elif not path.is_dir() or layout.is_model(path, self._options.script):
            return [Local(path)]
        else:
            found = self._members(path)
        if not (found or self._scanned or (self._on_demand and path.is_dir())):
            raise _nothing_at(place, path.exists())
        return found

    def _archive(
        self, place: str, path: Path, name: str, download: Lease | None = None
    ) -> list[Source]:
        mirror, options = self._mirrors.get(place), self._options
        identity = mirror.identity if mirror else str(path)
        earlier = self._unpacked.get(place)
        if earlier and earlier.key == archives.content_key(path, identity):
            return list(earlier.sources)
        private = bool(options.script.submitted)
        unpack = partial(archives.unpacked, path, identity, options.archive_limit, private=private)
        lease = unpack()
        sources = self._contents(
            archives.contents(lease),
            name,
            lambda folder: Unpacked(folder, lease, unpack),
            mirror.url if mirror else str(path),
        )
        leases = [lease, download.copy()] if download else [lease]
        self._unpacked[place] = _Archive(lease.folder.stem, leases, sources)
        if earlier:
            earlier.release()
        return list(sources)

    def _contents(
        self, folder: Path, name: str, source_of: Callable[[Path], Source], where: str = ""
    ) -> list[Source]:
        """Models in a repository keep their names. Any other artifact is one model, `name`."""
        script = self._options.script
        top = layout.top(folder, script)
        if found := self._mlservers(top, source_of, name if top == folder else ""):
            if len(found) == 1 and self._name:
                found[0].name = self._name
            return found
        if layout.holds_models(top, script):
            folders = repository.subfolders(top)
            return [source_of(path) for path in folders if layout.is_model(path, script)]
        return [Bundle(name, source_of(folder), where)]

    def _mlservers(
        self, folder: Path, source_of: Callable[[Path], Source], name: str = ""
    ) -> list[Source]:
        """If it has MLServer's settings files: their models, and those of other kinds beside them.

        `name` stands for the folder's own.
        """
        script = self._options.script
        if not layout.may_be_mlservers(folder, script):
            return []
        repository_source = source_of(folder)
        repository_source.name = name or repository_source.name
        models = self._mlserver.models(folder, repository_source)
        if not models or mlserver.is_model(folder):
            return list(models)
        taken = _top_folders(models)
        others = (path for path in repository.subfolders(folder) if path.name not in taken)
        found = [*models, *(source_of(path) for path in others if layout.is_model(path, script))]
        if self._on_demand and source_of is Local:
            found += [s for s in self._file_members(folder) if Path(s.where).name not in taken]
        return found

    def _remote_mlservers(self, mirror: Mirror, items: dict[str, Item]) -> list[MLServerModel]:
        """The names are in the settings files, so the whole repository is fetched."""
        if not any(path.rpartition("/")[2] == mlserver.MARKER for path in items):
            return []
        whole = Remote(mirror, _last_segment(mirror), "", items)
        folder, lease = mirror.fetch(whole.name, "", items)
        try:
            if not layout.may_be_mlservers(folder, self._options.script):
                return []
            return self._mlserver.models(folder, whole)
        finally:
            lease.release()

    def _members(self, folder: Path) -> list[Source]:
        folders = [Local(path) for path in repository.subfolders(folder)]
        if not self._on_demand:
            return [*folders, *map(Local, sorted(filter(Path.is_file, folder.glob("[!.]*.mar"))))]
        return [*(Bundle(local.name, local) for local in folders), *self._file_members(folder)]

    def _file_members(self, folder: Path) -> list[Source]:
        """For loading on demand: its model files and archives."""
        found: list[Source] = []
        for path in sorted(folder.iterdir()):
            name = archives.stem(path) if path.name[0] != "." else None
            if name or files.is_model_file(path):
                found.append(Bundle(name or files.name_of(path), Local(path)))
        return found

    def _remote(self, place: str, is_repository: bool) -> list[Source]:
        mirror = self._mirrors[place]
        items, file = mirror.list()
        if file is not None and (stem := archives.stem(Path(file))):

            def check(folder: Path) -> None:
                check_download(folder / file, mirror.identity, mirror.url, self._options)

            folder, lease = mirror.fetch("archive", "", items, check=check)
            try:
                return self._archive(place, folder / file, self._name or stem, lease)
            finally:
                lease.release()
        if file is not None and is_repository:
            raise SetupError(f"the model repository {mirror.url} is not a folder or an archive")
        if file is not None:
            return [Remote(mirror, files.name_of(Path(file)), "", items, file)]
        models = self._remote_mlservers(mirror, items)
        if len(models) == 1 and self._name:
            models[0].name = self._name
        if not models and _is_model_listing(items):
            if is_repository:
                raise _not_a_repository(mirror.url)
            if mirror.url.startswith("hf://") and huggingface.is_listing(items):
                items = huggingface.needed(items, mirror.url, self._options.script.trusted)
            return [Remote(mirror, _last_segment(mirror), "", items)]
        folders: dict[str, dict[str, Item]] = {}
        for path, item in items.items():
            name, slash, rest = path.partition("/")
            if slash and rest and repository.may_hold_a_model(name):
                folders.setdefault(name, {})[rest] = item
        found: list[Source] = [
            Remote(mirror, name, f"{name}/", own) for name, own in sorted(folders.items())
        ]
        if models:
            taken = _top_folders(models)
            others = (
                s for s in found if s.name not in taken and _is_model_listing(folders[s.name])
            )
            return [*models, *(() if mlserver.MARKER in items else others)]
        if self._on_demand:
            for path, item in items.items():
                stem = archives.stem(Path(path))
                if "/" not in path and (stem or files.has_a_models_name(Path(path))):
                    name = stem or files.name_of(Path(path))
                    found.append(Remote(mirror, name, "", {path: item}, path, one_of_many=True))
            return [Bundle(source.name, source) for source in found]
        if not (self._scanned or is_repository or any(map(_is_model_listing, folders.values()))):
            raise _nothing_at(mirror.url, bool(items))
        return found


def _top_folders(models: list[MLServerModel]) -> set[str]:
    """Those of their repository that have their files."""
    return {place.partition("/")[0] for model in models for place in model.places}


def _last_segment(mirror: Mirror) -> str:
    return unquote(mirror.url.rstrip("/").rpartition("/")[2]).partition("@")[0]


def _is_model_listing(paths: Collection[str]) -> bool:
    markers = "code/inference.py", "MAR-INF/MANIFEST.json", mlflow.MARKER, layout.SAVED_MODEL
    marked = any(name in paths for name in markers)
    return marked or repository.is_model_listing(paths) or huggingface.is_listing(paths)


def _nothing_at(place: str, exists: bool) -> SetupError:
    if not exists:
        return SetupError(f"{place} does not exist")
    return SetupError(
        f"{place} holds no model folders; to serve files in it, name each file or pass --on-demand"
    )


def _not_a_repository(place: str) -> SetupError:
    return SetupError(
        f"{place} is a model, not a repository; give its parent, or leave out the flag"
    )
