"""Start versions, put them in the place of others, and stop those once they owe nothing."""

import asyncio
import logging
from collections.abc import Callable, Collection, Iterator

from modelport.engine.repository.registry import UNLOADED, ModelEntry, VersionState
from modelport.engine.scheduling.ensemble import Ensemble
from modelport.engine.scheduling.model import EngineContext, ModelVersion
from modelport.engine.workers.bls import EngineCallbacks
from modelport.engine.workers.forkserver import ForkServers
from modelport.engine.workers.group import InstanceGroup
from modelport.formats.artifact import Artifact, LoadOptions
from modelport.formats.storage.cache import Lease
from modelport.system import machine
from modelport.system.tasks import in_thread

log = logging.getLogger(__name__)


class VersionManager:
    def __init__(
        self, options: LoadOptions, shared: EngineContext, services: EngineCallbacks
    ) -> None:
        self._options = options
        self._shared = shared
        self._services = services
        self._templates = ForkServers(crowd=options.crowd)
        self._gpus: asyncio.Task[int] | None = None
        self._supervisors: dict[ModelVersion, InstanceGroup] = {}
        self._leaving: dict[ModelVersion, asyncio.Task[None]] = {}
        self.on_swap: Callable[[str], None] = lambda name: None

    async def gpus(self) -> int:
        if self._gpus is None and self._options.device != "cpu":
            self._gpus = asyncio.create_task(in_thread(machine.count_gpus))
        return await asyncio.shield(self._gpus) if self._gpus else 0

    async def start(
        self, artifact: Artifact, hold: Lease | None, replaces: bool = False
    ) -> ModelVersion:
        """A warm version that takes no requests yet. `swap` it in, or `discard` it.

        One that `replaces` another is given up before it can take the last of the memory.
        """
        gpus = await self.gpus()
        supervisor = InstanceGroup(
            artifact, gpus, self._options, self._shared, self._templates, self._services
        )
        model = await supervisor.start(hold, replaces)
        self._supervisors[model] = supervisor
        return model

    async def resize(self, model: ModelVersion, workers: int) -> None:
        await self._supervisors[model].resize(workers)

    def swap(self, entry: ModelEntry, versions: dict[int, ModelVersion]) -> None:
        """From now on these take the name's requests. Those that they replace finish their own."""
        before, was_latest = entry.versions, entry.latest
        entry.serve(versions)
        self.on_swap(entry.name)
        for number, model in versions.items():
            entry.others.pop(number, None)
            model.earlier = entry.former
            if number in before:
                model.counts = before[number].counts
        for number, model in before.items():
            leaves = versions.get(number) is not model
            if (leaves or model is was_latest) and model not in entry.former:
                entry.former.append(model)
            if leaves:
                if number not in versions:
                    entry.others[number] = VersionState.UNLOADING, ""
                self.discard(entry, model)
        for model in entry.former:
            if model in self._leaving:
                model.hurry(for_good=not versions)

    def discard(self, entry: ModelEntry, model: ModelVersion) -> None:
        self._leaving[model] = asyncio.create_task(self._retire(entry, model))

    def leaving(self) -> Iterator[ModelVersion]:
        return iter(self._leaving)

    async def left(self, chosen: Callable[[str], bool], patience: float | None) -> None:
        """Returns when no model of a `chosen` name is leaving. Past `patience`, they are killed."""
        leaving = {m: task for m, task in self._leaving.items() if chosen(m.spec.name)}
        if leaving and (await asyncio.wait(leaving.values(), timeout=patience))[1]:
            for model in leaving:
                model.refuse_all("it was unloaded before this request was answered")
                if model in self._supervisors:
                    self._supervisors[model].kill()
            await asyncio.wait(leaving.values())

    def running(self) -> Collection[ModelVersion]:
        """Those that have workers, whether they serve or are leaving."""
        return self._supervisors.keys()

    def worker_pids(self, model: ModelVersion) -> list[int]:
        return self._supervisors[model].pids() if model in self._supervisors else []

    def template_pids(self) -> list[int]:
        """Of those that models share."""
        return self._templates.pids()

    async def stop(self, patience: float) -> None:
        """Each idle model gets `patience` seconds to finalize. Busy workers are killed."""
        tasks = [*self._leaving.values(), *filter(None, [self._gpus])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(s.stop(patience, False) for s in self._supervisors.values()))
        await self._templates.close()

    async def _retire(self, entry: ModelEntry, model: ModelVersion) -> None:
        while model.busy:  # noqa: ASYNC110 - looking costs less than a count in every request
            await asyncio.sleep(0.02)
        if isinstance(model, Ensemble):
            model.close()
        else:
            await self._supervisors[model].stop(self._shared.limits.finalize_timeout, True)
            del self._supervisors[model]
        del self._leaving[model]
        if model in entry.former:
            entry.former.remove(model)
        number = model.spec.version
        last = not any(other.spec.version == number for other in entry.former)
        if last and entry.others.get(number) == (VersionState.UNLOADING, ""):
            entry.others[number] = VersionState.UNAVAILABLE, UNLOADED
            log.info("Model `%s` version %d is unloaded", entry.name, number)
