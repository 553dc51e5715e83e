"""Keep one instance of a model running: replace its worker when that dies or is unhealthy."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from time import monotonic_ns

from modelport.core.errors import SetupError, without_paths
from modelport.engine.scheduling.scheduler import Scheduler
from modelport.engine.workers.forkserver import WorkerExitedError
from modelport.engine.workers.worker import Worker, workers_of
from modelport.system import memory
from modelport.system.tasks import Backoff, until

log = logging.getLogger(__name__)

_SETTLED = 1.0  # a worker that dies sooner than this, before any request, failed to start
_SAMPLE_INTERVAL = 10.0  # seconds, for a worker that grows with no request

# From the new worker's tolerance of failures, and whether it starts beside one that serves.
Start = Callable[[int, bool], Awaitable[Worker]]

_MAX_KILLED_STARTS = 3


class Supervisor:
    """The supervisor of one instance. It replaces the worker when that dies or is unhealthy."""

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
        self._backoff = Backoff(0.1, 10.0)
        self._tolerance = 1

    async def run(self, worker: Worker) -> None:
        """Supervise until cancelled. Requests wait for a replacement, unless its start fails."""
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
        """Wait until the worker is dead, or is unhealthy and can be replaced.

        Under a pinned scheduler it cannot be while its predecessor is still `retiring`.
        """
        while not worker.exited.is_set():
            worker.unhealthy.clear()
            if not worker.health.reason:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_SAMPLE_INTERVAL):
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
        how = await asyncio.shield(worker.exit_status)
        name, instance = worker.launch.name, worker.launch.instance
        text = f"Model `{name}`: the worker of instance {instance} {worker.timeout_message or how}"
        log.error("%s; starting another", text)
        self._scheduler.request_log.record_error(name, text)
        self._scheduler.counts.restarts += 1
        if lived < _SETTLED and not worker.began:
            self._backoff.fail()
        else:
            self._backoff.reset()

    def _report_unhealthy(self, worker: Worker) -> None:
        """Log it. If it never succeeded, requests may be to blame, so the next may fail more."""
        launch, health = worker.launch, worker.health
        log.warning(
            "Model `%s`: the worker of instance %s %s; replacing it",
            *(launch.name, launch.instance, health.reason),
        )
        self._scheduler.counts.recycles += 1
        self._backoff.reset()
        self._tolerance = 1 if health.has_succeeded else 2 * self._tolerance

    async def _start_beside(self, worker: Worker) -> Worker | None:
        """Start a replacement while the old worker serves. None if that must stop first."""
        model = self._scheduler
        if memory.available() < worker.health.baseline_memory:
            return None
        if model.pinned or any(
            not (i.stopped_dispatching or i.health.reason) for i in workers_of(model)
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
        await until(lambda: worker.exited.is_set() or not self._scheduler.needs(worker))
        self._scheduler.stop_dispatching(worker)
        await worker.stop(self._timeout, after_batch=True)
        self._started.discard(worker)

    async def _restart(self, old: Worker) -> Worker:
        """Start workers until one loads. Requests wait through a few that exit, as when killed."""
        attempts = 0
        while True:
            await asyncio.sleep(self._backoff.delay)
            try:
                return await self._start(self._tolerance, False)
            except SetupError as error:
                log.error(
                    "Model `%s` failed to restart: %s; trying again in %g s",
                    *(old.launch.name, error, self._backoff.fail()),
                )
                attempts += 1
                if attempts > _MAX_KILLED_STARTS or not isinstance(error, WorkerExitedError):
                    self._scheduler.on_restart_failed(old.index, without_paths(error.public))
