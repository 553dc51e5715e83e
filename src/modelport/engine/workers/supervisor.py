"""Keep one seat of a model filled: replace a worker that dies, or is worn."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from time import monotonic_ns

from modelport.core.errors import SetupError, without_paths
from modelport.engine.scheduling.scheduler import Scheduler
from modelport.engine.workers.worker import Worker
from modelport.system import memory

log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0  # seconds between starts that keep failing
_SETTLED = 1.0  # a worker that dies sooner than this, before any request, failed to start
_WEIGH_EVERY = 10.0  # seconds, for a worker that grows with no request

# From the new worker's tolerance of failures, and whether it starts beside one that serves.
Start = Callable[[int, bool], Awaitable[Worker]]

_CUT_STARTS = 3


class Supervisor:
    """The supervisor of one instance. It replaces the worker when that dies or is unfit."""

    def __init__(
        self,
        model: Scheduler,
        start: Start,
        obstacle: Callable[[], Awaitable[str]],
        started: set[Worker],
        patience: float,
    ) -> None:
        """`start` adds to `started`, and this takes from it. `patience` is for a worker to stop.

        `obstacle` says why no worker can start any more, or is empty.
        """
        self._model = model
        self._start = start
        self._obstacle = obstacle
        self._started = started
        self._patience = patience
        self._pause = 0.0
        self._tolerance = 1

    async def keep(self, instance: Worker) -> None:
        """Until it is cancelled. Requests wait for a replacement, unless that fails to start."""
        clock = asyncio.get_running_loop().time
        retiring: asyncio.Task[None] | None = None
        async with asyncio.TaskGroup() as leaving:
            while True:
                began, fresh = clock(), None
                await self._until_unfit(instance, retiring)
                if instance.gone.is_set():
                    await self._bury(instance, clock() - began)
                else:
                    self._report(instance)
                    if fresh := await self._start_beside(instance):
                        retiring = leaving.create_task(self._retire(instance))
                    else:
                        await self._retire(instance)
                instance = fresh or await self._restart(instance)
                self._model.add(instance)

    async def _until_unfit(self, instance: Worker, retiring: asyncio.Task[None] | None) -> None:
        """Until the worker is dead, or is unfit and can be replaced.

        In a pinned pool it cannot be while its predecessor is still `retiring`.
        """
        while not instance.gone.is_set():
            instance.unfit.clear()
            if not instance.wear.why:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_WEIGH_EVERY):
                        await instance.unfit.wait()
                if instance.wear.usual:
                    instance.wear.weigh(instance.pid(), monotonic_ns())
            elif self._model.pinned and retiring is not None and not retiring.done():
                await asyncio.sleep(0.1)
            elif obstacle := await self._obstacle():
                name, why = instance.launch.name, instance.wear.why
                log.error("Model `%s`: its worker %s, and is kept: %s", name, why, obstacle)
                await instance.gone.wait()
            elif instance.wear.why:
                return

    async def _bury(self, instance: Worker, lived: float) -> None:
        self._started.discard(instance)
        how = await asyncio.shield(instance.link.process.exited)
        name, own = instance.launch.name, instance.launch.instance
        text = f"Model `{name}`: the worker of instance {own} {instance.overran or how}"
        log.error("%s; starting another", text)
        self._model.observer.note(name, text)
        self._model.counts.restarts += 1
        self._pause = _longer(self._pause) if lived < _SETTLED and not instance.began else 0

    def _report(self, instance: Worker) -> None:
        """If it never answered at all, the requests may be to blame, so the next gets longer."""
        launch, wear = instance.launch, instance.wear
        log.warning(
            "Model `%s`: the worker of instance %s %s; replacing it",
            *(launch.name, launch.instance, wear.why),
        )
        self._model.counts.renewals += 1
        self._pause, self._tolerance = 0, 1 if wear.has_answered else 2 * self._tolerance

    async def _start_beside(self, instance: Worker) -> Worker | None:
        """The old worker serves meanwhile, unless another can. None if it must go first."""
        model = self._model
        if memory.available() < instance.wear.usual:
            return None
        if model.pinned or any(not (i.dismissed or i.wear.why) for i in model.instances):
            model.drain(instance)
        try:
            fresh = await self._start(self._tolerance, True)
        except SetupError as error:  # as when there is room for only one on its GPU
            log.warning("Model `%s` starts only once that has gone: %s", model.spec.name, error)
            return None
        model.drain(instance)
        return fresh

    async def _retire(self, instance: Worker) -> None:
        """Stop the worker once its requests and its sequences have ended, however long that is."""
        self._model.drain(instance)
        while self._model.needs(instance) and not instance.gone.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        self._model.dismiss(instance)
        await instance.stop(self._patience, after_batch=True)
        self._started.discard(instance)

    async def _restart(self, old: Worker) -> Worker:
        """Requests wait through a few starts that are cut short, since those may be kills."""
        patience = _CUT_STARTS
        while True:
            await asyncio.sleep(self._pause)
            try:
                return await self._start(self._tolerance, False)
            except SetupError as error:
                self._pause = _longer(self._pause)
                log.error(
                    "Model `%s` failed to restart: %s; trying again in %g s",
                    *(old.launch.name, error, self._pause),
                )
                if not (patience > 0 and str(error).endswith("while loading")):
                    self._model.stall(old.seat, without_paths(error.public))
                patience -= 1


def _longer(pause: float) -> float:
    return min(max(2 * pause, _FIRST_PAUSE), _LONGEST_PAUSE)
