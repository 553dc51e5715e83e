"""A model's queue, and the policy that cuts it into batches. It has no clock and does no I/O."""

import itertools
from collections import deque
from collections.abc import Iterable

from modelport.core.spec import Batching
from modelport.engine.limits import QueueLimits
from modelport.engine.scheduling.deadlines import DeadlinePolicy
from modelport.engine.scheduling.job import Job

_MAX_SKIPPED = 256  # how far a batch looks past requests of other shapes


class Batcher:
    """A first-in, first-out queue of jobs, from which batches are taken."""

    def __init__(self, batching: Batching, limits: QueueLimits) -> None:
        self._batching = batching
        self._limits = limits
        self._max_jobs, self._max_bytes = limits.jobs, limits.bytes
        self._max_skipped = 1 if batching.ordered else _MAX_SKIPPED
        self.jobs: deque[Job] = deque()
        self.reserved: list[Job] = []  # prefetched, and still counted as waiting
        self.bytes = 0
        self.next_expiry = 0  # no job's time in the queue is up before this; 0 for never

    def add(self, job: Job) -> None:
        """Queue a job, or raise if the queue is full."""
        size = self.bytes + job.size
        count = len(self.jobs) + len(self.reserved)
        if count >= self._max_jobs or size > self._max_bytes:
            self._limits.check(count, self.bytes, job.size)
        self.jobs.append(job)
        self.bytes = size

    def put_back(self, jobs: list[Job]) -> None:
        """Put jobs at the head of the queue. They were accepted once, so it may overflow."""
        self.jobs.extendleft(reversed(jobs))
        self.bytes += sum(job.size for job in jobs)

    def remove(self, job: Job) -> None:
        self.jobs.remove(job)
        self.bytes -= job.size

    def expire(self, now: int) -> list[Job]:
        """Take out the jobs that have waited too long, and are to be rejected."""
        return []

    def level(self, job: Job) -> int:
        """The job's priority level."""
        return 0

    def ahead_of(self, level: int) -> Iterable[Job]:
        """Those that would run before a new job of this level."""
        return itertools.chain(self.reserved, self.jobs)

    def full_batch(self) -> list[Job] | None:
        """The next batch, if no later request could change it."""
        batch: list[Job] = []
        rows, size, batch_key = 0, self._batching.size, self.jobs[0].batch_key
        for job in self.jobs:
            if job.runs_alone or job.batch_key != batch_key or (batch and rows + job.rows > size):
                return None
            batch.append(job)
            if (rows := rows + job.rows) >= size:
                return batch
        return None

    def reserve(self, batch: list[Job]) -> None:
        """Mark the `full_batch` as prefetched."""
        self.reserved += [self.jobs.popleft() for _ in batch]

    def release(self, batch: list[Job]) -> None:
        """Reserved jobs now run, or are about to be put back."""
        start = self.reserved.index(batch[0])
        del self.reserved[start : start + len(batch)]
        self.bytes -= sum([job.size for job in batch])

    def take(
        self, now: int, draining: bool = False, deadlines: DeadlinePolicy | None = None
    ) -> list[Job] | int:
        """The next batch, or the time at which to ask again. The queue must not be empty.

        The first request is always in the batch, so no shape starves. Only a config's
        `max_queue_delay_microseconds` makes a batch wait, and `draining` overrides that.
        `deadlines` may cut a batch, or its wait, short.
        """
        jobs, batching = self.jobs, self._batching
        first = jobs[0]
        if first.runs_alone or first.rows >= batching.size:
            self.bytes -= first.size
            return [jobs.popleft()]

        batch: list[Job] = []
        rows = skipped = at_preferred = 0
        batch_key, size, preferred = first.batch_key, batching.size, batching.preferred
        can_grow = True
        for job in jobs:
            if job.runs_alone or (job.batch_key is not batch_key and job.batch_key != batch_key):
                skipped += 1
                if skipped < self._max_skipped:
                    continue
            if rows + job.rows > size or skipped >= self._max_skipped:
                can_grow = False
                break
            batch.append(job)
            rows += job.rows
            if rows in preferred:
                at_preferred = len(batch)

        due = batching.delay_ns and batching.delay_ns + min([job.arrived for job in batch])
        if deadlines is not None:
            can_grow &= not deadlines.trim(batch, now)
            due = due and deadlines.latest_start(batch, due)
        overdue = batching.delay_ns and now >= due
        if at_preferred and not overdue:
            del batch[at_preferred:]
        elif now < due and can_grow and not skipped and not draining:
            enough = preferred[-1] if preferred else size
            if rows < enough:
                return due
        for job in batch:
            jobs.remove(job)  # found at or near the front
            self.bytes -= job.size
        return batch
