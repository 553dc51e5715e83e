"""What every response on OpenAI's routes has: a request id, and errors in OpenAI's shape."""

import itertools
import secrets
from typing import Final

from modelport.codecs import openai
from modelport.codecs.openai import OpenAIError
from modelport.core.errors import ServingError
from modelport.transport.exchange import JSON, Exchange, ExchangeWrapper, error_lines, status_of

ID_LINE: Final = b"x-request-id: %b\r\n"
NO_CACHE: Final = b"Cache-Control: no-cache\r\n"  # of a stream

_ID, _NUMBERS = f"req_{secrets.token_hex(8)}%08x".encode(), itertools.count()


class OpenAIExchange(ExchangeWrapper):
    """An exchange that adds the request's id to its response, and writes OpenAI's errors."""

    __slots__ = ("id",)

    def __init__(self, outer: Exchange) -> None:
        self._outer, self.head = outer, outer.head
        self.id = new_id()

    def respond(self, status: int, body: bytes = b"", headers: bytes = b"") -> None:
        self._outer.respond(status, body, headers + ID_LINE % self.id)

    def begin(self, status: int, headers: bytes) -> None:
        self._outer.begin(status, headers + ID_LINE % self.id + NO_CACHE)

    def send_error(self, error: ServingError) -> None:
        send_error(self, error)

    def abort(self, error: ServingError) -> None:
        abort(self._outer, error)


def new_id() -> bytes:
    return _ID % next(_NUMBERS)


def send_error(exchange: Exchange, error: ServingError) -> None:
    lines = error.headers if isinstance(error, OpenAIError) else error_lines(error)
    exchange.respond(status_of(error), _body(error), JSON + lines)


def abort(exchange: Exchange, error: ServingError) -> None:
    """Send the error as an event. No `[DONE]` follows, so the client sees the failure."""
    exchange.write(b"data: %b\n\n" % _body(error), lambda: None)
    exchange.end()


def _body(error: ServingError) -> bytes:
    fields = error.fields if isinstance(error, OpenAIError) else {}
    return openai.error_body(status_of(error), error.message, **fields)
