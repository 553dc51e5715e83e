"""A queue with priority levels, each with its own bound and timeout. It has no clock."""

import sys
from bisect import insort
from collections import Counter, deque
from collections.abc import Iterable
from itertools import takewhile
from operator import attrgetter

from modelport.core.spec import Batching, QueuePolicy
from modelport.engine.limits import QueueLimits, queue_full
from modelport.engine.scheduling.batcher import Batcher
from modelport.engine.scheduling.deadlines import DeadlinePolicy
from modelport.engine.scheduling.job import Job

_RANK = attrgetter("rank")
_AGAIN = (-1, False)  # the rank of what runs a second time


class PriorityBatcher(Batcher):
    """A batcher that keeps its `jobs` in order of rank, and of arrival within a rank."""

    def __init__(self, batching: Batching, limits: QueueLimits) -> None:
        super().__init__(batching, limits)
        self._sizes: Counter[int] = Counter()

    @staticmethod
    def is_needed(batching: Batching) -> bool:
        return bool(batching.levels) or batching.policy != QueuePolicy()

    def level(self, job: Job) -> int:
        batching, level = self._batching, job.request.number("priority")
        return level if 1 <= level <= batching.levels else batching.default_level

    def ahead_of(self, level: int) -> Iterable[Job]:
        return takewhile(lambda job: job.rank <= (level, False), self.jobs)

    def add(self, job: Job) -> None:
        level = self.level(job)
        policy = self._policy(level)
        if policy.max_size and self._sizes[level] >= policy.max_size:
            raise queue_full(f"{policy.max_size} requests; see max_queue_size in its config")
        # A config's bound wins.
        limits = self._limits._replace(jobs=sys.maxsize) if policy.max_size else self._limits
        limits.check(len(self.jobs), self.bytes, job.size)
        asked = job.request.number("timeout") * 1000 if policy.overridable else 0
        timeout = min(filter(None, (asked, policy.timeout_ns)), default=0)
        job.rank, job.expiry = (level, False), timeout and job.arrived + timeout
        if job.expiry:
            self.next_expiry = min(self.next_expiry or job.expiry, job.expiry)
        self._sizes[level] += 1
        self.bytes += job.size
        insort(self.jobs, job, key=_RANK)

    def put_back(self, jobs: list[Job]) -> None:
        for job in jobs:
            job.rank, job.expiry = _AGAIN, 0
        self._sizes[_AGAIN[0]] += len(jobs)
        super().put_back(jobs)

    def remove(self, job: Job) -> None:
        super().remove(job)
        self._forget(job)

    def take(
        self, now: int, draining: bool = False, deadlines: DeadlinePolicy | None = None
    ) -> list[Job] | int:
        batch = super().take(now, draining, deadlines)
        for job in () if isinstance(batch, int) else batch:
            self._forget(job)
        return batch

    def expire(self, now: int) -> list[Job]:
        if now < self.next_expiry:
            return []
        kept, demoted, rejected = [], [], []
        for job in self.jobs:
            if not 0 < job.expiry <= now:
                kept.append(job)
            elif self._policy(job.rank[0]).demote:
                job.rank, job.expiry = (job.rank[0], True), 0
                demoted.append(job)
            else:
                rejected.append(job)
                self.bytes -= job.size
                self._forget(job)
        self.jobs = deque(sorted([*kept, *demoted], key=_RANK) if demoted else kept)
        self.next_expiry = min((job.expiry for job in kept if job.expiry), default=0)
        return rejected

    def _policy(self, level: int) -> QueuePolicy:
        return self._batching.policies.get(level, self._batching.policy)

    def _forget(self, job: Job) -> None:
        level = job.rank[0]
        self._sizes[level] -= 1
        if not self._sizes[level]:  # clients choose among as many levels as the config allows
            del self._sizes[level]
