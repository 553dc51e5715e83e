"""POST /v2/models/NAME/infer."""

from functools import partial

from modelport.codecs import compression, v2_request, v2_response
from modelport.codecs.v2_request import Wishes
from modelport.core.errors import Code, ServingError, clip
from modelport.core.messages import Response
from modelport.core.spec import ModelSpec
from modelport.engine.engine import Engine
from modelport.transport.exchange import JSON, Exchange, respond_error
from modelport.transport.routes import fail

_BINARY = b"Content-Type: application/octet-stream\r\nInference-Header-Content-Length: %d\r\n"


class Infer:
    """It answers from a callback: a task for each request would show in benchmark `w1`."""

    def __init__(self, engine: Engine, max_body: int) -> None:
        self._engine = engine
        self._max_body = max_body

    def handle(self, exchange: Exchange, name: str, version: int | None = None) -> None:
        model = self._engine.model(name, version)
        spec = model.spec
        try:
            if spec.streams:
                raise ServingError("it streams its answers; use generate_stream", Code.UNSUPPORTED)
            size = exchange.head.headers.get(b"inference-header-content-length")
            body = take_body(exchange, self._max_body)
            request, wishes = v2_request.decode(
                body, None if size is None else _json_size(size), spec
            )
        except ServingError as error:
            raise error.about(name) from None
        answer = partial(_answer, exchange, request.id, wishes, spec)
        exchange.on_leave = model.submit(request, answer).cancel


def take_body(exchange: Exchange, limit: int) -> bytes:
    """The body, inflated. The exchange lets go of it, so a queued request is held only once."""
    body, exchange.body = exchange.body, b""
    encoding = exchange.head.headers.get(b"content-encoding")
    return body if encoding is None else compression.decompress(body, encoding, limit)


def _json_size(header: bytes) -> int:
    if not header.strip().isdigit() or len(header) > 18:
        found = clip(header.decode("latin-1"))
        raise ServingError(
            f"Inference-Header-Content-Length is `{found}`; expected a number of bytes"
        )
    return int(header)


def _answer(
    exchange: Exchange, request_id: str, wishes: Wishes, spec: ModelSpec, response: Response
) -> None:
    if response.error is not None:
        respond_error(exchange, response.error)
        return
    try:
        body, json_size = v2_response.encode(response, request_id, wishes, spec)
    except Exception as error:
        fail(exchange, error.about(spec.name) if isinstance(error, ServingError) else error)
        return
    headers = JSON if json_size is None else _BINARY % json_size
    accepted = exchange.head.headers.get(b"accept-encoding")
    if accepted and (encoding := compression.choose(accepted)):
        body = compression.compress(body, encoding)
        headers += b"Content-Encoding: %b\r\n" % encoding
    exchange.respond(200, body, headers)
