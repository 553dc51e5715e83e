"""The table of retry states, and the budget for retries that kill workers."""

import itertools

import pytest

from modelport.core.messages import Request
from modelport.engine.scheduling.job import Job
from modelport.engine.scheduling.retries import RetryBudget, RetryEvent

RAISED, DIED, ORPHANED = FAILURES = (
    RetryEvent.BATCH_RAISED,
    RetryEvent.WORKER_DIED,
    RetryEvent.FORK_SERVER_DIED,
)
SECOND = 10**9


def job_after(*events):
    job = Job(None, Request([]), None, 1, None, 0)
    for event in events:
        job.apply(event)
    return job


@pytest.mark.parametrize(
    ("history", "runs_alone", "retried_after"),
    [
        ((), False, {RAISED, DIED}),
        ((RAISED,), True, {DIED}),
        ((DIED,), True, {ORPHANED}),
        ((RAISED, DIED), True, {ORPHANED}),
        ((DIED, ORPHANED), True, set()),
        ((RetryEvent.ISOLATE,), True, {DIED}),
        ((RetryEvent.BLAMED,), False, set()),
        ((RetryEvent.ISOLATE, RetryEvent.BLAMED), True, set()),
        ((RetryEvent.HAD_EFFECTS,), False, set()),
        ((RetryEvent.HAD_EFFECTS, RetryEvent.ISOLATE), True, set()),
    ],
)
def test_a_history_decides_how_a_job_runs_next(history, runs_alone, retried_after):
    assert job_after(*history).runs_alone is runs_alone
    assert {event for event in FAILURES if job_after(*history).apply(event)} == retried_after


def test_no_history_has_over_three_retries_or_one_after_an_effect():
    for history in itertools.product(RetryEvent, repeat=5):
        job, retries = job_after(), []
        for at, event in enumerate(history):
            if job.apply(event) and event in FAILURES:
                retries.append(at)
                assert job.runs_alone, history
                assert RetryEvent.HAD_EFFECTS not in history[:at], history
        assert len(retries) <= 3, history


def test_five_deaths_of_retries_in_a_minute_isolate_requests_until_the_deaths_stop():
    budget = RetryBudget()
    assert [budget.note_death(True, at * SECOND) for at in range(5)] == [False] * 4 + [True]
    assert budget.isolate_until == 14 * SECOND
    assert not budget.note_death(False, 13 * SECOND)
    assert budget.isolate_until == 23 * SECOND
    assert not budget.note_death(False, 24 * SECOND)
    assert budget.isolate_until == 23 * SECOND


@pytest.mark.parametrize(("of_a_retry", "interval"), [(False, 1), (True, 15)])
def test_first_deaths_and_rare_ones_isolate_nothing(of_a_retry, interval):
    budget = RetryBudget()
    for at in range(20):
        assert not budget.note_death(of_a_retry, at * interval * SECOND)
    assert budget.isolate_until == 0
