"""The dynamic batching scheduler, with fake workers that a test finishes or kills by hand."""

import asyncio
import functools
import itertools

import pytest

from modelport.core.errors import Code, Reason, ServingError
from modelport.core.messages import Request, Response
from modelport.core.spec import Batching, ModelSpec
from modelport.core.tensor import zeros
from modelport.engine.limits import ModelLimits, QueueLimits
from modelport.engine.scheduling.dynamic import DynamicBatchScheduler
from modelport.engine.scheduling.job import Instance
from modelport.engine.scheduling.model import EngineContext
from modelport.system.children import ExitStatus
from modelport.telemetry.requests import RequestLog
from modelport.telemetry.triton_trace import Tracer

KEYS = itertools.count(1)


class FakeWorker(Instance):
    can_prefetch, exit_status = False, None
    prefetch = begin_prefetched = credit = abandon = open_calls = None  # no test here needs them

    def __init__(self, scheduler):
        super().__init__("fake", len(scheduler.workers))
        self.exit_status = asyncio.get_running_loop().create_future()
        self.scheduler, self.cancelled = scheduler, []
        scheduler.add_worker(self)

    def run(self, batch, now):
        self.batch, self.began = batch, now
        for job in batch:
            job.worker, job.request.key = self, next(KEYS)
            self.held[job.request.key] = job

    def recall(self):
        return None

    def take_unbegun(self):
        return []

    def cancel(self, job):
        self.cancelled.append(job.request.id)

    @property
    def running(self):
        return "".join(job.request.id for job in self.batch or ())

    def finish(self, error=None):
        batch, self.batch = self.batch, None
        responses = [Response(None if error else [], error=error) for _ in batch]
        self.scheduler.on_batch_done(self, batch, responses, bool(error), (0, 0, 0), [])

    def die(self, code=1):
        self.exited.set()
        self.scheduler.on_worker_exit(self)
        self.exit_status.set_result(ExitStatus(code))


class Model:
    """A scheduler with batches of four. Each request is a letter, and `results` are in order."""

    def __init__(self, replay=False, queue_size=100, ordered=False):
        spec = ModelSpec("m", 1, "", None, None, True, 4, Batching(4, ordered=ordered))
        limits = ModelLimits(QueueLimits(queue_size), 0, 1, 0, replay, None, 0, 100, None, 0)
        context = EngineContext(limits, None, Tracer("", {}), RequestLog())
        self.scheduler = DynamicBatchScheduler(spec, context, 1, replay)
        self.results, self.errors, self.jobs = [], {}, {}

    def worker(self):
        return FakeWorker(self.scheduler)

    async def submit(self, names):
        for name in names:
            request = Request([zeros("X", "INT32", (1, 1))], name)
            self.jobs[name] = self.scheduler.submit(request, functools.partial(self._deliver, name))
        await asyncio.sleep(0)

    def _deliver(self, name, response):
        self.errors[name] = response.error
        self.results.append((name, response.error and response.error.code))


def on_a_loop(test):
    @functools.wraps(test)
    def run(**arguments):
        asyncio.run(test(**arguments))

    return run


@on_a_loop
async def test_an_idle_worker_starts_at_once_and_what_waits_meanwhile_is_batched():
    model = Model()
    worker = model.worker()
    await model.submit("a")
    await model.submit("bcdef")
    for expected in ("a", "bcde", "f"):
        assert worker.running == expected
        worker.finish()
    assert model.results == [(name, None) for name in "abcdef"]
    assert not model.scheduler.has_open_requests


@on_a_loop
async def test_a_full_queue_rejects_the_new_request_and_keeps_the_others():
    model = Model(queue_size=2)
    await model.submit("ab")
    with pytest.raises(ServingError, match="queue is full") as caught:
        await model.submit("c")
    assert (caught.value.code, caught.value.retry_after) == (Code.UNAVAILABLE, 1)
    assert model.worker().running == "ab"


@on_a_loop
async def test_a_cancelled_request_gets_no_response_and_runs_only_if_it_had_begun():
    model = Model()
    worker = model.worker()
    await model.submit("a")
    await model.submit("bc")
    model.jobs["a"].cancel()
    model.jobs["b"].cancel()
    worker.finish()
    assert (worker.cancelled, worker.running) == (["a"], "c")
    worker.finish()
    assert model.results == [("c", None)]


@on_a_loop
async def test_a_batch_that_raises_runs_again_one_by_one_so_a_bad_request_fails_alone():
    model, error = Model(replay=True), ServingError("poison", Code.INTERNAL)
    worker = model.worker()
    await model.submit("abc")
    for expected, outcome in (("abc", error), ("a", None), ("b", error), ("c", None)):
        assert worker.running == expected
        worker.finish(outcome)
    assert model.results == [("a", None), ("b", Code.INTERNAL), ("c", None)]


@on_a_loop
async def test_a_request_that_kills_two_workers_fails_and_its_neighbour_succeeds():
    model = Model(replay=True)
    await model.submit("ab")
    for expected in ("ab", "a"):
        worker = model.worker()
        assert worker.running == expected
        worker.die()
    await asyncio.sleep(0)
    model.worker().finish()
    assert model.results == [("a", Code.INTERNAL), ("b", None)]


@pytest.mark.parametrize(
    ("code", "reason"), [(1, Reason.WORKER_EXITED), (-9, Reason.OUT_OF_MEMORY)]
)
@on_a_loop
async def test_without_replay_what_had_begun_fails_and_what_waited_goes_on(code, reason):
    model = Model()
    worker = model.worker()
    await model.submit("ab")
    await model.submit("c")
    worker.die(code)
    await asyncio.sleep(0)
    assert model.results == [("a", Code.UNAVAILABLE), ("b", Code.UNAVAILABLE)]
    assert model.errors["a"].reason is reason
    assert model.worker().running == "c"


@on_a_loop
async def test_a_failed_restart_of_the_last_worker_ends_what_waits():
    model = Model()
    await model.submit("a")
    model.scheduler.on_restart_failed(0, "no file")
    assert model.results == [("a", Code.UNAVAILABLE)]
    assert "has not restarted: no file" in model.errors["a"].message


@pytest.mark.parametrize(("ordered", "expected"), [(False, "ba"), (True, "ab")])
@on_a_loop
async def test_preserve_ordering_holds_a_response_for_an_earlier_request(ordered, expected):
    model = Model(ordered=ordered)
    first, second = model.worker(), model.worker()
    await model.submit("a")
    await model.submit("b")
    second.finish()
    first.finish()
    assert "".join(name for name, _ in model.results) == expected
