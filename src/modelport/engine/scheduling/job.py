"""A request, for as long as the engine holds it."""

import asyncio
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, Protocol

from modelport.core.messages import Request, Response
from modelport.telemetry.requests import RequestTrace

if TYPE_CHECKING:
    from modelport.engine.scheduling.sequence.queue import SequenceStep
    from modelport.engine.workers.worker import Worker

Deliver = Callable[[Response], None]


class JobHandle(Protocol):
    """All that a dialect uses of a job."""

    def cancel(self) -> None: ...

    def acknowledge(self, count: int = 1) -> None: ...


class Job:
    """Its model's queue owns it first, then an instance, then perhaps the queue again.

    `deliver` gets each response, of which exactly the last is final. It is called on the event
    loop, never before `submit` has returned, and never after `cancel`. It must not raise.
    The request is the engine's from `submit` on, and its inputs are let go when the job ends.
    """

    __slots__ = (
        "alone",
        "arrived",
        "batch_key",
        "decided",
        "deliver",
        "ended",
        "expiry",
        "model",
        "pardonable",
        "rank",
        "repeatable",
        "request",
        "requeues",
        "rows",
        "size",
        "started",
        "step",
        "timer",
        "trace",
        "unread",
        "worker",
    )  # fmt: skip

    # Set only by the queues that use them.
    rank: tuple[int, bool]  # its priority level, and whether it has timed out there
    expiry: int  # when its time in the queue is up; 0 for never
    step: "SequenceStep"

    def __init__(
        self,
        model: Any,
        request: Request,
        deliver: Deliver,
        rows: int,
        kind: Hashable,
        now: int,
    ) -> None:
        self.model = model  # a Model; the policies, and their tests, do without one
        self.request = request
        self.deliver = deliver
        self.rows = rows
        self.batch_key = kind  # only jobs of one kind share a batch
        self.size = 0
        for tensor in request.inputs:
            self.size += len(tensor.data)
        self.arrived = self.started = now
        self.worker: Worker | None = None
        self.alone = False  # it is being run again, by itself
        self.repeatable = True  # nothing outside its worker has seen it run, and none died on it
        self.pardonable = False  # it is not repeatable only because one worker died on it
        self.requeues = 0  # how many workers have died after it was sent, and before it began
        self.decided = False  # it is in no queue, and its final response is on its way
        self.ended = False
        self.timer: asyncio.TimerHandle | None = None  # for its deadline
        self.trace: RequestTrace | None = None
        self.unread = 0  # parts of its stream that its worker has had no credit for

    def cancel(self) -> None:
        """The caller has left. A queued job never runs; a running one is told to stop."""
        self.model.cancel(self)

    def acknowledge(self, count: int = 1) -> None:
        """The caller has taken this many more of a stream's responses."""
        if not self.ended:
            self.model.acknowledge(self, count)
