"""A model's queue, and the policy that cuts it into batches. It has no clock and does no I/O."""

import itertools
import sys
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from modelport.core.errors import Code, ServingError
from modelport.core.spec import Batching
from modelport.engine.scheduling.deadlines import DeadlinePolicy
from modelport.engine.scheduling.job import Job

_MOST_SKIPPED = 256  # how far a batch looks past requests of other shapes


class QueueLimits(NamedTuple):
    """What a queue may hold."""

    jobs: int = sys.maxsize
    bytes: int = sys.maxsize
    setting: str = "--max-queue-size"  # where `jobs` comes from

    def check(self, count: int, size: int, job: Job) -> None:
        """For a queue that holds `count` jobs of `size` bytes. An empty one takes any request."""
        if count >= self.jobs:
            raise queue_full(f"{self.jobs} requests; see {self.setting}")
        if count and size + job.size > self.bytes:
            raise queue_full(f"{self.bytes} bytes; see --max-queue-bytes")


class Batcher:
    def __init__(self, batching: Batching, limits: QueueLimits) -> None:
        self._batching = batching
        self._limits = limits
        self._max_jobs, self._max_bytes = limits.jobs, limits.bytes
        self._most_skipped = 1 if batching.ordered else _MOST_SKIPPED
        self.jobs: deque[Job] = deque()
        self.reserved: list[Job] = []  # they were sent ahead, and count as waiting
        self.bytes = 0
        self.next_expiry = 0  # no job's time in the queue is up before this; 0 for never

    def add(self, job: Job) -> None:
        """Raises if the queue is full."""
        size = self.bytes + job.size
        count = len(self.jobs) + len(self.reserved)
        if count >= self._max_jobs or size > self._max_bytes:
            self._limits.check(count, self.bytes, job)
        self.jobs.append(job)
        self.bytes = size

    def put_back(self, jobs: list[Job]) -> None:
        """These were accepted once, so they go to the front, full or not."""
        self.jobs.extendleft(reversed(jobs))
        self.bytes += sum(job.size for job in jobs)

    def remove(self, job: Job) -> None:
        self.jobs.remove(job)
        self.bytes -= job.size

    def expire(self, now: int) -> list[Job]:
        """Take out the jobs that have waited too long, and are to be refused."""
        return []

    def level(self, job: Job) -> int:
        """Its priority."""
        return 0

    def ahead_of(self, level: int) -> Iterable[Job]:
        """Those that would run before a new job of this level."""
        return itertools.chain(self.reserved, self.jobs)

    def full_batch(self) -> list[Job] | None:
        """The next batch, if no later request could change it."""
        batch: list[Job] = []
        rows, size, kind = 0, self._batching.size, self.jobs[0].batch_key
        for job in self.jobs:
            if job.alone or job.batch_key != kind or (batch and rows + job.rows > size):
                return None
            batch.append(job)
            if (rows := rows + job.rows) >= size:
                return batch
        return None

    def reserve(self, batch: list[Job]) -> None:
        """For the `full_batch`."""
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
        if first.alone or first.rows >= batching.size:
            self.bytes -= first.size
            return [jobs.popleft()]

        batch: list[Job] = []
        rows = skipped = at_preferred = 0
        kind, can_grow, size, preferred = first.batch_key, True, batching.size, batching.preferred
        for job in jobs:
            if job.alone or (job.batch_key is not kind and job.batch_key != kind):
                skipped += 1
                if skipped < self._most_skipped:
                    continue
            if rows + job.rows > size or skipped >= self._most_skipped:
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


def queue_full(limit: str) -> ServingError:
    message = f"its queue is full (the limit is {limit}); try again later"
    return ServingError(message, Code.UNAVAILABLE, retry_after=1)
