"""The request and response that HTTP dialects are written against."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum, auto
from functools import lru_cache
from time import monotonic_ns
from typing import TYPE_CHECKING

from modelport.core import units
from modelport.core.errors import Code, ServingError, clip
from modelport.core.trace_context import trace_context_of

# Response headers are complete lines, each ending in CRLF. Others' text needs `header_lines`.
JSON = b"Content-Type: application/json\r\n"
UNBUFFERED = b"X-Accel-Buffering: no\r\n"  # or else nginx holds a stream back

TIMEOUT = b"x-request-timeout-seconds"
NOT_A_TIME = -1  # the timeout and the deadline of a request whose header is no number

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


class BodyUse(Enum):
    """What becomes of a body that has yet to arrive. See `transport.http.head_check`."""

    KEEP = auto()
    UNVERIFIED = auto()  # it is kept, but only its signature will show whether the client has a key
    DISCARD = auto()  # the request's route reads none


class RequestHead:
    """A request's line and headers. Requests with the same bytes there share one: read only."""

    __slots__ = (
        "body_use", "headers", "is_http10", "keep_alive", "method", "names", "signed", "target",
        "timeout", "trace_context",
    )  # fmt: skip

    def __init__(
        self,
        method: bytes,
        target: bytes,
        headers: dict[bytes, bytes],
        keep_alive: bool,
        http10: bool,
    ) -> None:
        self.method = method
        self.target = target  # the path and query, as sent
        self.headers = headers  # by names in lower case
        self.keep_alive = keep_alive
        self.is_http10 = http10  # HTTP/1.0: no chunks, and keep-alive only by agreement
        self.names: Sequence[bytes] = ()  # of the headers, in the client's own case
        self.signed = target  # with the part in front, where an app is mounted
        self.timeout = _nanoseconds(headers[TIMEOUT]) if TIMEOUT in headers else 0
        self.trace_context = trace_context_of(headers)
        self.body_use: BodyUse | None = None  # set only while it is checked without its body

    def as_sent(self) -> dict[bytes, bytes]:
        return {name: self.headers[name.lower()] for name in self.names or self.headers}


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

    def hold(self, size: int) -> None:  # noqa: B027
        """Count the body as inflated to `size` bytes. Raises ServingError if there is no room."""

    def send_error(self, error: ServingError) -> None:
        """Respond with an error. A dialect with error bodies of its own overrides this."""
        body = error.body() if isinstance(error, SignatureError) else error_body(error.message)
        self.respond(status_of(error), body, JSON + error_lines(error))


Application = Callable[[Exchange], None]


def add_field(fields: dict[bytes, bytes], name: bytes, value: bytes) -> None:
    """Add a header by its name in lower case. Repeated lines are one list (RFC 9110, 5.3)."""
    if (earlier := fields.get(name)) is None:
        fields[name] = value
    elif name != b"content-type" or value != earlier:  # which some clients set twice
        fields[name] = earlier + (b"; " if name == b"cookie" else b", ") + value


def fields_of(lines: Iterable[tuple[bytes, bytes]]) -> dict[bytes, bytes]:
    fields: dict[bytes, bytes] = {}
    for name, value in lines:
        add_field(fields, name.lower(), value)
    return fields


def deadline_of(head: RequestHead) -> int:
    """Return the deadline of a request that has just arrived."""
    return head.timeout + monotonic_ns() if head.timeout > 0 else head.timeout


def not_a_time(head: RequestHead) -> ServingError:
    value = clip(head.headers.get(TIMEOUT, b"").decode("latin-1"))
    return ServingError(f"the header {TIMEOUT.decode()} is `{value}`; expected a number of seconds")


def _nanoseconds(header: bytes) -> int:
    seconds = units.seconds(header.decode("latin-1"))
    return NOT_A_TIME if seconds is None else max(1, int(seconds * 1e9))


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
