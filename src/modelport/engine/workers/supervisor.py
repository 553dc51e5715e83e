"""Keep one seat of a model filled: replace a worker that dies, or is worn."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from time import monotonic_ns

from modelport.core.errors import SetupError, without_paths
from modelport.engine.scheduling.scheduler import Scheduler
from modelport.engine.workers.worker import Worker, WorkerExitedError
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
        timeout: float,
    ) -> None:
        """`start` adds to `started`, and this takes from it. `timeout` is for a worker to stop.

        `obstacle` says why no worker can start any more, or is empty.
        """
        self._scheduler = model
        self._start = start
        self._obstacle = obstacle
        self._started = started
        self._timeout = timeout
        self._pause = 0.0
        self._tolerance = 1

    async def run(self, worker: Worker) -> None:
        """Until it is cancelled. Requests wait for a replacement, unless that fails to start."""
        clock = asyncio.get_running_loop().time
        retiring: asyncio.Task[None] | None = None
        async with asyncio.TaskGroup() as leaving:
            while True:
                began, fresh = clock(), None
                await self._until_unhealthy(worker, retiring)
                if worker.exited.is_set():
                    await self._report_exit(worker, clock() - began)
                else:
                    self._report_unhealthy(worker)
                    if fresh := await self._start_beside(worker):
                        retiring = leaving.create_task(self._retire(worker))
                    else:
                        await self._retire(worker)
                worker = fresh or await self._restart(worker)
                self._scheduler.add_worker(worker)

    async def _until_unhealthy(self, worker: Worker, retiring: asyncio.Task[None] | None) -> None:
        """Until the worker is dead, or is unfit and can be replaced.

        In a pinned pool it cannot be while its predecessor is still `retiring`.
        """
        while not worker.exited.is_set():
            worker.unhealthy.clear()
            if not worker.health.reason:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_WEIGH_EVERY):
                        await worker.unhealthy.wait()
                if worker.health.baseline_memory:
                    worker.health.sample_memory(worker.pid(), monotonic_ns())
            elif self._scheduler.pinned and retiring is not None and not retiring.done():
                await asyncio.sleep(0.1)
            elif obstacle := await self._obstacle():
                name, why = worker.launch.name, worker.health.reason
                log.error("Model `%s`: its worker %s, and is kept: %s", name, why, obstacle)
                await worker.exited.wait()
            elif worker.health.reason:
                return

    async def _report_exit(self, worker: Worker, lived: float) -> None:
        self._started.discard(worker)
        how = await asyncio.shield(worker.channel.process.exited)
        name, own = worker.launch.name, worker.launch.instance
        text = f"Model `{name}`: the worker of instance {own} {worker.overran or how}"
        log.error("%s; starting another", text)
        self._scheduler.request_log.record_error(name, text)
        self._scheduler.counts.restarts += 1
        self._pause = _longer(self._pause) if lived < _SETTLED and not worker.began else 0

    def _report_unhealthy(self, worker: Worker) -> None:
        """If it never answered at all, the requests may be to blame, so the next gets longer."""
        launch, health = worker.launch, worker.health
        log.warning(
            "Model `%s`: the worker of instance %s %s; replacing it",
            *(launch.name, launch.instance, health.reason),
        )
        self._scheduler.counts.recycles += 1
        self._pause, self._tolerance = 0, 1 if health.has_succeeded else 2 * self._tolerance

    async def _start_beside(self, worker: Worker) -> Worker | None:
        """The old worker serves meanwhile, unless another can. None if it must go first."""
        model = self._scheduler
        if memory.available() < worker.health.baseline_memory:
            return None
        if model.pinned or any(
            not (i.stopped_dispatching or i.health.reason) for i in model.workers
        ):
            model.cordon(worker)
        try:
            fresh = await self._start(self._tolerance, True)
        except SetupError as error:  # as when there is room for only one on its GPU
            log.warning("Model `%s` starts only once that has gone: %s", model.spec.name, error)
            return None
        model.cordon(worker)
        return fresh

    async def _retire(self, worker: Worker) -> None:
        """Stop the worker once its requests and its sequences have ended, however long that is."""
        self._scheduler.cordon(worker)
        while self._scheduler.needs(worker) and not worker.exited.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        self._scheduler.stop_dispatching(worker)
        await worker.stop(self._timeout, after_batch=True)
        self._started.discard(worker)

    async def _restart(self, old: Worker) -> Worker:
        """Requests wait through a few starts that are cut short, since those may be kills."""
        timeout = _CUT_STARTS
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
                if not (timeout > 0 and isinstance(error, WorkerExitedError)):
                    self._scheduler.on_restart_failed(old.index, without_paths(error.public))
                timeout -= 1


def _longer(pause: float) -> float:
    return min(max(2 * pause, _FIRST_PAUSE), _LONGEST_PAUSE)
