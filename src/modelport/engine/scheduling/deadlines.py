"""Which requests can meet their deadlines, and in what batches. It has no clock."""

import math
from collections.abc import Callable, Hashable, Iterable, Sized
from dataclasses import dataclass
from typing import Protocol

from modelport.core.errors import Code, ServingError
from modelport.engine.scheduling.job import Job
from modelport.engine.scheduling.latency import LatencyEstimator

_SECOND = 10**9
_TRIAL = _SECOND  # an idle model tries a request that seems too slow this often
_JITTER = 2_000_000
# A forecast walks the queue. It is kept for this long for each request in it, which holds
# forecasts to a tenth of the server's time, however long the queue is.
_KEPT_PER_JOB = 20_000
_MAX_FORECASTS = 8

Running = Callable[[], list[tuple[int, int] | None]]  # each instance's batch: its start and rows


class _Queue(Protocol):
    @property
    def jobs(self) -> Sized: ...

    def level(self, job: Job) -> int: ...

    def ahead_of(self, level: int) -> Iterable[Job]: ...


def passed() -> ServingError:
    return ServingError("the request's deadline has passed", Code.DEADLINE_EXCEEDED)


def _padded(cost: int) -> int:
    return cost + cost // 8 + _JITTER


@dataclass(slots=True)
class _Batch:
    index: int
    start: int
    rows: int = 0
    cost: int = 0
    deadline: float = math.inf  # the earliest of its requests'


class _Forecast:
    """The queue, cut into batches as the batcher will cut it."""

    def __init__(self, latency: LatencyEstimator, size: int, free: list[int], now: int) -> None:
        self._latency = latency
        self._size = size
        self._free = free  # when each instance will have run all that is planned for it
        self._open: dict[Hashable, _Batch] = {}
        self.made = now

    def plan(self, job: Job) -> tuple[_Batch, int]:
        """The batch that it would be in, and what that would then cost."""
        batch = None if job.runs_alone else self._open.get(job.batch_key)
        if batch is not None and batch.rows + job.rows <= self._size:
            cost = self._latency.estimate(batch.rows + job.rows)
            if batch.start + _padded(cost) <= batch.deadline or cost <= batch.cost:
                return batch, cost
        start = min(self._free)
        return _Batch(self._free.index(start), start), self._latency.estimate(job.rows)

    def add(self, job: Job, batch: _Batch, cost: int) -> None:
        self._free[batch.index] += cost - batch.cost
        batch.rows, batch.cost = batch.rows + job.rows, cost
        batch.deadline = min(batch.deadline, job.request.deadline or math.inf)
        if not job.runs_alone:
            self._open[job.batch_key] = batch


class DeadlinePolicy:
    """Rejects requests that would miss their deadlines, and cuts batches so that others don't."""

    def __init__(self, size: int, running: Running) -> None:
        """`size` is the most rows in a batch."""
        self.latency = LatencyEstimator()
        self._size = size
        self._running = running
        self._forecasts: dict[int, _Forecast] = {}  # by priority level

    def admit(self, job: Job, queue: _Queue, idle: bool) -> None:
        """Raise if the job, which is not yet in the queue, would be late.

        A third is added to its wait. That is what keeps accepted requests on time when batches
        vary, or the client's network is slow (benchmark `overload`).
        """
        latency, now = self.latency, job.arrived
        left = job.request.deadline - now
        turns = 2 * (len(queue.jobs) + 2)
        if turns * latency.longest < left or turns * latency.slowest() < left:
            return
        if idle and not queue.jobs:
            self._forecasts.clear()
            if latency.fastest() > left:
                if now - latency.learned < _TRIAL:
                    raise _late(0, latency.fastest(), left)
                latency.mark_stale()
            return
        forecast = self._forecast(job, queue)
        batch, cost = forecast.plan(job)
        wait = max(0, batch.start - now)
        if wait + wait // 3 + _padded(cost) > left:
            raise _late(wait, cost, left)
        forecast.add(job, batch, cost)

    def is_far(self, batch: list[Job], now: int) -> bool:
        """Whether the deadlines are so far off that no estimate could matter (benchmark `w2`)."""
        rows = max(self._size, batch[0].rows)
        horizon = now + _padded(4 * rows * self.latency.longest)
        return not any(0 < job.request.deadline < horizon for job in batch)

    def is_too_late(self, job: Job, now: int) -> bool:
        if job.request.deadline > now + self.latency.longest:
            return False
        return 0 < job.request.deadline < now + self.latency.fastest()

    def trim(self, batch: list[Job], now: int) -> bool:
        """Leave out the last requests, if that lets the first be on time. Says whether it did."""
        if self.is_far(batch, now):
            return False
        estimate, rows, deadline = self.latency.estimate, 0, math.inf
        alone = estimate(batch[0].rows)
        for count, job in enumerate(batch):
            rows += job.rows
            cost = estimate(rows)
            if now + _padded(cost) > deadline and cost > _padded(alone):
                del batch[count:]
                return True
            deadline = min(deadline, job.request.deadline or math.inf)
        return False

    def can_follow(self, batch: list[Job], running: tuple[int, int] | None, now: int) -> bool:
        """Whether all of a batch will be on time after the one that is `running`."""
        if self.is_far(batch, now):
            return True
        cost = _padded(self.latency.estimate(sum(job.rows for job in batch)))
        end = self._free_at(running, now) + cost
        return not any(0 < job.request.deadline < end for job in batch)

    def latest_start(self, batch: list[Job], due: int) -> int:
        """When to start a batch that would wait until `due`. It uses half of its spare time."""
        cost = _padded(self.latency.estimate(sum(job.rows for job in batch)))
        timed = (job for job in batch if job.request.deadline)
        return min([due, *((job.arrived + job.request.deadline - cost) // 2 for job in timed)])

    def _forecast(self, job: Job, queue: _Queue) -> _Forecast:
        level, now = queue.level(job), job.arrived
        forecast = self._forecasts.get(level)
        if forecast is None or now - forecast.made > len(queue.jobs) * _KEPT_PER_JOB:
            free = [self._free_at(batch, now) for batch in self._running()] or [now]
            forecast = _Forecast(self.latency, self._size, free, now)
            for other in queue.ahead_of(level):
                forecast.add(other, *forecast.plan(other))
            if len(self._forecasts) >= _MAX_FORECASTS:
                self._forecasts.clear()
            self._forecasts[level] = forecast
        return forecast

    def _free_at(self, batch: tuple[int, int] | None, now: int) -> int:
        """When the worker should be free. A batch that is t late is assumed to need t more."""
        return now + abs(batch[0] + self.latency.estimate(batch[1]) - now) if batch else now


def _late(wait: int, cost: int, left: int) -> ServingError:
    """No other server would do better with a request that is late even with no wait."""
    return ServingError(
        f"it would miss the request's deadline, which is {left / 1e6:.0f} ms away: a batch takes "
        f"about {cost / 1e6:.0f} ms, after a wait of about {wait / 1e6:.0f} ms",
        Code.DEADLINE_EXCEEDED if cost > left else Code.UNAVAILABLE,
        status=503,
        retry_after=wait // _SECOND + 1,
    )
