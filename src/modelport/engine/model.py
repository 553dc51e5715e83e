"""One version of a model at work: admit a request, hand it to an instance, and end it once."""

import asyncio
import time
from dataclasses import dataclass
from time import monotonic_ns

from modelport.core.admission import Admission
from modelport.core.errors import Code, ServingError
from modelport.core.messages import Request, Response
from modelport.core.spec import ModelSpec
from modelport.engine.batcher import Batcher
from modelport.engine.instance import Instance
from modelport.engine.job import Deliver, Job
from modelport.engine.stats import Compute, Stats


@dataclass(frozen=True)
class Limits:
    max_queue_size: int
    max_queue_bytes: int
    load_timeout: float
    load_threads: int  # how many models load at once
    replay: bool  # whether a request may run a second time


class Model:
    spec: ModelSpec

    def __init__(self, limits: Limits, size: int) -> None:
        self._limits = limits
        self._loop = asyncio.get_running_loop()
        self.size = size  # how many instances it should have
        self.instances: list[Instance] = []
        self.down: str | None = None  # why it takes no requests
        self._idle: list[Instance] = []
        self._stats = Stats()
        self._planned = False
        self._timer: asyncio.TimerHandle | None = None
        self._hurry = False

    def describe(self, spec: ModelSpec) -> None:
        """Called once, when the first worker has opened the model."""
        self.spec = spec
        self._admission = Admission(spec)
        self._queue = Batcher(
            spec.batching, self._limits.max_queue_size, self._limits.max_queue_bytes
        )

    def stats(self) -> Stats:
        self._stats.pending, self._stats.pending_bytes = len(self._queue.jobs), self._queue.bytes
        return self._stats

    def submit(self, request: Request, deliver: Deliver) -> Job:
        """Either raises ServingError, or takes the request and owes it a final response."""
        try:
            rows, kind = self._admission.check(request)
            job = Job(self, request, deliver, rows, kind, monotonic_ns())
            self._queue.add(job)
        except ServingError as error:
            if error.code == Code.UNAVAILABLE:
                self._stats.failures["REJECTED"] += 1
            raise error.about(self.spec.name) from None
        if self._idle:
            if rows * len(self._queue.jobs) >= self.spec.batching.size:
                self._dispatch()
            elif not self._planned:
                # No wait is added: this only lets requests that were read together run together.
                self._planned = True
                self._loop.call_soon(self._dispatch)
        return job

    def cancel(self, job: Job, reason: str = "CANCELED") -> None:
        if job.ended:
            return
        job.ended, job.request.inputs = True, []
        self._count_failure(job, reason, monotonic_ns())
        if job.instance is None:
            self._queue.remove(job)
        else:
            job.instance.cancel(job)

    def hurry(self) -> None:
        """From now on no batch waits for more requests."""
        self._hurry = True
        self._dispatch()

    def add(self, instance: Instance) -> None:
        if instance.gone.is_set():  # it died while its siblings were loading
            return
        self.instances.append(instance)
        self._idle.append(instance)
        self.down = None
        self._dispatch()

    def finish(
        self,
        instance: Instance,
        batch: list[Job],
        responses: list[Response | None],
        raised: bool,
        durations: tuple[int, int, int],
    ) -> None:
        """An instance has run a batch. If the batch raised, its requests run again, one by one."""
        ended, again = [], []
        for job, response in zip(batch, responses, strict=True):
            if response is not None and instance.held.pop(job.request.key, None) is not None:
                if raised and len(batch) > 1 and self._may_repeat(job):
                    again.append(job)
                else:
                    ended.append((job, response))
        if again:
            self._repeat(again)
        self._idle.append(instance)
        self._dispatch()  # first, so that the worker runs while the answers are written

        stats, now, succeeded = self._stats, monotonic_ns(), 0
        for job, response in ended:
            succeeded += response.error is None and not job.ended
            self.answer(job, response, now)
        succeeded += responses.count(None)
        stats.last_inference = time.time()
        if succeeded:
            stats.compute.add(durations, succeeded)
            stats.execution.observe(sum(durations))
            rows = sum([job.rows for job in batch])
            if rows not in stats.by_batch_size:
                stats.by_batch_size[rows] = Compute()
            stats.by_batch_size[rows].add(durations)

    def answer(self, job: Job, response: Response, now: int) -> None:
        if job.ended:
            return
        if response.final:
            job.ended, job.request.inputs = True, []
            if response.error is None:
                stats = self._stats
                stats.rows += job.rows
                stats.request.observe(now - job.arrived)
                stats.queue.observe(job.started - job.arrived)
            else:
                self._count_failure(job, "BACKEND", now)
        job.deliver(response)

    def lose(self, instance: Instance) -> None:
        """An instance is gone. What it held runs again, so only a request that kills it fails."""
        for members in (self.instances, self._idle):
            if instance in members:
                members.remove(instance)
        held = list(instance.held.values())
        instance.held.clear()
        again = [job for job in held if self._may_repeat(job)]
        self._repeat(again)
        error = ServingError("its worker died while running this request", Code.INTERNAL)
        for job in held:
            if job.instance is instance:
                self.answer(job, Response(error=error.about(self.spec.name)), monotonic_ns())
        self._dispatch()

    def refuse_all(self, reason: str) -> None:
        """End every request that is queued or running, and take no more."""
        self.down = reason
        error = ServingError(reason, Code.UNAVAILABLE).about(self.spec.name)
        running = [job for instance in self.instances for job in instance.held.values()]
        for job in [*self._queue.jobs, *running]:
            if not job.ended:
                self.cancel(job, "OTHER")
                job.deliver(Response(error=error))

    def _may_repeat(self, job: Job) -> bool:
        return self._limits.replay and job.repeatable and not job.alone and not job.ended

    def _repeat(self, jobs: list[Job]) -> None:
        for job in jobs:
            job.alone, job.instance = True, None
        self._queue.put_back(jobs)

    def _count_failure(self, job: Job, reason: str, now: int) -> None:
        self._stats.failures[reason] += 1
        self._stats.failure_ns += now - job.arrived

    def _dispatch(self) -> None:
        self._planned = False
        while self._idle and self._queue.jobs:
            now = monotonic_ns()
            batch = self._queue.take(now, self._hurry)
            if isinstance(batch, int):
                if self._timer is None:  # the loop's timers count whole milliseconds
                    self._timer = self._loop.call_later(
                        max(0.001, (batch - now) / 1e9), self._on_timer
                    )
                return
            self._idle.pop(0).run(batch, now)

    def _on_timer(self) -> None:
        self._timer = None
        self._dispatch()
