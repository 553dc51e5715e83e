"""The request and response that HTTP dialects are written against."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Final

from modelport.core.errors import Code, ServingError
from modelport.core.tensor import Buffer
from modelport.transport.request_head import RequestHead

# Response headers are complete lines, each ending in CRLF. Others' text needs `header_lines`.
JSON: Final = b"Content-Type: application/json\r\n"
UNBUFFERED = b"X-Accel-Buffering: no\r\n"  # or else nginx holds a stream back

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


class NoRouteError(ServingError):
    """The error for a path with no handler, or with only the methods that are `allowed`."""

    def __init__(self, message: str, allowed: bytes = b"") -> None:
        super().__init__(message, Code.NOT_FOUND, 405 if allowed else 404)
        self.allowed = allowed


class SignatureError(ServingError):
    """The error for a bad AWS signature, in the form that makes boto3 show the message."""

    def __init__(self, message: str) -> None:
        super().__init__(message, Code.FORBIDDEN)

    def body(self) -> bytes:
        return json.dumps({"error": self.message, "message": self.message}).encode()


class Exchange(ABC):
    """One complete request and its response.

    Respond once: with `respond`, or with `begin`, `write` and `end`. They all do nothing once the
    client has disconnected.
    """

    if not TYPE_CHECKING:  # mypy would allow no attribute
        __slots__ = ()

    head: RequestHead
    body: bytes
    deadline: int  # by `time.monotonic_ns`; 0 for none, or NOT_A_TIME
    on_disconnect: Callable[[], None] | None  # called if the client disconnects before the end

    @abstractmethod
    def respond(self, status: int, body: bytes = b"", headers: bytes = b"") -> None: ...

    @abstractmethod
    def begin(self, status: int, headers: bytes) -> None: ...

    @abstractmethod
    def write(self, chunk: bytes, taken: Callable[[], None]) -> None:
        """Send a chunk. `taken` is called once the client is ready for more."""

    @abstractmethod
    def end(self) -> None: ...

    @abstractmethod
    def abort(self, error: ServingError) -> None:
        """End a response that has begun, so that the client sees that it is incomplete."""

    def buffer(self) -> Buffer:
        """Return the body where it lies. A large one is in shared memory, and `body` copies it."""
        return self.body

    def hold(self, size: int) -> None:  # noqa: B027
        """Count the body as inflated to `size` bytes. Raises ServingError if there is no room."""

    def send_error(self, error: ServingError) -> None:
        """Respond with an error. A dialect with error bodies of its own overrides this."""
        body = error.body() if isinstance(error, SignatureError) else error_body(error.message)
        self.respond(status_of(error), body, JSON + error_lines(error))


Application = Callable[[Exchange], None]


def error_body(message: str) -> bytes:
    return json.dumps({"error": message}).encode()


def status_of(error: ServingError) -> int:
    return error.status or _STATUS.get(error.code, 400)


def error_lines(error: ServingError) -> bytes:
    if isinstance(error, NoRouteError) and error.allowed:
        return b"Allow: %b\r\n" % error.allowed
    if isinstance(error, SignatureError):
        return b"x-amzn-ErrorType: AccessDeniedException\r\n"
    if error.retry_after:
        return b"Retry-After: %d\r\n" % error.retry_after
    return b"WWW-Authenticate: Bearer\r\n" if error.code == Code.UNAUTHENTICATED else b""


def header_lines(headers: Mapping[str, object]) -> bytes:
    """Encode headers that a model chose. None can begin another line, or change the framing."""
    return b"".join([_header_line(name, str(value)) for name, value in headers.items()])


@lru_cache(maxsize=256)
def _header_line(name: str, value: str) -> bytes:
    if not _TOKEN.fullmatch(name) or name.lower() in _FRAMING:
        return b""
    return f"{name}: {_CONTROL.sub(' ', value).strip()}\r\n".encode(errors="replace")


def respond_json(exchange: Exchange, value: object) -> None:
    exchange.respond(200, json.dumps(value, separators=(",", ":")).encode(), JSON)


class ExchangeWrapper(Exchange):
    """An Exchange that passes everything on. A subclass changes what it needs to."""

    __slots__ = ("_outer", "head")

    def __init__(self, outer: Exchange) -> None:
        self._outer = outer
        self.head = outer.head

    @property
    def body(self) -> bytes:
        """The outer exchange keeps it, so a handler that runs again finds it there."""
        return self._outer.body

    @body.setter
    def body(self, body: bytes) -> None:
        self._outer.body = body

    @property
    def deadline(self) -> int:  # type: ignore[override]
        return self._outer.deadline

    @property
    def on_disconnect(self) -> Callable[[], None] | None:
        return self._outer.on_disconnect

    @on_disconnect.setter
    def on_disconnect(self, callback: Callable[[], None] | None) -> None:
        self._outer.on_disconnect = callback

    def buffer(self) -> Buffer:
        return self._outer.buffer()

    def hold(self, size: int) -> None:
        self._outer.hold(size)

    def respond(self, status: int, body: bytes = b"", headers: bytes = b"") -> None:
        self._outer.respond(status, body, headers)

    def begin(self, status: int, headers: bytes) -> None:
        self._outer.begin(status, headers)

    def write(self, chunk: bytes, taken: Callable[[], None]) -> None:
        self._outer.write(chunk, taken)

    def end(self) -> None:
        self._outer.end()

    def abort(self, error: ServingError) -> None:
        self._outer.abort(error)


class ExchangeWithId(ExchangeWrapper):
    """An exchange whose dialect has given its request an id, which the model gets too."""

    __slots__ = ("id",)
    id: str
