"""The pool of a model whose requests are independent: one queue feeds every instance."""

import logging
from collections.abc import Collection
from time import monotonic_ns

from modelport.core.errors import Code, ServingError
from modelport.core.messages import Response
from modelport.core.spec import ModelSpec
from modelport.engine.scheduling.batcher import Batcher
from modelport.engine.scheduling.deadlines import DeadlinePolicy
from modelport.engine.scheduling.job import Job
from modelport.engine.scheduling.model import EngineContext
from modelport.engine.scheduling.priority import PriorityBatcher
from modelport.engine.scheduling.retries import RetryBudget
from modelport.engine.scheduling.scheduler import Scheduler
from modelport.engine.workers.worker import Worker

log = logging.getLogger(__name__)


class DynamicBatchScheduler(Scheduler):
    _queue: Batcher

    def __init__(self, spec: ModelSpec, shared: EngineContext, size: int, replay: bool) -> None:
        """`replay` says whether a request that has begun may run again."""
        batching, limits = spec.batching, shared.limits
        super().__init__(spec, shared, size, batching.ordered)
        kind = PriorityBatcher if PriorityBatcher.is_needed(batching) else Batcher
        self._queue = kind(batching, limits.room)
        self._replay = replay
        self._reruns = RetryBudget()
        self._deadlines = DeadlinePolicy(batching.size, self._running)
        self._learn = self._deadlines.costs.learn
        self._timed = False  # whether a request with a deadline may be in the queue
        # Whether the head of the queue is sure to be the next batch, once it fills one.
        self._sends_ahead = (
            kind is Batcher
            and not (batching.ordered or spec.streams)
            and batching.preferred[-1:] in ((), (batching.size,))
        )

    def dismiss(self, instance: Worker) -> None:
        super().dismiss(instance)
        if self._recall_from(instance):
            self._dispatch()

    def lose(self, instance: Worker) -> None:
        if not self._recall_from(instance) and instance.ahead is not None:
            self._turn_to_next(instance, monotonic_ns())  # it may have died of that one
        self._queue.put_back(instance.take_unbegun())
        if held := list(instance.held.values()):
            reran = any(job.alone and not job.repeatable for job in held)
            now = monotonic_ns()
            if len(held) == 1 and now < self._reruns.wary_until:
                held[0].repeatable = False
            if self._replay and self._reruns.note_death(reran, now):
                log.warning(
                    "Model `%s`: requests keep killing its workers, so for now each runs alone, "
                    "and only once",
                    self.spec.name,
                )
        super().lose(instance)

    def _accept(self, job: Job) -> None:
        queue = self._queue
        if job.request.deadline:
            try:
                self._deadlines.admit(job, queue, bool(self._idle))
            except ServingError:
                self.counts.shed += 1
                raise
            self._timed = True
        queue.add(job)
        full = job.rows * len(queue.jobs) >= self.spec.batching.size
        if self._idle:
            if full:
                self._dispatch()
            elif not self._planned:
                self._dispatch_soon()
        elif queue.next_expiry:
            self._dispatch_at(queue.next_expiry)
        elif full and self._sends_ahead and not self._planned:
            self._dispatch_soon()

    def _queued(self) -> tuple[Collection[Job], int]:
        return self._queue.jobs, self._queue.bytes

    def _dequeue(self, job: Job) -> None:
        if job in self._queue.reserved:
            instance = next(each for each in self.instances if job in (each.ahead or ()))
            if not self._recall_from(instance):
                return
            self._dispatch_soon()
        self._queue.remove(job)

    def _turn_to_next(self, instance: Worker, now: int) -> None:
        if instance.ahead is None:
            super()._turn_to_next(instance, now)
        else:
            self._queue.release(instance.ahead)
            instance.go_ahead(now)

    def _recall_from(self, instance: Worker) -> bool:
        if (batch := instance.recall()) is None:
            return False
        self._queue.release(batch)
        self._queue.put_back(batch)
        self._timed = True
        return True

    def _send_ahead(self) -> None:
        """Only with a batch for each instance, or the first to be free would want it back."""
        queue, now = self._queue, monotonic_ns()
        takers = [instance for instance in self.instances if instance.takes_ahead]
        wanted = len(takers) * max(1, self.spec.batching.size)
        if queue.jobs[0].rows * len(queue.jobs) < wanted or now < self._reruns.wary_until:
            return
        for instance in sorted(takers, key=lambda instance: instance.began):
            if not queue.jobs or (batch := queue.full_batch()) is None:
                return
            if self._timed and not self._deadlines.can_follow(batch, _running(instance), now):
                return
            queue.reserve(batch)
            instance.send_ahead(batch)

    def _repeat(self, jobs: list[Job]) -> list[Job]:
        again, others = [], []
        for job in jobs:
            if self._replay and job.repeatable and not job.ended:
                job.alone, job.instance = True, None
                again.append(job)
            else:
                others.append(job)
        self._queue.put_back(again)
        self.counts.reruns += len(again)
        self._timed = True
        return others

    def _dispatch(self) -> None:
        self._planned = False
        queue = self._queue
        if queue.next_expiry:
            self._expire()
        if self._idle and queue.reserved:
            for instance in sorted(self.instances, key=lambda instance: -instance.began):
                self._recall_from(instance)
        while self._idle and queue.jobs:
            now = monotonic_ns()
            if self._timed:
                self._drop_hopeless(now)
            if now < self._reruns.wary_until:
                queue.jobs[0].alone = True
            batch = queue.take(now, self._hurry, self._deadlines if self._timed else None)
            if isinstance(batch, int):
                self._dispatch_at(batch)
                return
            self._run(self._idle[0], batch, now)
        if not queue.jobs:
            self._timed = False
        elif self._sends_ahead:
            self._send_ahead()

    def _running(self) -> list[tuple[int, int] | None]:
        return [_running(instance) for instance in self.instances if not instance.dismissed]

    def _drop_hopeless(self, now: int) -> None:
        """The last job runs in any case: it holds nobody up, and the estimate may be wrong."""
        queue = self._queue
        while len(queue.jobs) > 1 and self._deadlines.is_hopeless(job := queue.jobs[0], now):
            queue.remove(job)
            self.counts.late += 1
            message = "the request's deadline would pass before its batch could end"
            error = ServingError(message, Code.DEADLINE_EXCEEDED).about(self.spec.name)
            self._decide(job, Response(error=error))

    def _expire(self) -> None:
        for job in self._queue.expire(monotonic_ns()):
            waited = (job.expiry - job.arrived) // 1000
            message = f"the request's timeout expired after {waited} microseconds in the queue"
            error = ServingError(message, Code.UNAVAILABLE).about(self.spec.name)
            self._decide(job, Response(error=error))
        if self._queue.next_expiry:
            self._dispatch_at(self._queue.next_expiry)


def _running(instance: Worker) -> tuple[int, int] | None:
    return (instance.began, sum(job.rows for job in instance.batch)) if instance.batch else None
