"""The pool of a model whose requests are independent: one queue feeds every instance."""

from time import monotonic_ns

from modelport.core.errors import Code, ServingError
from modelport.core.messages import Response
from modelport.core.spec import ModelSpec
from modelport.engine.batcher import Batcher
from modelport.engine.job import Job
from modelport.engine.model import Shared
from modelport.engine.pool import Pool
from modelport.engine.priorities import RankedBatcher


class BatchPool(Pool):
    _queue: Batcher

    def __init__(self, spec: ModelSpec, shared: Shared, size: int) -> None:
        batching, limits = spec.batching, shared.limits
        super().__init__(spec, shared, size, batching.ordered)
        kind = RankedBatcher if RankedBatcher.is_needed(batching) else Batcher
        self._queue = kind(batching, limits.room)
        self._replay = limits.replay

    def _accept(self, job: Job) -> None:
        queue = self._queue
        queue.add(job)
        if self._idle:
            if job.rows * len(queue.jobs) >= self.spec.batching.size:
                self._dispatch()
            elif not self._planned:
                self._dispatch_soon()
        elif queue.next_deadline:
            self._dispatch_at(queue.next_deadline)

    def _dequeue(self, job: Job) -> None:
        self._queue.remove(job)

    def _repeat(self, jobs: list[Job]) -> list[Job]:
        again, others = [], []
        for job in jobs:
            if self._replay and job.repeatable and not job.ended:
                job.alone, job.instance = True, None
                again.append(job)
            else:
                others.append(job)
        self._queue.put_back(again)
        return others

    def _dispatch(self) -> None:
        self._planned = False
        queue = self._queue
        if queue.next_deadline:
            self._expire()
        while self._idle and queue.jobs:
            now = monotonic_ns()
            batch = queue.take(now, self._hurry)
            if isinstance(batch, int):
                self._dispatch_at(batch)
                return
            self._run(self._idle[0], batch, now)

    def _expire(self) -> None:
        for job in self._queue.expire(monotonic_ns()):
            waited = (job.deadline - job.arrived) // 1000
            message = f"the request's timeout expired after {waited} microseconds in the queue"
            error = ServingError(message, Code.UNAVAILABLE).about(self.spec.name)
            self._decide(job, Response(error=error))
        if self._queue.next_deadline:
            self._dispatch_at(self._queue.next_deadline)
