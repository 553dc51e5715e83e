"""What the engine learns of batches, and whom it then admits, on a made-up clock."""

import random

import pytest

from modelport.core.errors import Code, ServingError
from modelport.core.messages import Request
from modelport.core.spec import Batching
from modelport.engine.limits import QueueLimits
from modelport.engine.scheduling.batcher import Batcher
from modelport.engine.scheduling.deadlines import DeadlinePolicy
from modelport.engine.scheduling.job import Job
from modelport.engine.scheduling.latency import LatencyEstimator
from modelport.engine.scheduling.retries import RetryBudget

MS, SECOND = 10**6, 10**9


def taught(latency, *batches, now=0):
    """Each batch is its rows and its milliseconds."""
    for rows, took in batches:
        latency.learn(rows, took * MS, now)
    return latency


def job(now, left=0):
    request = Request([])
    request.deadline = left and now + left * MS
    return Job(None, request, None, 1, "a", now)


def test_costs_follow_the_line_between_the_sizes_that_were_seen():
    latency = taught(LatencyEstimator(), *[(1, 10), (5, 30)] * 2)
    assert [latency.estimate(rows) // MS for rows in (1, 3, 5, 10, 20)] == [10, 20, 30, 55, 110]


def test_one_slow_batch_changes_no_estimate():
    assert taught(LatencyEstimator(), (1, 9000)).estimate(1) == 0
    assert taught(LatencyEstimator(), (1, 10), (1, 9000), (1, 10)).estimate(1) == 10 * MS


def test_a_size_that_has_not_run_for_long_is_forgotten():
    latency = taught(LatencyEstimator(), (8, 900), (8, 900))
    assert taught(latency, (1, 10), (1, 10), now=11 * SECOND).slowest() == 10 * MS


def test_an_idle_model_tries_again_each_second_and_then_believes_what_it_sees():
    deadlines, queue = DeadlinePolicy(8, lambda: [None]), Batcher(Batching(8), QueueLimits())
    taught(deadlines.latency, *[(1, 500)] * 8)
    with pytest.raises(ServingError) as caught:
        deadlines.admit(job(SECOND // 2, 100), queue, idle=True)
    assert caught.value.code == Code.DEADLINE_EXCEEDED
    deadlines.admit(job(SECOND, 100), queue, idle=True)
    assert taught(deadlines.latency, (1, 5), (1, 5), now=SECOND).slowest() == 5 * MS


def test_a_batch_is_cut_to_meet_its_first_deadline():
    deadlines, queue = DeadlinePolicy(8, lambda: [None]), Batcher(Batching(8), QueueLimits())
    taught(deadlines.latency, *[(1, 10), (8, 80)] * 2)
    for left in (50, *[1000] * 7):
        queue.add(job(0, left))
    assert [len(queue.take(0, deadlines=deadlines)) for _ in range(2)] == [4, 4]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.thorough) for n in (1, 2))]
)
@pytest.mark.parametrize("instances", [1, 3])
@pytest.mark.parametrize(("fixed", "per_row"), [(20, 0), (5, 2), (0, 5)])
def test_at_three_times_its_capacity_a_model_is_kept_busy_and_on_time(
    seed, instances, fixed, per_row
):
    chance, queue = random.Random(seed), Batcher(Batching(8), QueueLimits())
    running = [None] * instances  # each batch's start, rows, end and jobs
    deadlines = DeadlinePolicy(8, lambda: [batch and batch[:2] for batch in running])
    capacity = instances * 8 * 1000 / (fixed + 8 * per_row)
    arrival, margins = 0, []
    while arrival < 11 * SECOND:
        now = min([arrival, *(batch[2] for batch in running if batch)])
        if now == arrival:
            arrival += int(chance.expovariate(3 * capacity) * SECOND) + 1
            try:
                deadlines.admit(new := job(now, 200), queue, None in running)
                queue.add(new)
            except ServingError as error:
                assert error.retry_after == 1  # noqa: PT017
        for index, batch in enumerate(running):
            if batch and batch[2] <= now:
                deadlines.latency.learn(batch[1], now - batch[0], now)
                margins += [j.request.deadline - now for j in batch[3] if now > SECOND]
                running[index] = None
            if running[index] is None and queue.jobs:
                jobs = queue.take(now, deadlines=deadlines)
                took = (fixed + per_row * len(jobs)) * chance.uniform(0.9, 1.1) * MS
                running[index] = now, len(jobs), now + int(took), jobs
    assert min(margins) >= 0
    assert len(margins) > 0.97 * 10 * capacity


def test_reruns_have_a_budget_of_five_deaths_a_minute_and_resume_after_a_calm():
    spaced, hasty = RetryBudget(), RetryBudget()
    assert not any(spaced.note_death(True, n * 16 * SECOND) for n in range(20))
    assert not any(spaced.note_death(False, 400 * SECOND) for _ in range(20))
    assert [hasty.note_death(True, n * SECOND) for n in range(6)] == [False] * 4 + [True, False]
    hasty.note_death(False, 14 * SECOND)
    assert hasty.isolate_until == 24 * SECOND
