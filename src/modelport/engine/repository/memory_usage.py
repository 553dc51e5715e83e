"""Keep count of a server's memory, model by model."""

import os
import time
from collections.abc import Container, Iterable
from dataclasses import dataclass

from modelport.engine.repository.versions import VersionManager
from modelport.engine.scheduling.model import ModelVersion
from modelport.system import memory
from modelport.system.tasks import in_thread

_REST = 20  # times as long as measuring took, so that it has at most a twentieth of a core
_IDLE_REST = 2.0  # seconds between sweeps while no model is used


@dataclass
class _Reading:
    size: int
    calls: int  # how many batches the model had run
    at: float


class MemoryTracker:
    """The memory of each model, and the proportional set size of all the server's processes.

    Measuring all of them takes too long to do at each load. So between such sweeps, a model that
    comes or goes counts with its private bytes, and the pages that are shared count as they were.
    """

    def __init__(self, version_manager: VersionManager) -> None:
        self._version_manager = version_manager
        self._readings: dict[ModelVersion, _Reading] = {}
        self._common = 0  # the server, the fork servers, and what workers share
        self._fork_servers: list[int] | None = None
        self._swept = self._sweep_due = self._refresh_due = 0.0

    def size(self, models: Iterable[ModelVersion]) -> int:
        return sum(reading.size for model in models if (reading := self._readings.get(model)))

    def total(self) -> int:
        """With the models that are leaving, until their workers have ended."""
        return self._common + self.size(self._version_manager.running())

    async def update(self, loading: Container[str]) -> None:
        """Measure as much as there is time for, and any new model that is not `loading`."""
        running, now = self._version_manager.running(), time.monotonic()
        self._readings = {m: self._readings[m] for m in running if m in self._readings}
        used = [m for m, reading in self._readings.items() if reading.calls != _calls(m)]
        due = self._sweep_due if used else max(self._sweep_due, self._swept + _IDLE_REST)
        if now >= due or self._version_manager.fork_server_pids() != self._fork_servers:
            await self._sweep(list(running))
            return
        chosen = [m for m in running if m not in self._readings and m.spec.name not in loading]
        # A worker grows most in its first call, as it writes to pages that it shared.
        chosen += [model for model in used if not self._readings[model].calls]
        if used and now >= self._refresh_due:
            chosen += sorted(used, key=lambda model: self._readings[model].at)[:4]
            await self._read(chosen)
            self._refresh_due = now + (time.monotonic() - now) * _REST / 2
        elif chosen:
            await self._read(chosen)

    async def _sweep(self, models: list[ModelVersion]) -> None:
        began, fork_servers = time.monotonic(), self._version_manager.fork_server_pids()
        usages = await self._read(models)
        others = await in_thread(memory.measure, [os.getpid(), *fork_servers])
        self._common = others.share + sum(usage.share - usage.private for usage in usages)
        self._fork_servers, self._swept = fork_servers, time.monotonic()
        self._sweep_due = self._swept + (self._swept - began) * _REST

    async def _read(self, models: list[ModelVersion]) -> list[memory.MemoryUsage]:
        pids = [self._version_manager.worker_pids(model) for model in models]
        calls = list(map(_calls, models))
        usages = await in_thread(
            lambda: [memory.measure(memory.with_descendants(group)) for group in pids]
        )
        for model, count, usage in zip(models, calls, usages, strict=True):
            self._readings[model] = _Reading(usage.private, count, time.monotonic())
        return usages


def _calls(model: ModelVersion) -> int:
    return model.counts.execution.count + sum(model.counts.failures.values())
