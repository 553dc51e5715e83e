"""The models of an MLServer repository, as sources."""

import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from modelport.core.errors import SetupError
from modelport.formats import mlserver
from modelport.formats.artifact import Artifact, LoadOptions
from modelport.formats.sources import Fingerprint, FoundModel, Source
from modelport.formats.storage.cache import Lease
from modelport.formats.triton.overrides import Override

log = logging.getLogger(__name__)


@dataclass
class _Parts:
    """Where one model is, as paths from the repository's folder."""

    folders: list[str] = field(default_factory=list)  # one for each version
    targets: list[str] = field(default_factory=list)  # what its settings name outside those


class MLServerModel(Source):
    """The folders of a repository whose settings have one name."""

    def __init__(self, name: str, repository: Source, parts: _Parts) -> None:
        self.name, self._repository, self._folders = name, repository, parts.folders
        self.parts = [*parts.folders, *parts.targets]
        self._common = os.path.commonpath(parts.folders)
        self.where = f"{repository.where}/{self._common}".rstrip("/")

    @property
    def identity(self) -> str:
        return os.path.realpath(os.path.join(self._repository.identity, self._common))

    def fingerprint(self) -> Fingerprint:
        """No path begins with a number, so a change in any version loads all of them again."""
        return {
            f"./{part}/{path}".rstrip("/"): mark
            for part in self.parts
            for path, mark in self._repository.fingerprint_of(part).items()
        }

    def being_written(self, paths: Iterable[str]) -> str | None:
        return self._repository.being_written(paths)

    def fetch(self, options: LoadOptions) -> tuple[Path, Lease | None]:
        path, lease = self._repository.fetch(options)
        return path / self._common, lease

    def describe(
        self, model: FoundModel, options: LoadOptions, override: Override
    ) -> list[Artifact]:
        if override.config is not None or override.version is not None:
            raise SetupError(f"its {mlserver.MARKER} describes it; load it with no parameters")
        inside = (folder.removeprefix(self._common).lstrip("/") for folder in self._folders)
        settings = [mlserver.MLServerSettings(model.path / folder) for folder in inside]
        return mlserver.versions_of(settings, self.name, options)


class MLServerScanner:
    """A finder of MLServer's models that remembers their names from one scan to the next.

    A settings file that breaks keeps its last name, so that its model goes on serving.
    """

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}  # by the repository and the folder in it
        self._warned: set[str] = set()

    def models(self, top: Path, repository: Source) -> list[MLServerModel]:
        """Return the models in `top`, the folder that `repository` fetches."""
        by_name: dict[str, _Parts] = {}
        for folder in mlserver.folders_in(top):
            inside = "/".join(folder.relative_to(top).parts)
            key, target = (repository.where, inside), None
            try:
                settings = mlserver.MLServerSettings(folder)
            except SetupError:  # its load raises this again
                self._names.setdefault(key, folder.name if inside else repository.name)
            else:
                model_name = settings.fields.name or (folder.name if inside else repository.name)
                self._names[key], target = model_name, settings.target
            parts = by_name.setdefault(self._names[key], _Parts())
            parts.folders.append(inside)
            if target and not (target.is_relative_to(folder) or folder.is_relative_to(target)):
                parts.targets.append(os.path.relpath(target, top))
        if by_name and (top / "settings.json").is_file() and repository.where not in self._warned:
            self._warned.add(repository.where)
            log.warning(
                "%s/settings.json is not read; ports and the like are flags", repository.where
            )
        return [MLServerModel(name, repository, parts) for name, parts in by_name.items()]
