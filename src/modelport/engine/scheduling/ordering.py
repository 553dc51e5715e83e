"""`preserve_ordering`: hold each response until those of earlier requests have gone out."""

from collections.abc import Callable
from dataclasses import dataclass

from modelport.core.errors import Code, ServingError
from modelport.core.messages import Response
from modelport.core.reorder_buffer import ReorderBuffer
from modelport.engine.scheduling.job import Job

_PAUSE_AT = 64 << 20  # bytes of held responses
_OVERHEAD = 512  # bytes that a response is taken to need beside its tensors


@dataclass(slots=True)
class _Stream:
    """A stream whose responses are held, or were."""

    held_bytes: int = 0
    advanced: int = 0  # credit that its sender got before its reader had taken the responses


class ResponseOrder:
    """The order of one model's responses, and the bound on those that are held.

    A held stream's sender blocks once `_PAUSE_AT` bytes are held. That would be a deadlock if the
    same thread also owes the first request's responses. So a sender that may owe them goes on up to
    `max_bytes`, and then its request fails.
    """

    def __init__(
        self,
        release: Callable[[Job, Response], None],
        fail: Callable[[Job, ServingError], None],
        max_bytes: int,
    ) -> None:
        self._release = release
        self._fail = fail
        self._max_bytes = max_bytes
        self._buffer = ReorderBuffer[Job, Response](self._pass_on)
        self._streams: dict[Job, _Stream] = {}
        self._uncredited: dict[Job, int] = {}  # held responses that their senders wait for
        self._bytes = 0

    def join(self, job: Job) -> None:
        self._buffer.join(job)

    def put(self, job: Job, response: Response) -> None:
        if not (response.final or job.ended or self._buffer.first is job):
            size = _OVERHEAD + sum(len(tensor.data) for tensor in response.outputs or ())
            self._streams.setdefault(job, _Stream()).held_bytes += size
            self._bytes += size
            self._uncredited[job] = self._uncredited.get(job, 0) + 1
        self._buffer.put(job, response, response.final)
        self.give_credit()

    def leave(self, job: Job) -> None:
        self._forget(job, ended=True)
        self._buffer.leave(job)
        self.give_credit()

    def still_owed(self, job: Job, count: int) -> int:
        """The reader has taken `count` responses. Returns the credit that its sender lacks."""
        if (stream := self._streams.get(job)) is None:
            return count
        advanced = min(count, stream.advanced)
        stream.advanced -= advanced
        return count - advanced

    def give_credit(self) -> None:
        """Let the senders of held streams go on, as far as they may."""
        for job in list(self._uncredited):
            if job not in self._uncredited or job.worker is None:
                continue
            if self._bytes < min(_PAUSE_AT, self._max_bytes) or self._may_block_the_first(job):
                if self._bytes > self._max_bytes:
                    self._fail(job, self._overflow())
                    continue
                count = self._uncredited.pop(job)
                self._streams[job].advanced += count
                job.worker.credit(job, count)

    def _may_block_the_first(self, job: Job) -> bool:
        """Whether the job's worker may owe the first request's responses.

        While the first request has unread responses it needs no more, and this is asked again.
        """
        first = self._buffer.first
        return first is not None and not first.unread and first.worker in (None, job.worker)

    def _overflow(self) -> ServingError:
        return ServingError(
            f"over {self._max_bytes} bytes of responses wait for those of earlier requests "
            "(`preserve_ordering`); see --max-queue-bytes",
            Code.UNAVAILABLE,
        )

    def _pass_on(self, job: Job, response: Response) -> None:
        self._forget(job, ended=response.final)
        self._release(job, response)

    def _forget(self, job: Job, ended: bool) -> None:
        if (stream := self._streams.get(job)) is not None:
            self._bytes -= stream.held_bytes
            stream.held_bytes = 0
            self._uncredited.pop(job, None)
            if ended:
                del self._streams[job]
