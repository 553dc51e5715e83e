"""What every response on OpenAI's routes has: a request id, and errors in OpenAI's shape."""

import itertools
import secrets

from modelport.codecs import openai
from modelport.codecs.openai import OpenAIError
from modelport.core.errors import ServingError
from modelport.transport.exchange import JSON, Exchange, ExchangeWrapper, error_lines, status_of

_ID, _NUMBERS = f"req_{secrets.token_hex(8)}%08x".encode(), itertools.count()


class OpenAIExchange(ExchangeWrapper):
    """An exchange that adds the request's id to its response, and writes OpenAI's errors."""

    __slots__ = ("id",)

    def __init__(self, outer: Exchange) -> None:
        self._outer, self.head = outer, outer.head
        self.id = _ID % next(_NUMBERS)

    def respond(self, status: int, body: bytes = b"", headers: bytes = b"") -> None:
        self._outer.respond(status, body, b"%bx-request-id: %b\r\n" % (headers, self.id))

    def begin(self, status: int, headers: bytes) -> None:
        added = b"x-request-id: %b\r\nCache-Control: no-cache\r\n"
        self._outer.begin(status, headers + added % self.id)

    def send_error(self, error: ServingError) -> None:
        lines = error.headers if isinstance(error, OpenAIError) else error_lines(error)
        self.respond(status_of(error), _body(error), JSON + lines)

    def abort(self, error: ServingError) -> None:
        """Send the error as an event. No `[DONE]` follows, so the client sees the failure."""
        self._outer.write(b"data: %b\n\n" % _body(error), lambda: None)
        self._outer.end()


def _body(error: ServingError) -> bytes:
    fields = error.fields if isinstance(error, OpenAIError) else {}
    return openai.error_body(status_of(error), error.message, **fields)
