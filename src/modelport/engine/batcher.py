"""A model's queue, and the policy that cuts it into batches. It has no clock and does no I/O."""

from collections import deque

from modelport.core.errors import Code, ServingError
from modelport.core.spec import Batching
from modelport.engine.job import Job

_MOST_SKIPPED = 256  # how far a batch looks past requests of other shapes


class Batcher:
    def __init__(self, batching: Batching, max_jobs: int, max_bytes: int) -> None:
        self._batching = batching
        self._max_jobs = batching.max_queue or max_jobs
        self._max_bytes = max_bytes
        self.jobs: deque[Job] = deque()
        self.bytes = 0

    def add(self, job: Job) -> None:
        """Raises if the queue is full. An empty queue takes a request of any size."""
        if len(self.jobs) >= self._max_jobs:
            setting = (
                "max_queue_size in its config" if self._batching.max_queue else "--max-queue-size"
            )
            raise _full(f"{self._max_jobs} requests; see {setting}")
        if self.jobs and self.bytes + job.size > self._max_bytes:
            raise _full(f"{self._max_bytes} bytes; see --max-queue-bytes")
        self.jobs.append(job)
        self.bytes += job.size

    def put_back(self, jobs: list[Job]) -> None:
        """These were accepted once, so they go to the front, full or not."""
        self.jobs.extendleft(reversed(jobs))
        self.bytes += sum(job.size for job in jobs)

    def remove(self, job: Job) -> None:
        self.jobs.remove(job)
        self.bytes -= job.size

    def take(self, now: int, hurry: bool = False) -> list[Job] | int:
        """The next batch, or the time at which to ask again. The queue must not be empty.

        The oldest request is always in the batch, so none starves. Only a config's
        `max_queue_delay_microseconds` makes a batch wait, and `hurry` overrides that.
        """
        jobs, batching = self.jobs, self._batching
        first = jobs[0]
        if first.alone or first.rows >= batching.size:
            self.bytes -= first.size
            return [jobs.popleft()]

        batch: list[Job] = []
        rows = skipped = at_preferred = 0
        kind, can_grow = first.kind, True
        for job in jobs:
            if job.alone or (job.kind is not kind and job.kind != kind):
                skipped += 1
                if skipped < _MOST_SKIPPED:
                    continue
            if skipped >= _MOST_SKIPPED or rows + job.rows > batching.size:
                can_grow = False
                break
            batch.append(job)
            rows += job.rows
            if rows in batching.preferred:
                at_preferred = len(batch)

        due = first.arrived + batching.delay_ns
        overdue = batching.delay_ns and now >= due
        if at_preferred and not overdue:
            del batch[at_preferred:]
        elif now < due and can_grow and not skipped and not hurry:
            enough = batching.preferred[-1] if batching.preferred else batching.size
            if rows < enough:
                return due
        for job in batch:
            jobs.remove(job)  # found at or near the front
            self.bytes -= job.size
        return batch


def _full(limit: str) -> ServingError:
    return ServingError(
        f"its queue is full (the limit is {limit}); try again later", Code.UNAVAILABLE
    )
