"""The request and response that HTTP dialects are written against."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Protocol

from modelport.core.errors import Code, ServingError

# Response headers are whole lines, each ending in CRLF. Others' text needs `header_lines`.
JSON = b"Content-Type: application/json\r\n"

_TOKEN = re.compile(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
_FRAMING = ("connection", "content-length", "keep-alive", "trailer", "transfer-encoding", "upgrade")
_STATUS = {
    Code.UNKNOWN: 500,
    Code.INTERNAL: 500,
    Code.NOT_FOUND: 404,
    Code.UNAVAILABLE: 503,
    Code.UNSUPPORTED: 501,
    Code.TOO_LARGE: 413,
    Code.DEADLINE_EXCEEDED: 504,
    Code.UNAUTHENTICATED: 401,
    Code.FORBIDDEN: 403,
}


class Head:
    """A request's line and headers. Requests with the same bytes there share one: read only."""

    __slots__ = ("headers", "keep_alive", "method", "names", "old", "target")

    def __init__(
        self, method: bytes, target: bytes, headers: dict[bytes, bytes], keep_alive: bool, old: bool
    ) -> None:
        self.method = method
        self.target = target  # the path and query, as sent
        self.headers = headers  # by names in lower case
        self.keep_alive = keep_alive
        self.old = old  # HTTP/1.0: no chunks, and keep-alive only by agreement
        self.names: Sequence[bytes] = ()  # of the headers, in the caller's own case

    def as_sent(self) -> dict[bytes, bytes]:
        return {name: self.headers[name.lower()] for name in self.names or self.headers}


class Exchange(Protocol):
    """One whole request. Answer it once: with `respond`, or with `begin`, `write` and `end`.

    They all do nothing once the caller has left.
    """

    head: Head
    body: bytes
    on_leave: Callable[[], None] | None  # set it to hear that the caller left before the end

    def respond(self, status: int, body: bytes = b"", headers: bytes = b"") -> None: ...

    def begin(self, status: int, headers: bytes) -> None: ...

    def write(self, chunk: bytes, taken: Callable[[], None]) -> None:
        """`taken` is called once the caller is reading fast enough for more."""

    def end(self) -> None: ...

    def cut(self, error: ServingError) -> None:
        """In the place of `end`: the caller must not take what it got for the whole answer."""


Application = Callable[[Exchange], None]


def error_body(message: str) -> bytes:
    return json.dumps({"error": message}).encode()


def respond_error(exchange: Exchange, error: ServingError) -> None:
    challenge = b"WWW-Authenticate: Bearer\r\n" if error.code == Code.UNAUTHENTICATED else b""
    status = error.status or _STATUS.get(error.code, 400)
    exchange.respond(status, error_body(error.message), JSON + challenge)


def header_lines(headers: Mapping[str, object]) -> bytes:
    """For headers that a model chose. None can begin another line, or change the framing."""
    return b"".join([_header_line(name, str(value)) for name, value in headers.items()])


@lru_cache(maxsize=256)
def _header_line(name: str, value: str) -> bytes:
    if not _TOKEN.fullmatch(name) or name.lower() in _FRAMING:
        return b""
    return f"{name}: {_CONTROL.sub(' ', value).strip()}\r\n".encode(errors="replace")


def respond_json(exchange: Exchange, value: object) -> None:
    exchange.respond(200, json.dumps(value, separators=(",", ":")).encode(), JSON)
