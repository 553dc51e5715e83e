"""The batching policy, on a made-up clock."""

import pytest

from modelport.core.messages import Request
from modelport.core.spec import Batching
from modelport.engine.limits import QueueLimits
from modelport.engine.scheduling.batcher import Batcher
from modelport.engine.scheduling.job import Job
from modelport.engine.scheduling.retries import RetryEvent


def queue(batching, *jobs):
    """Each job is its rows, or (rows, kind). Its id is its place, and all arrived at time 100."""
    batcher = Batcher(batching, QueueLimits(1000, 1000))
    for place, job in enumerate(jobs):
        rows, kind = job if isinstance(job, tuple) else (job, "a")
        batcher.add(Job(None, Request([], str(place)), None, rows, kind, 100))
    return batcher


def take(batcher, now=100, draining=False):
    batch = batcher.take(now, draining)
    return batch if isinstance(batch, int) else [int(job.request.id) for job in batch]


@pytest.mark.parametrize(
    ("batching", "jobs", "batches"),
    [
        (Batching(), [1, 1], [[0], [1]]),
        (Batching(4), [1], [[0]]),
        (Batching(4), [2, 1, 2, 1], [[0, 1], [2, 3]]),
        (Batching(4), [9, 1, 9], [[0], [1], [2]]),
        (Batching(4), [1, (1, "b"), 1, (1, "b")], [[0, 2], [1, 3]]),
        (Batching(8, (2, 4)), [1] * 7, [[0, 1, 2, 3], [4, 5], [6]]),
    ],
)
def test_without_a_delay_nothing_waits(batching, jobs, batches):
    batcher = queue(batching, *jobs)
    assert [take(batcher) for _ in batches] == batches
    assert not batcher.jobs


DELAYED = Batching(8, (4,), delay_ns=50)


def test_a_delay_counts_from_the_oldest_request():
    batcher = queue(DELAYED, 1, 1)
    assert [take(batcher, now) for now in (100, 149, 150)] == [150, 150, [0, 1]]


@pytest.mark.parametrize(
    ("jobs", "batch"),
    [([2, 2, 1], [0, 1]), ([3, 2], [0, 1]), ([3, 6], [0]), ([1, (1, "b")], [0])],
    ids=["preferred", "past preferred", "full", "another shape waits"],
)
def test_a_delay_ends_when_waiting_cannot_help(jobs, batch):
    assert take(queue(DELAYED, *jobs)) == batch


def test_an_overdue_batch_takes_all_it_can_and_hurry_ends_the_wait():
    assert take(queue(DELAYED, 2, 2, 1), now=150) == [0, 1, 2]
    assert take(queue(DELAYED, 1), draining=True) == [0]


def test_requests_that_run_again_go_first_and_alone():
    batcher = queue(Batching(2), 1, 1, 1, 1)
    again = batcher.take(100)
    for job in again:
        job.apply(RetryEvent.BATCH_RAISED)
    batcher.put_back(again)
    assert [take(batcher) for _ in range(3)] == [[0], [1], [2, 3]]
