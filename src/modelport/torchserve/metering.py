"""Count a version's requests and their time, apart by whether their clients named the version."""

from time import monotonic_ns
from typing import NamedTuple

from modelport.core.messages import Request, Response
from modelport.engine.scheduling.job import Deliver, Job
from modelport.engine.scheduling.model import ModelVersion
from modelport.telemetry.statistics import Stats


class Tally(NamedTuple):
    """Counts of requests, and the nanoseconds of those that `succeeded`."""

    requests: int = 0
    succeeded: int = 0
    latency: float = 0
    queued: float = 0

    def minus(self, other: "Tally") -> "Tally":
        """Subtract, but never below 0, since the two counts read the clock apart."""
        return Tally(*(max(0, a - b) for a, b in zip(self, other, strict=True)))  # type: ignore[arg-type]


class Meter:
    """A version's counters. The engine counts all requests, so only named ones cost more."""

    def __init__(self) -> None:
        self.counts = Stats()  # whichever workers it has at the time
        self.named = Stats()
        self._read = Tally(), Tally()

    def read(self) -> tuple[Tally, Tally]:
        """Return what is new: for the requests that took the default, and those that named it."""
        before, self._read = self._read, (_tally(self.counts), _tally(self.named))
        every, named = (now.minus(then) for now, then in zip(self._read, before, strict=True))
        return every.minus(named), named


class MeteredModel:
    """A `Servable` for one request that named its version, which it counts in the `Meter`."""

    __slots__ = ("_counts", "_deliver", "_job", "_model", "spec")

    def __init__(self, model: ModelVersion, meter: Meter) -> None:
        self.spec = model.spec
        self._model = model
        self._counts = meter.named

    def submit(self, request: Request, deliver: Deliver) -> Job:
        self._counts.arrivals += 1
        self._deliver = deliver
        self._job = job = self._model.submit(request, self._on_response)
        return job

    def _on_response(self, response: Response) -> None:
        if response.final and response.error is None:
            job = self._job
            self._counts.succeed(0, job.started - job.arrived, monotonic_ns() - job.arrived)
        self._deliver(response)


def _tally(stats: Stats) -> Tally:
    return Tally(stats.arrivals, stats.request.count, stats.request.total, stats.queue.total)
