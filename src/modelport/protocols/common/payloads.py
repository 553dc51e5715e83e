"""Hand an HTTP request to a model that takes a body with headers, and write its answer."""

import uuid
from collections.abc import Sequence
from functools import lru_cache

from modelport.core import payload
from modelport.core.messages import Parameters, Request, Response
from modelport.core.spec import ModelSpec
from modelport.engine.scheduling.job import JobHandle
from modelport.engine.scheduling.model import Servable
from modelport.protocols.common.bodies import send
from modelport.transport.exchange import Exchange, RequestHead, header_lines

Pairs = tuple[tuple[str, str | bool], ...]


@lru_cache(maxsize=256)
def parameters(head: RequestHead, hidden: Sequence[bytes], added: Pairs) -> Parameters:
    """Return the headers in the client's own case. Requests share the result: read only."""
    hidden = [*hidden, *(name.encode() for name, _ in added)]
    sent: Parameters = {
        name.decode("latin-1"): value.decode(errors="replace")
        for name, value in head.as_sent().items()
        if name.lower() not in hidden
    }
    return sent | dict(added)


def join_sequence(request: Request, spec: ModelSpec) -> None:
    """Put a request in the sequence that its headers name, or in a new one."""
    names = spec.traits.sequence_headers
    given = dict(request.parameters or {})
    sent = {name.lower(): value for name, value in given.items()}
    id, start, end = (sent.get(name.lower(), "") for name in names)
    if not id:
        id, given[names[1]] = f"ts-seq-{uuid.uuid4()}", "true"
    given[names[0]] = given["sequence_id"] = id
    given["sequence_start"] = bool(start)
    given["sequence_end"] = str(end).lower() == "true"
    request.parameters = given


def hand_over(exchange: Exchange, model: Servable, request: Request, kind: bytes = b"") -> None:
    """Submit a request. `type_line` is the Content-Type line of a response that names none."""
    if model.spec.traits.sequence_headers:
        join_sequence(request, model.spec)
    answer = _Answer(exchange, kind)
    answer.job = send(exchange, model, request, answer.deliver)


class _Answer:
    """The writer of a handler's response. If that is streamed, its first piece has the headers."""

    __slots__ = ("_begun", "_exchange", "_kind", "job")

    job: JobHandle

    def __init__(self, exchange: Exchange, kind: bytes) -> None:
        self._exchange = exchange
        self._kind = kind
        self._begun = False

    def deliver(self, response: Response) -> None:
        exchange = self._exchange
        if response.error is not None:
            (exchange.abort if self._begun else exchange.send_error)(response.error)
            return
        body = bytes(payload.unwrap(response.outputs)) if response.outputs else b""
        if not self._begun:
            status, lines = 200, self._kind
            if headers := response.parameters:
                status, lines = int(headers.get(payload.STATUS, 200)), header_lines(headers)
                if self._kind and not any(name.lower() == "content-type" for name in headers):
                    lines += self._kind
            if status in (204, 304):
                self.job.cancel()  # unless it has ended
                exchange.respond(status, b"", lines)
                return
            if response.final:
                exchange.respond(status, body, lines)
                return
            self._begun = True
            exchange.begin(status, lines)
        if body:
            exchange.write(body, self.job.acknowledge)
        elif not response.final:
            self.job.acknowledge()
        if response.final:
            exchange.end()
