"""The models that a server holds, by name and version. Dialects reach them only through here."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Sequence

from modelport.core.errors import Code, NotYetError, ServingError, SetupError, clip
from modelport.core.spec import ModelSpec
from modelport.engine import machine
from modelport.engine.calls import Services
from modelport.engine.custom_metrics import CustomMetrics
from modelport.engine.model import Limits, Model
from modelport.engine.processes import Templates
from modelport.engine.stats import Stats
from modelport.engine.supervisor import Supervisor
from modelport.formats.artifact import LoadOptions, Source

log = logging.getLogger(__name__)

_SLOW_LOAD = 3.0  # seconds before the log says that a model is still loading


class _Entry:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.versions: dict[int, Model] = {}
        self.latest: Model | None = None
        self.settled = False  # it has loaded, or failed to
        self._waiting: dict[Callable[[], None], None] = {}

    def when_settled(self, callback: Callable[[], None]) -> Callable[[], None]:
        self._waiting[callback] = None
        return lambda: self._waiting.pop(callback, None)

    def settle(self) -> None:
        self.settled = True
        waiting, self._waiting = self._waiting, {}
        for callback in waiting:
            callback()


class Engine:
    def __init__(self, sources: Sequence[Source], options: LoadOptions, limits: Limits) -> None:
        self._entries = {source.name: _Entry(source) for source in sources}
        self._options = options
        self._limits = limits
        self._templates = Templates()
        self._supervisors: list[Supervisor] = []
        self.loading = True
        self.metrics = metrics = CustomMetrics()
        questions = {
            "model_ready": self.is_ready,
            "metric_family": metrics.declare_family,
            "metric": metrics.declare,
            "metric_update": metrics.update,
            "metric_value": metrics.value,
        }
        self._services = Services(self.model, questions)  # type: ignore[arg-type]

    async def load(self, stop_at_failure: bool) -> bool:
        """Load every model, and log those that fail. Returns whether none did."""
        gpus = 0 if self._options.device == "cpu" else await machine.count_gpus()
        turns = asyncio.Semaphore(self._limits.load_threads)
        loads = [asyncio.create_task(self._load(e, gpus, turns)) for e in self._entries.values()]
        try:
            for load in asyncio.as_completed(loads):
                if not await load and stop_at_failure:
                    return False
            return all(load.result() for load in loads)
        finally:
            for task in loads:
                task.cancel()
            await asyncio.gather(*loads, return_exceptions=True)
            self.loading = False
            for entry in self._entries.values():
                entry.settle()

    def hurry(self) -> None:
        """The server is stopping: no batch should wait for requests that will not come."""
        for model in self._models():
            model.hurry()

    async def stop(self, patience: float) -> None:
        """Each idle model gets `patience` seconds to finalize. Busy workers are killed."""
        for model in self._models():
            model.refuse_all("the server is stopping")
        await asyncio.gather(*(supervisor.stop(patience) for supervisor in self._supervisors))
        await self._templates.close()

    def model(self, name: str, version: int | None) -> Model:
        """Without a version, the highest. Raises ServingError if it cannot take requests.

        A dialect uses its `spec` and its `submit`, and nothing else.
        """
        entry = self._entries.get(name)
        if entry is None:
            raise ServingError(f"There is no model `{clip(name)}`", Code.NOT_FOUND)
        model = entry.latest if version is None else entry.versions.get(version)
        if model is not None and model.down is None:
            return model
        if model is not None:
            raise ServingError(str(model.down), Code.UNAVAILABLE).about(name)
        if entry.versions:
            message = f"it has no version {version}; it serves {sorted(entry.versions)}"
            raise ServingError(message, Code.NOT_FOUND).about(name)
        if not entry.settled:
            # Triton opens its port only after loading, and scripts rely on that. Ours can wait.
            raise NotYetError(f"Model `{name}` is still loading", entry.when_settled)
        raise ServingError(
            f"Model `{name}` failed to load; the server's log says why", Code.UNAVAILABLE
        )

    def versions(self, name: str) -> list[int]:
        return sorted(self._entries[name].versions)

    def is_ready(self, name: str, version: int | None) -> bool:
        try:
            self.model(name, version)
        except ServingError:
            return False
        return True

    def all_ready(self) -> bool:
        return all(e.versions for e in self._entries.values()) and not any(
            m.down for m in self._models()
        )

    def statistics(self) -> list[tuple[ModelSpec, Stats]]:
        return [(model.spec, model.stats()) for model in self._models()]

    def _models(self) -> Iterator[Model]:
        for entry in self._entries.values():
            yield from entry.versions.values()

    async def _load(self, entry: _Entry, gpus: int, turns: asyncio.Semaphore) -> bool:
        name, own = entry.source.name, []
        async with turns:
            notice = asyncio.get_running_loop().call_later(
                _SLOW_LOAD, log.info, "Model `%s` is still loading", name
            )
            try:
                for artifact in entry.source.versions():
                    supervisor = Supervisor(
                        artifact, gpus, self._options, self._limits, self._templates, self._services
                    )
                    own.append(supervisor)
                    self._supervisors.append(supervisor)
                    await supervisor.start()
            except Exception as error:
                log.error(
                    "Model `%s` failed to load: %s",
                    name,
                    error,
                    exc_info=not isinstance(error, SetupError),
                )
                await asyncio.gather(
                    *(supervisor.stop(self._limits.load_timeout) for supervisor in own)
                )
            else:
                entry.versions = {s.model.spec.version: s.model for s in own}
                entry.latest = entry.versions[max(entry.versions)]
            finally:
                notice.cancel()
        entry.settle()
        return bool(entry.versions)
