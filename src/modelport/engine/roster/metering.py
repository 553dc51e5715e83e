"""Count requests and their time, by the name and version that callers asked for."""

from dataclasses import dataclass
from time import monotonic_ns

from modelport.core.messages import Request, Response
from modelport.engine.job import Deliver, Job
from modelport.engine.model import Model


@dataclass(slots=True)
class Tally:
    """Since it was last read. Times are in nanoseconds."""

    requests: int = 0
    latency: int = 0
    queued: int = 0
    last_queued: int | None = None

    def reset(self) -> None:
        self.requests, self.latency, self.queued, self.last_queued = 0, 0, 0, None


class Metered:
    """A Target for one request."""

    __slots__ = ("_deliver", "_job", "_model", "_tally", "spec")

    def __init__(self, model: Model, tally: Tally) -> None:
        self.spec = model.spec
        self._model = model
        self._tally = tally

    def submit(self, request: Request, deliver: Deliver) -> Job:
        self._tally.requests += 1
        self._deliver = deliver
        self._job = job = self._model.submit(request, self._answer)
        return job

    def _answer(self, response: Response) -> None:
        if response.final and response.error is None:
            tally, job = self._tally, self._job
            tally.last_queued = queued = job.started - job.arrived
            tally.queued += queued
            tally.latency += monotonic_ns() - job.arrived
        self._deliver(response)
