"""A stateful model, as a client that has named its version gets it."""

from modelport.core.messages import Request
from modelport.engine.scheduling.job import Deliver, Job
from modelport.engine.scheduling.sequence.scheduler import SequenceScheduler


class NamedVersion:
    """A SequenceScheduler that passes no request on to another version."""

    def __init__(self, pool: SequenceScheduler) -> None:
        self._pool = pool

    def __getattr__(self, name: str) -> object:
        return getattr(self._pool, name)

    def submit(self, request: Request, deliver: Deliver) -> Job:
        return self._pool.submit_to(self._pool.spec.version, request, deliver)
