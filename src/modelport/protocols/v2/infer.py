"""POST /v2/models/NAME/infer."""

import re
from functools import partial

from modelport.codecs import compression, v2_request, v2_response
from modelport.codecs.v2_parameters import Wishes
from modelport.core.errors import Code, ServingError, clip
from modelport.core.messages import Request, Response
from modelport.core.spec import ModelSpec
from modelport.engine.model import Target
from modelport.protocols.v2.forwarding import forward
from modelport.protocols.v2.service import Service
from modelport.transport.exchange import JSON, Exchange
from modelport.transport.routes import fail

_BINARY = b"Content-Type: application/octet-stream\r\nInference-Header-Content-Length: %d\r\n"


class Intake:
    """What is done to every request's body and headers."""

    def __init__(self, max_body: int, forwarded: re.Pattern[str] | None) -> None:
        """`forwarded` picks the headers that become parameters."""
        self._max_body = max_body
        self.forwarded = forwarded

    def body(self, exchange: Exchange) -> bytes:
        """Inflated. The exchange lets go of it, so a queued request is held only once."""
        packed = b"content-encoding" in exchange.head.headers
        body, exchange.body = self.inflated(exchange) if packed else exchange.body, b""
        return body

    def inflated(self, exchange: Exchange) -> bytes:
        encoding = exchange.head.headers.get(b"content-encoding", b"")
        return compression.decompress(
            exchange.body, encoding, self._max_body, "--http-max-input-size"
        )

    def add_headers(self, exchange: Exchange, request: Request) -> None:
        if self.forwarded is not None:
            forward(self.forwarded, exchange.head.as_sent(), request)


class Infer:
    """It answers from a callback: a task for each request would show in benchmark `w1`."""

    def __init__(self, service: Service, intake: Intake) -> None:
        self._engine = service.engine
        self._locate = service.regions.locate
        self._intake = intake

    def handle(self, exchange: Exchange, name: str, version: int | None = None) -> None:
        self.serve(exchange, self._engine.model(name, version))

    def serve(self, exchange: Exchange, model: Target) -> None:
        header = exchange.head.headers.get(b"inference-header-content-length")
        try:
            body, size = self._intake.body(exchange), None if header is None else _json_size(header)
        except ServingError as error:
            raise error.about(model.spec.name) from None
        self.run(exchange, model, body, size, _BINARY)

    def run(
        self, exchange: Exchange, model: Target, body: bytes, size: int | None, binary: bytes
    ) -> None:
        """`size` is that of the body's JSON, if binary tensors follow it.

        `binary` has the headers of an answer with binary tensors, and `%d` for its JSON's size.
        """
        spec, intake = model.spec, self._intake
        try:
            if spec.streams:
                message = "it is decoupled, and streams its answers; use generate_stream"
                raise ServingError(message, Code.UNSUPPORTED)
            request, wishes = v2_request.decode(body, size, spec, self._locate)
        except ServingError as error:
            raise error.about(spec.name) from None
        if intake.forwarded is not None:
            intake.add_headers(exchange, request)
        answer = partial(_answer, exchange, request.id, wishes, spec, binary)
        exchange.on_leave = model.submit(request, answer).cancel


def _json_size(header: bytes) -> int:
    if not header.strip().isdigit() or len(header) > 18:
        found = clip(header.decode("latin-1"))
        raise ServingError(
            f"Inference-Header-Content-Length is `{found}`; expected a number of bytes"
        )
    return int(header)


def _answer(
    exchange: Exchange,
    request_id: str,
    wishes: Wishes,
    spec: ModelSpec,
    binary: bytes,
    response: Response,
) -> None:
    if response.error is not None:
        exchange.refuse(response.error)
        return
    try:
        body, json_size = v2_response.encode(response, request_id, wishes, spec)
    except Exception as error:
        fail(exchange, error.about(spec.name) if isinstance(error, ServingError) else error)
        return
    headers = JSON if json_size is None else binary % json_size
    accepted = exchange.head.headers.get(b"accept-encoding")
    if accepted and (encoding := compression.choose(accepted)):
        body = compression.compress(body, encoding)
        headers += b"Content-Encoding: %b\r\n" % encoding
    exchange.respond(200, body, headers)
