"""The registered models, and which version of each is its default."""

import asyncio
from collections.abc import Callable, Iterator
from pathlib import Path

from modelport.core.errors import clip
from modelport.core.handler_setup import HandlerRules
from modelport.engine.engine import Engine
from modelport.engine.scheduling.model import Servable
from modelport.formats.artifact import Artifact
from modelport.formats.torchserve import archive
from modelport.formats.torchserve.archive import Archive
from modelport.formats.torchserve.errors import NamedError, no_model, no_version
from modelport.formats.torchserve.model_settings import ModelSettings
from modelport.system.tasks import in_thread
from modelport.torchserve import register
from modelport.torchserve.config import TorchServeConfig
from modelport.torchserve.metering import Named
from modelport.torchserve.model_store import ModelStore
from modelport.torchserve.register import RegisterRequest
from modelport.torchserve.version import ArchiveSource, RegisteredVersion


class TorchServeRegistry:
    """The registered versions of each model, and its default. The methods raise NamedError."""

    def __init__(self, engine: Engine, config: TorchServeConfig, rules: HandlerRules) -> None:
        self.engine = engine
        self.config = config
        self.store = ModelStore(Path(config.model_store).absolute(), config.allowed_urls, "Model")
        self.defaults: dict[str, RegisteredVersion] = {}
        self.before_leaving: Callable[[RegisteredVersion], None] = lambda _: None
        self.gpus = 0  # known once a model has been registered
        self._versions: dict[str, dict[str, RegisteredVersion]] = {}
        self._rules = rules
        self._turn = 0
        self._leaving: dict[str, asyncio.Event] = {}

    def __iter__(self) -> Iterator[RegisteredVersion]:
        return (found for versions in self._versions.values() for found in versions.values())

    def find(self, name: str, version: str | None = None) -> RegisteredVersion:
        found = self.defaults.get(name)
        if found is None:
            raise no_model(name)
        if version is not None and (found := self._versions[name].get(version)) is None:
            raise no_version(name, version)
        return found

    def versions(self, name: str) -> list[RegisteredVersion]:
        return list(self._versions[self.find(name).name].values())

    def model(self, name: str, version: str | None = None) -> Servable:
        if version is None:
            return (self.defaults.get(name) or self.find(name)).model()
        found = self.find(name, version)
        return Named(found.model(), found.meter)

    def names(self) -> list[str]:
        """Return the models' names, without the functions of workflows."""
        return sorted(name for name, found in self.defaults.items() if found.source.url)

    def is_ready(self, name: str) -> bool:
        return self.find(name).ready

    async def open(self, request: RegisterRequest) -> tuple[Archive, ArchiveSource]:
        limit = self.engine.archive_limit
        return await in_thread(register.open_model, request, self.store, self.config, limit)

    async def add(
        self, found: Archive, origin: ArchiveSource, settings: ModelSettings
    ) -> RegisteredVersion:
        """Register a version with no workers yet. The first version of a name is its default."""
        await self.count_gpus()
        while leaving := self._leaving.get(f"{found.name}:{found.version}"):
            await leaving.wait()
        if found.version in self._versions.get(found.name, ()):
            await in_thread(origin.release)
            message = f"Model version {found.version} is already registered for model {found.name}"
            raise NamedError("ConflictStatus", message)
        gpus = archive.gpus_for(found.config, self.gpus, self._turn)
        self._turn += bool(gpus)

        def describe(key: str, wanted: ModelSettings) -> Artifact:
            made = archive.artifact(found, key, wanted, self._rules, self.config.job_queue_size)
            archive.place(made.config, gpus)
            return made

        timeout = self.config.unregister_model_timeout
        settings = settings.with_workers(0, 0)
        new = RegisteredVersion(self.engine, found, origin, settings, describe, timeout)
        self._versions.setdefault(new.name, {})[new.version] = new
        self.defaults.setdefault(new.name, new)
        return new

    def set_default(self, name: str, version: str) -> None:
        if version not in self._versions[self.find(name).name]:
            message = f"Model version {clip(version)} does not exist for model {name}"
            raise NamedError("ModelVersionNotFound", message)
        self.defaults[name] = self._versions[name][version]

    async def remove(self, gone: RegisteredVersion) -> None:
        """Unregister a version. Returns when its requests and its workers have ended."""
        versions = self._versions.get(gone.name, {})
        if versions.get(gone.version) is not gone:
            return
        del versions[gone.version]
        if not versions:
            del self._versions[gone.name], self.defaults[gone.name]
        elif self.defaults[gone.name] is gone:
            self.defaults[gone.name] = next(iter(versions.values()))
        self._leaving[gone.key] = asyncio.Event()
        try:
            await gone.scale(0, 0)
            self.before_leaving(gone)
            await in_thread(gone.source.release)
        finally:
            self._leaving.pop(gone.key).set()

    async def count_gpus(self) -> int:
        most = self.config.number_of_gpu
        present = 0 if most == 0 else await self.engine.gpus()
        self.gpus = present if most is None else min(present, most)
        return self.gpus

    def close(self) -> None:
        """Release the archives, once the engine has stopped. Downloads stay for the next start."""
        for each in self:
            if each.source.lease is not None:
                each.source.lease.release()
