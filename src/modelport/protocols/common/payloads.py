"""Hand an HTTP request to a model that takes a body with headers, and write its response."""

import uuid
from collections.abc import Sequence

from modelport.core import payload
from modelport.core.messages import Parameters, Request, Response
from modelport.core.spec import ModelSpec
from modelport.engine.scheduling.job import JobHandle
from modelport.engine.scheduling.model import Servable
from modelport.protocols.common.bodies import send
from modelport.transport.exchange import Exchange, header_lines
from modelport.transport.request_head import RequestHead

Pairs = tuple[tuple[str, str | bool], ...]


def parameters(head: RequestHead, hidden: Sequence[bytes], added: Pairs) -> Parameters:
    """Return the headers in the client's own case."""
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
    fields = dict(request.parameters or {})
    sent = {name.lower(): value for name, value in fields.items()}
    id, start, end = (sent.get(name.lower(), "") for name in names)
    if not id:
        id, fields[names[1]] = f"ts-seq-{uuid.uuid4()}", "true"
    fields[names[0]] = fields["sequence_id"] = id
    fields["sequence_start"] = bool(start)
    fields["sequence_end"] = str(end).lower() == "true"
    request.parameters = fields


def submit(exchange: Exchange, model: Servable, request: Request, type_line: bytes = b"") -> None:
    """Submit a request. `type_line` is the Content-Type line of a response that names none."""
    if model.spec.traits.sequence_headers:
        join_sequence(request, model.spec)
    writer = _ResponseWriter(exchange, type_line)
    writer.job = send(exchange, model, request, writer.deliver)


class _ResponseWriter:
    """The writer of a handler's response. If that is streamed, its first piece has the headers."""

    __slots__ = ("_begun", "_exchange", "_type_line", "job")

    job: JobHandle

    def __init__(self, exchange: Exchange, type_line: bytes) -> None:
        self._exchange = exchange
        self._type_line = type_line
        self._begun = False

    def deliver(self, response: Response) -> None:
        exchange = self._exchange
        if response.error is not None:
            (exchange.abort if self._begun else exchange.send_error)(response.error)
            return
        body = bytes(payload.unwrap(response.outputs)) if response.outputs else b""
        if not self._begun:
            status, lines = 200, self._type_line
            if headers := response.parameters:
                status, lines = int(headers.get(payload.STATUS, 200)), header_lines(headers)
                if self._type_line and not any(name.lower() == "content-type" for name in headers):
                    lines += self._type_line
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
