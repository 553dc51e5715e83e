"""Register the models that the server starts with, and keep a snapshot of those that it has."""

import asyncio
import logging
from collections.abc import Mapping
from typing import NamedTuple

from msgspec import structs

from modelport.core.errors import ServingError, SetupError
from modelport.formats.torchserve.model_settings import ModelSettings
from modelport.system import machine
from modelport.system.tasks import in_thread
from modelport.torchserve import model_store, register, snapshot_files
from modelport.torchserve.config import SavedVersion
from modelport.torchserve.properties import Property
from modelport.torchserve.register import RegisterRequest
from modelport.torchserve.registry import TorchServeRegistry
from modelport.torchserve.version import RegisteredVersion

log = logging.getLogger(__name__)


class _InitialModel(NamedTuple):
    """A model to register at start."""

    request: RegisterRequest
    version: str = ""
    saved: SavedVersion | None = None  # if it comes from a snapshot


def _initial(url: str, name: str = "") -> _InitialModel:
    return _InitialModel(RegisterRequest(url, name, by_operator=True))


def _from_snapshot(name: str, version: str, saved: SavedVersion) -> _InitialModel:
    url = saved.mar_path or saved.mar_name or f"{name}.mar"
    request = RegisterRequest(url, name, saved.handler, by_operator=True)
    return _InitialModel(request, version, saved)


class SnapshotStore:
    """The models to register at start, and the writer of a snapshot after each change."""

    def __init__(self, registry: TorchServeRegistry, values: Mapping[str, Property] | None) -> None:
        """`values` are the properties that go into each snapshot. With None, none is written."""
        self._registry = registry
        self._values = values
        self._lock = asyncio.Lock()
        self._last: object = None
        self.first: list[str] = []  # the names that it started with
        # What a snapshot listed and could not be opened. It stays in the later ones.
        self.unopened: dict[str, dict[str, SavedVersion]] = {}

    async def restore(self) -> None:
        """Register the first models, not waiting for workers. One that fails is only logged."""
        registry = self._registry
        requests = self._requests()
        opened = [asyncio.create_task(registry.open(first.request)) for first in requests]
        default_workers = registry.config.default_workers_per_model or await registry.count_gpus()
        for (request, version, saved), task in zip(requests, opened, strict=True):
            try:
                archive, source = await task
                settings = register.settings(archive, ModelSettings(), registry.config)
                settings = saved.over(settings) if saved else settings
                new = await registry.add(archive, source, settings)
            except ServingError as error:
                shown = request.name or model_store.file_name(request.url)
                log.error("Model `%s` failed to load: %s", shown, error)
                if saved is not None:
                    self.unopened.setdefault(request.name, {})[version] = saved
                continue
            if saved is None:
                min_workers = settings.min_workers or default_workers or machine.cores()
                new.at_startup = True
                new.scale_soon(min_workers, settings.max_workers)
            else:
                new.scale_soon(saved.min_workers, saved.max_workers)
                if saved.default_version:
                    registry.set_default(new.name, new.version)
        self.first = registry.names()

    def forget(self, name: str, version: str | None) -> bool:
        """Drop a model from the unopened ones. Returns whether it was among them."""
        if version is None:
            return self.unopened.pop(name, None) is not None
        return self.unopened.get(name, {}).pop(version, None) is not None

    async def save(self, occasion: str = "snapshot") -> None:
        """Write a snapshot. A failure is only logged, since the change itself has been made."""
        if self._values is None:
            return
        async with self._lock:
            models = self._models()
            if models == self._last and occasion == "snapshot":
                return
            try:
                await in_thread(snapshot_files.save, occasion, self._values, models)
                self._last = models
            except OSError as error:
                log.error("No snapshot was written: %s; LOG_LOCATION moves them", error)

    def _requests(self) -> list[_InitialModel]:
        config, store = self._registry.config, self._registry.store
        if config.model_snapshot is not None:
            return [
                _from_snapshot(name, version, saved)
                for name, versions in config.model_snapshot.models.items()
                for version, saved in versions.items()
            ]
        if config.load_models.lower() == "all":
            try:
                return [_initial(file) for file in store.names()]
            except OSError as error:
                raise SetupError(f"{store.folder} cannot be read: {error.strerror}") from None
        requests = []
        for item in filter(None, map(str.strip, config.load_models.split(","))):
            name, named, url = item.partition("=")
            name, url = (name, url) if named and "://" not in name else ("", item)
            requests.append(_initial(url.strip(), name.strip()))
        return requests

    def _models(self) -> dict[str, dict[str, SavedVersion]]:
        models: dict[str, dict[str, SavedVersion]] = {}
        for each in self._registry:
            self.forget(each.name, each.version)
            if not each.in_workflow:
                models.setdefault(each.name, {})[each.version] = self._saved(each)
        for name, versions in self.unopened.items():
            for version, saved in versions.items():
                models.setdefault(name, {})[version] = saved
        return models

    def _saved(self, each: RegisteredVersion) -> SavedVersion:
        source = each.source
        assert source.path
        elsewhere = source.path.parent != self._registry.store.folder
        return SavedVersion(
            **structs.asdict(each.settings),
            default_version=self._registry.defaults[each.name] is each,
            mar_name=source.path.name,
            mar_path=str(source.path) if elsewhere else "",
            handler=source.handler,
        )
